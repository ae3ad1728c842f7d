"""Inputs for tracing and checking a Hugging Face model."""

import copy
import inspect
import math
from typing import Any

import torch

from ortops.export.options import Media
from ortops.export.quantization.texts import DEFAULT_FILE, read_texts
from ortops.export.traced.tracing import Example
from ortops.export.verify import thresholds

_CHARACTERS_A_TOKEN = 16  # at most
_ROW_LINES = 5  # each row starts this much further into the text
_FRAMES_A_TOKEN = 6  # so that the longer audio example passes a tile of attention

# Models that compare each text with each image, so that the two batches are apart.
_PAIRED_TYPES = ("clip", "siglip")
PAIRED_AXES = {
    **{name: {0: "text_batch", 1: "sequence"} for name in ("input_ids", "attention_mask", "position_ids")},
    "pixel_values": {0: "image_batch"},
}
_NO_MEDIA = Media()


def is_paired(model: Any) -> bool:
    return model.config.model_type in _PAIRED_TYPES and hasattr(model, "text_model")


def _image_config(model: Any) -> Any:
    return getattr(model.config, "vision_config", model.config)


def image_channels(model: Any) -> int:
    return int(getattr(_image_config(model), "num_channels", 3))


def configured_image_size(model: Any) -> tuple[int, ...] | None:
    size = getattr(_image_config(model), "image_size", None)
    return (size, size) if isinstance(size, int) else tuple(size) if size else None


def _text_config(model: Any) -> Any:
    return model.config.text_config if is_paired(model) else model.config


def _samples_for(config: Any, frames: int) -> int:
    """Of audio, from which wav2vec2's convolutions make that many frames, with some to spare."""
    samples = frames
    for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
        samples = (samples - 1) * stride + kernel
    return samples + int(math.prod(config.conv_stride)) // 2


class Tokens:
    """A model's token ids: of the built-in text, or random ones without a tokenizer that can spell that."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self._config, self._lines = _text_config(model), read_texts(DEFAULT_FILE)
        self._start = getattr(getattr(model, "generation_config", None), "decoder_start_token_id", None)
        self._tokenizer = copy.deepcopy(tokenizer)  # a call changes the settings that it saves
        self.are_text = tokenizer is not None and self._spells()

    def _spells(self) -> bool:
        try:
            return len(set(self._of_text(0, 64))) > 8
        except Exception:  # it may need more than text, such as each word's box
            return False

    def _of_text(self, row: int, length: int) -> list[int]:
        first = row * _ROW_LINES % len(self._lines)
        text = "\n".join([*self._lines[first:], *self._lines[:first], ""])
        text = (text * (1 + _CHARACTERS_A_TOKEN * length // len(text)))[: _CHARACTERS_A_TOKEN * length]
        ids = self._tokenizer(text, truncation=True, max_length=max(length, 8))["input_ids"]
        ids = [token for token in ids if token < self._config.vocab_size]
        return (ids * length)[:length]

    def sequence(self, row: int, length: int) -> list[int]:
        if self.are_text and (ids := self._of_text(row, length)):
            return ids
        random = torch.Generator().manual_seed(1000 * length + row)
        return torch.randint(self._config.vocab_size, (length,), generator=random).tolist()

    def target(self, row: int, length: int) -> list[int]:
        """For an encoder-decoder's decoder, which repeats its source."""
        ids = self.sequence(row, length)
        if self.are_text and isinstance(self._start, int) and ids[0] != self._start:
            return [self._start, *ids[:-1]]
        return ids

    def refill(self, example: Example) -> Example:
        inputs = dict(example.kwargs)
        for name, make in (("input_ids", self.sequence), ("decoder_input_ids", self.target)):
            if (ids := inputs.get(name)) is not None:
                inputs[name] = torch.tensor([make(row, ids.shape[1]) for row in range(len(ids))]).to(ids)
        # A decoder's classifier finds its last token by the ids.
        pad, mask = getattr(self._config, "pad_token_id", None), inputs.get("attention_mask")
        if "input_ids" in inputs and mask is not None and pad in range(self._config.vocab_size):
            inputs["input_ids"] = inputs["input_ids"].masked_fill(mask == 0, pad)
        return Example((), inputs)


def examples_and_axes(
    model: Any, dtype: torch.dtype, tokens: Tokens, encoder_only: bool = False, media: Media = _NO_MEDIA
) -> tuple[list[dict[str, torch.Tensor]], dict[str, dict[int, str]]]:
    """The second example has other sizes, so that the check finds a size that the trace fixed."""
    traced, axes = example_inputs(model, 2, 7, dtype, encoder_only, media)
    examples = [traced, example_inputs(model, 3, 24, dtype, encoder_only, media)[0]]
    return [tokens.refill(Example((), inputs)).kwargs for inputs in examples], axes


def example_inputs(
    model: Any,
    batch: int,
    length: int,
    dtype: torch.dtype,
    encoder_only: bool = False,
    media: Media = _NO_MEDIA,
) -> tuple[dict[str, torch.Tensor], dict[str, dict[int, str]]]:
    """Random inputs with padding, and their dynamic axes."""
    config, image_size = _text_config(model), media.image_size or configured_image_size(model)
    random = torch.Generator().manual_seed(length)
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", 0)
    if positions > 0:  # RoBERTa's first two are not for tokens
        length = min(length, max(positions - 2, min(positions, 7)))

    def ids(limit: int, count: int) -> torch.Tensor:
        return torch.randint(limit, (batch, count), generator=random)

    def signal(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=random).to(dtype)

    if model.main_input_name == "input_ids" and hasattr(config, "vocab_size"):
        # Past a window of padding, a query would see no key.
        most = min([length * 2 // 3, *(window - 1 for window in thresholds.in_settings(model))])
        mask = torch.arange(length) < length - torch.linspace(0, most, batch).long()[:, None]
        inputs = {"input_ids": ids(config.vocab_size, length), "attention_mask": mask.long()}
        if (
            getattr(config, "type_vocab_size", 0) > 1
            and "token_type_ids" in inspect.signature(model.forward).parameters
        ):
            inputs["token_type_ids"] = ids(config.type_vocab_size, length)
        if is_paired(model) and image_size:
            images = torch.randn(batch + 1, image_channels(model), *image_size, generator=random)
            inputs["pixel_values"] = images.to(dtype)
    elif model.main_input_name == "pixel_values" and image_size:
        inputs = {"pixel_values": signal(image_channels(model), *image_size)}
    elif model.main_input_name == "input_values" and hasattr(config, "conv_stride"):
        inputs = {"input_values": signal(_samples_for(config, _FRAMES_A_TOKEN * length))}
        # A model with a group norm is trained on zeros for padding, without a mask.
        has_layer_norms = getattr(config, "feat_extract_norm", None) == "layer"
        if has_layer_norms if media.masks_audio is None else media.masks_audio:
            frames = (_FRAMES_A_TOKEN * (length - 2 * row) for row in range(batch))
            kept = torch.tensor([_samples_for(config, count) for count in frames])
            inputs["attention_mask"] = (torch.arange(int(kept[0])) < kept[:, None]).long()
    elif config.model_type == "whisper":
        inputs = {"input_features": signal(config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise ValueError(
            f"export_pretrained cannot make inputs for {type(model).__name__}, "
            f"which takes {model.main_input_name}: pass example_inputs, a mapping of its inputs by name"
        )
    along = "samples" if "input_values" in inputs else "sequence"
    axes = {name: {0: "batch", 1: along} if x.ndim == 2 else {0: "batch"} for name, x in inputs.items()}
    if is_paired(model):
        axes = {name: PAIRED_AXES[name] for name in inputs}
    takes_decoder_ids = "decoder_input_ids" in inspect.signature(model.forward).parameters
    if config.is_encoder_decoder and takes_decoder_ids and not encoder_only:
        inputs["decoder_input_ids"] = ids(config.vocab_size, length - 2)
        axes["decoder_input_ids"] = {0: "batch", 1: "decoder_sequence"}
    return {name: value.to(model.device) for name, value in inputs.items()}, axes
