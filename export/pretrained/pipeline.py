"""What sentence-transformers runs around a checkpoint's model."""

from typing import Any, NamedTuple

from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.model import OBJECT_CURE
from ortops.report import Left

# They have no weights, so a caller can compute them from the file's output.
_WEIGHTLESS = ("Pooling", "Normalize", "LogitScore")
_INERT = ("Transformer", "Dropout")
# Each masks its padding, but "cls" may read the first position. Packing computes that one.
_MODES_WITHOUT_PADDING = {"cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"}
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Pipeline(NamedTuple):
    left: list[Left]  # its steps that are not in the graph
    ignores_padding: bool


def read_pipeline(checkpoint: Checkpoint, model: Any) -> Pipeline:
    """Refuses what a caller could not add to the file, unless the caller chose the model without it."""
    if not checkpoint.is_loaded_here and model.base_model is not model:  # the caller gave it another head
        return Pipeline([], False)
    left: list[Left] = []
    ignores_padding = False
    for entry in checkpoint.read("modules.json", list):
        if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
            raise ValueError(f"modules.json in {checkpoint.name} has {entry!r}, expected a type and a path")
        kind, path = entry["type"], entry.get("path") or ""
        if kind.startswith("sentence_transformers.") and not (kind.endswith(".Transformer") and path):
            kind = kind.rpartition(".")[2]
        if kind in _INERT:
            continue
        if kind not in _WEIGHTLESS and checkpoint.is_loaded_here:
            raise ValueError(
                f"{checkpoint.name} has the sentence-transformers module {kind} ({path or 'modules.json'}), "
                "which the export would drop: export a module that includes it with to_onnx. "
                f"For the transformer alone, {OBJECT_CURE}"
            )
        if kind == "Pooling":
            modes = _pooling_modes(checkpoint.read(f"{path}/config.json".lstrip("/")))
            ignores_padding |= not left and bool(modes) and set(modes) <= _MODES_WITHOUT_PADDING
            kind = f"Pooling ({', '.join(modes)})" if modes else kind
        left.append(Left(path, kind, "a sentence-transformers module that is not in the graph"))
    return Pipeline(_text_settings(checkpoint) + left, ignores_padding) if left else Pipeline([], False)


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    if modes := config.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else list(modes)
    return [_MODE_FLAGS.get(key, key) for key, on in config.items() if key.startswith("pooling_mode") and on]


def _text_settings(checkpoint: Checkpoint) -> list[Left]:
    """Those that change a text before the tokenizer sees it."""
    own, whole = "sentence_bert_config.json", "config_sentence_transformers.json"
    settings, left = checkpoint.read(own), []
    for key in ("config_args", "config_kwargs"):
        if settings.get(key) and checkpoint.is_loaded_here:
            raise ValueError(f"{own} in {checkpoint.name} changes the model with {key}: {OBJECT_CURE}")
    if settings.get("do_lower_case"):
        left.append(Left(own, "do_lower_case", "not in the tokenizer: put each text in lower case"))
    if prompt := checkpoint.read(whole).get("default_prompt_name"):
        left.append(
            Left(whole, "default prompt", f"not in the tokenizer: put {prompt!r} of its prompts first")
        )
    return left
