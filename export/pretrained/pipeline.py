"""What sentence-transformers runs around a checkpoint's model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.head import Module, UnsupportedError, load_head
from ortops.export.pretrained.model import OBJECT_CURE
from ortops.export.pretrained.pooling import Head
from ortops.report import Left

_INERT = ("Transformer", "Dropout")
# They have no weights, so a caller can compute them from a language model's outputs.
_WEIGHTLESS = ("Pooling", "Normalize", "LogitScore")

# The Transformer module's settings are in the first of these that has any.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TRANSFORMER_FILES = tuple(f"sentence_{family}_config.json" for family in _FAMILIES)
# For each task, the model's output that it reads, and its name for that.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}
_ARGUMENTS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "processing_kwargs"),
)

_WHOLE_FILE = "config_sentence_transformers.json"
# They change neither an embedding nor a logit.
_HARMLESS = ("__version__", "requirements", "similarity_fn_name", "activation_fn", "keep_in_fp32_modules")


@dataclass
class Pipeline:
    head: Head | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # fields of `formats.encoding.Settings`
    left: list[Left] = field(default_factory=list)  # what is not in the export


def declares_pooling(checkpoint: Checkpoint) -> bool:
    """Before the model is loaded, which reports a name that leads nowhere."""
    return any(module.kind == "Pooling" for module in _modules(checkpoint._replace(is_loaded_here=False)))


def read_pipeline(checkpoint: Checkpoint, model: Any, generates: bool) -> Pipeline:
    """Refuses what cannot be exported, unless the caller loaded the model without it."""
    if not checkpoint.read("modules.json", list):
        return Pipeline()
    modules = _modules(checkpoint)
    try:
        if generates or any(module.kind == "LogitScore" for module in modules):
            return _around_language_model(checkpoint, modules)
        return _exported(checkpoint, model, modules)
    except UnsupportedError as error:
        if checkpoint.is_loaded_here:
            raise ValueError(
                f"{checkpoint.name} has {error}, which cannot be exported: export a module that includes it "
                f"with to_onnx. For the transformer alone, {OBJECT_CURE}"
            ) from None
        reason = f"the checkpoint has {error}, which cannot be exported"
        left = [Left(module.path, module.kind, f"not in the graph, as {reason}") for module in modules]
        return Pipeline(None, {"obstacle": reason}, left or [Left("", "Transformer", reason)])


def _modules(checkpoint: Checkpoint) -> list[Module]:
    """Those after the transformer that act in inference."""
    modules = []
    for entry in checkpoint.read("modules.json", list):
        if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
            raise ValueError(f"modules.json in {checkpoint.name} has {entry!r}, expected a type and a path")
        kind, path = entry["type"], entry.get("path") or ""
        if kind.startswith("sentence_transformers.") and not (kind.endswith(".Transformer") and path):
            kind = kind.rpartition(".")[2]
        if kind not in _INERT:
            modules.append(Module(kind, path))
    return modules


def _around_language_model(checkpoint: Checkpoint, modules: Sequence[Module]) -> Pipeline:
    """The export is the language model, and the report names the rest."""
    if weighted := [module for module in modules if module.kind not in _WEIGHTLESS]:
        raise weighted[0].refusal()
    file, own = _transformer_config(checkpoint)
    for key in ("config_args", "config_kwargs"):
        if own.get(key):
            raise UnsupportedError(f"{key}={own[key]!r} in {file}")
    left = [Left(m.path, m.kind, "a sentence-transformers module that is not in the graph") for m in modules]
    if own.get("do_lower_case"):
        left.append(Left(file, "do_lower_case", "not in the tokenizer: put each text in lower case"))
    if prompt := checkpoint.read(_WHOLE_FILE).get("default_prompt_name"):
        left.append(Left(_WHOLE_FILE, "default prompt", f"not in the tokenizer: put its {prompt!r} first"))
    return Pipeline(None, {"obstacle": "the checkpoint's pipeline reads a language model's outputs"}, left)


def _exported(checkpoint: Checkpoint, model: Any, modules: Sequence[Module]) -> Pipeline:
    file, own = _transformer_config(checkpoint)
    task = own.get("transformer_task", "feature-extraction")
    is_bare = model.base_model is model
    if not checkpoint.is_loaded_here and is_bare != (task == "feature-extraction"):
        return Pipeline()  # the caller gave it another head
    pipeline = _whole_settings(checkpoint)
    pipeline.settings |= _transformer_settings(file, own, task)
    if not modules:
        return pipeline
    if task != "feature-extraction":
        raise modules[0].refusal(f" after the task {task}")
    # A stand-in width lets a module that is unknown be refused first.
    width = getattr(model.config, "hidden_size", 1)
    pipeline.head, pipeline.settings["pools_prompt"] = load_head(checkpoint, modules, width)
    if not is_bare or model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise modules[0].refusal(f" after a {type(model).__name__}, and not after a text encoder")
    return pipeline


def _transformer_config(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    found = ((file, checkpoint.read(file)) for file in _TRANSFORMER_FILES)
    return next((entry for entry in found if entry[1]), (_TRANSFORMER_FILES[0], {}))


def _is_size(value: object) -> bool:
    return value is None or (type(value) is int and value > 0)


def _transformer_settings(file: str, own: dict[str, Any], task: Any) -> dict[str, Any]:
    if task not in _TASKS:
        raise UnsupportedError(f"transformer_task={task!r} in {file}")
    read, named = _TASKS[task]
    usual = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": read}},
        "module_output_name": named,
        "backend": "torch",
    }
    for key, value in own.items():
        if key in _ARGUMENTS and isinstance(value, dict):
            is_fine = value.keys() <= {"trust_remote_code"}  # which sentence-transformers drops
        elif key == "max_seq_length":
            is_fine = _is_size(value)
        else:
            is_fine = key in ("do_lower_case", "unpad_inputs") or value in (None, usual.get(key))
        if not is_fine:
            raise UnsupportedError(f"{key}={value!r} in {file}")
    return {"max_seq_length": own.get("max_seq_length"), "do_lower_case": bool(own.get("do_lower_case"))}


def _whole_settings(checkpoint: Checkpoint) -> Pipeline:
    whole = checkpoint.read(_WHOLE_FILE)

    def taken(key: str, is_fine: Any) -> Any:
        if not is_fine(value := whole.pop(key, None)):
            raise UnsupportedError(f"{key}={value!r} in {_WHOLE_FILE}")
        return value

    def are_texts(saved: Any) -> bool:
        return not saved or (type(saved) is dict and all(isinstance(x, str | None) for x in saved.values()))

    kind = taken("model_type", lambda kind: kind in (None, "SentenceTransformer", "CrossEncoder"))
    # An embedding model knows these two names, even if it has no such prompts.
    prompts = {} if kind == "CrossEncoder" else {"query": "", "document": ""}
    prompts |= {name: text or "" for name, text in (taken("prompts", are_texts) or {}).items()}
    settings = {
        "prompts": prompts,
        "default_prompt_name": taken("default_prompt_name", lambda name: name in (None, *prompts)),
        "truncate_dim": taken("truncate_dim", _is_size),
    }
    reason = "not applied, as sentence-transformers does not read it either"
    return Pipeline(None, settings, [Left(_WHOLE_FILE, key, reason) for key in whole if key not in _HARMLESS])
