"""The model of a checkpoint, with every tensor that matters in its place."""

import logging
import re
from collections.abc import Callable
from typing import Any

import torch

from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.report import Left
from ortops.runtime import environment

OBJECT_CURE = "load the model yourself, and pass the object to export_pretrained"
_MERGE_CURE = (
    "merge it with peft.PeftModel.from_pretrained(base, adapter).merge_and_unload(), and export that"
)

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_PRETRAINING_CLASSES = ("ForMaskedLM", "ForPreTraining")
# Constants that older versions saved, and a pooler that a task's head does not read.
_UNREAD = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|cos_cached|sin_cached|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|pooler\.dense\.(weight|bias))$"
)
# Fine-tuned checkpoints often keep them.
_PRETRAINING_HEADS = re.compile(
    r"(cls\.(predictions|seq_relationship)|lm_head\.(dense|layer_norm|decoder|bias)|predictions|sop_classifier"
    r"|vocab_(transform|layer_norm|projector)|(generator|discriminator|lm|mask)_predictions|generator_lm_head)\b"
)

_log = logging.getLogger("ortops")


def load_model(
    checkpoint: Checkpoint, dtype: torch.dtype | None, generates: Callable[[Any], bool], pooled: bool = False
) -> tuple[Any, list[Left]]:
    """The class that the checkpoint names, but the bare encoder in place of a pretraining head.

    `generates` says whether a class is exported for generation, and may refuse it. A `pooled` model is
    loaded without any head, as sentence-transformers does.
    """
    import transformers

    name = checkpoint.name
    with checkpoint.in_utf8("config.json", "*.safetensors.index.json", "*.bin.index.json") as readable:
        config = _load_config(checkpoint, readable)
        require_unquantised(config, name)
        architecture = (config.architectures or [""])[0]
        named = getattr(transformers, architecture, None)
        is_bare = named is None or architecture.endswith(_PRETRAINING_CLASSES)
        is_bare |= pooled and bool(re.search("For[A-Z]|LMHead", architecture))
        loader = transformers.AutoModel if is_bare else _as_auto_loads(named, config)
        try:  # before the weights are fetched
            settings = checkpoint.read("generation_config.json") if not is_bare and generates(loader) else {}
        except ValueError as error:
            if loader is named:
                raise
            cause = "layer_types" if config.model_type == "ministral" else "model_type"
            raise ValueError(
                f"{name} names {architecture}, but for the {cause} in its config.json transformers loads it "
                f"as {loader.__name__}. {error}"
            ) from error
        if dtype is None and config.dtype == torch.bfloat16 and environment.cuda_problems():
            _log.warning("ortops: exporting in float32, as bfloat16 needs a GPU; set dtype to keep bfloat16")
            dtype = torch.float32
        model, loading = loader.from_pretrained(
            readable,
            dtype=dtype or "auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            # transformers passes over a file that it cannot parse, and so loses the end tokens.
            generation_config=transformers.GenerationConfig.from_dict(settings) if settings else None,
        )
    model.name_or_path = model.config.name_or_path = name
    _require_filled(model, loading)
    _require_used(model, loading["unexpected_keys"], architecture, named)
    if named or not architecture:
        return model, []
    reason = f"transformers has no such class, so this is the {type(model).__name__} that AutoModel loads"
    return model, [Left("(the top module)", architecture, reason)]


def require_exportable(model: Any) -> None:
    """For a model that the caller loaded."""
    kind = type(model).__name__
    if hasattr(type(model), "merge_and_unload") or type(model).__module__.startswith("peft."):
        raise ValueError(
            f"{kind} is a PEFT wrapper, and adapters are not exported: pass model.merge_and_unload(), "
            "which adds them to the weights"
        )
    if not hasattr(type(model), "main_input_name"):
        raise TypeError(f"{kind} is not a transformers model: use to_onnx")
    require_unquantised(model.config, kind)


def require_unquantised(config: Any, name: str) -> None:
    if settings := getattr(config, "quantization_config", None):
        method = dict(settings).get("quant_method", "an unknown method")
        raise ValueError(
            f"{name} has a quantization_config ({getattr(method, 'value', method)}), and quantised weights "
            "cannot be read: export the unquantised model, with quantize='int8' or 'fp8' if you want 8 bits"
        )


def _load_config(checkpoint: Checkpoint, readable: str) -> Any:
    import transformers

    def unknown(error: Exception) -> ValueError:
        reason = str(error).strip().partition("\n")[0]
        return ValueError(
            f"{checkpoint.name} is not a transformers model in a folder or on the hub: {reason}"
        )

    try:
        adapter, saved = next(filter(checkpoint.find, _ADAPTER_FILES), None), checkpoint.read("config.json")
    except OSError as error:
        raise unknown(error) from error
    if adapter:
        raise ValueError(f"{checkpoint.name} holds a PEFT adapter such as LoRA ({adapter}): {_MERGE_CURE}")
    own_code = [
        f"{auto}: {target}"
        for auto, target in (saved.get("auto_map") or {}).items()
        if auto.startswith(("AutoConfig", "AutoModel"))
    ]
    if own_code:
        raise ValueError(
            f"{checkpoint.name} has remote code (auto_map has {', '.join(own_code)}), which ortops does not "
            f"run, and transformers' own class may be another model: {OBJECT_CURE}"
        )
    try:
        return transformers.AutoConfig.from_pretrained(readable, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise unknown(error) from error


def _as_auto_loads(named: Any, config: Any) -> Any:
    """The Auto classes go by the config's class, which need not be that of the named architecture."""
    import transformers
    from transformers.models.auto import modeling_auto

    own, actual = named.config_class.model_type, type(config).model_type
    if own == actual:
        return named
    if (own, actual) == ("mistral", "ministral") and (
        config.sliding_window is None or set(config.layer_types) == {"sliding_attention"}
    ):
        return named  # every layer has Mistral's one window
    for task, classes in vars(modeling_auto).items():
        if task.endswith("_MAPPING_NAMES") and classes.get(own) == named.__name__ and actual in classes:
            found = classes[actual]
            return getattr(transformers, found if isinstance(found, str) else found[0])
    return named


def _require_filled(model: Any, loading: dict[str, Any]) -> None:
    """transformers gives random numbers to a weight that is missing, or has another shape."""
    name, kind = model.name_or_path, type(model).__name__
    if loading["mismatched_keys"]:
        key, saved, expected = min(loading["mismatched_keys"])
        raise ValueError(
            f"{name} has {key} of shape {list(saved)}, and its config.json gives {list(expected)}: "
            "correct the config, or save the model again"
        )
    # wav2vec2 reads this one in training only.
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed"))
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    elif missing:
        raise ValueError(f"{name} lacks {len(missing)} weights of {kind}, such as {missing[0]}")


def _require_used(model: Any, unexpected: set[str], architecture: str, named: Any) -> None:
    unused = [key for key in sorted(unexpected) if not _UNREAD.search(key)]
    has_head = hasattr(model, "lm_head")  # so that what lies under that name is its own
    if (named or not architecture) and not has_head:  # a class that we do not know may read any head
        unused = [key for key in unused if not _PRETRAINING_HEADS.match(key)]
    if named and unused and not has_head:
        heads = {"lm_head"}
        if architecture.endswith(_PRETRAINING_CLASSES):
            with torch.device("meta"):
                heads |= {part for part, _ in named(model.config).named_children()}
        unused = [key for key in unused if key.split(".")[0] not in heads - {model.base_model_prefix}]
    if unused and not named and unused[0].startswith("lm_head."):
        raise ValueError(
            f"{model.name_or_path} has {unused[0]}, and the architectures in its config.json are "
            f"{model.config.architectures}, which transformers lacks: name its class there, or {OBJECT_CURE}"
        )
    if unused:
        raise ValueError(
            f"{model.name_or_path} has {len(unused)} tensor{'s' * (len(unused) > 1)} that "
            f"{type(model).__name__} does not use, such as {', '.join(unused[:3])}, so the export would be "
            "another model: dequantise or merge them into the weights, or export a module that uses them "
            f"with to_onnx. To go without them, {OBJECT_CURE}"
        )
