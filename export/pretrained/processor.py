"""A checkpoint's image processor or feature extractor, from its files: loading one may need torchvision."""

from typing import Any, NamedTuple

import torch

from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.traced.models import inference_copy
from ortops.export.traced.tracing import plain_inference
from ortops.export.verify.examples import configured_image_size, image_channels
from ortops.report import Left

_OWN_FILE, _JOINT_FILE = "preprocessor_config.json", "processor_config.json"


class Processor(NamedTuple):
    files: dict[str, Any]  # their JSON, by name

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Processor":
        found = {name: checkpoint.read(name) for name in (_OWN_FILE, _JOINT_FILE)}
        return Processor({name: content for name, content in found.items() if content})

    def _settings(self, *parts: str) -> dict[str, Any]:
        joint = self.files.get(_JOINT_FILE, {})
        nested = (joint[part] for part in parts if isinstance(joint.get(part), dict))
        settings: dict[str, Any] = next(nested, self.files.get(_OWN_FILE, {}))
        return settings

    def masks_audio(self) -> bool | None:
        """None if the files do not say."""
        return self._settings("feature_extractor", "audio_processor").get("return_attention_mask")

    def image_size(self) -> tuple[int, int] | None:
        """The height and the width. None if they depend on the image, or if the files do not say."""
        settings = self._settings("image_processor")
        if settings.get("do_pad") and settings.get("pad_size"):
            return _fixed(settings["pad_size"])
        if settings.get("crop_size") and settings.get("do_center_crop", True):
            return _fixed(settings["crop_size"])
        varies = settings.get("keep_aspect_ratio") or settings.get("max_size")
        if varies or not settings.get("do_resize", True):
            return None
        size = settings.get("size")
        if "crop_pct" in settings and isinstance(size, dict):  # ConvNeXt's ends in a square
            size = size.get("shortest_edge", size)
        return _fixed(size)


def _fixed(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = [size.get("height"), size.get("width")]
    height, width = size if isinstance(size, list) and len(size) == 2 else (size, size)
    return (height, width) if isinstance(height, int) and isinstance(width, int) else None


def image_size_for(model: Any, processor: Processor) -> tuple[tuple[int, int] | None, list[Left]]:
    """The processor's size, unless the model insists on its config's, as a ViT does."""
    size, configured = processor.image_size(), configured_image_size(model)
    if size is None or configured in (None, size):
        return size, []
    tower = model if model.main_input_name == "pixel_values" else model.vision_model
    tower = tower.get_encoder() if tower.config.is_encoder_decoder else tower
    image = torch.zeros(2, image_channels(model), *size, dtype=model.dtype, device=model.device)
    try:
        with plain_inference():
            inference_copy(tower)(pixel_values=image)
    except (ValueError, RuntimeError):
        reason = f"the model does not run on its size of {list(size)}, so the file takes the config's size"
        return None, [Left(_OWN_FILE, "image processor", reason)]
    return size, []
