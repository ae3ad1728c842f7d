"""A LoRA adapter that PEFT saved, in a folder or on the hub."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ortops.export.deferred import replace_tensors, values_of
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.merging import import_peft, require_mergeable, unshared_copy
from ortops.export.pretrained.weights import naming_damage

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_TASKS = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights
_LABEL_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id")
_CLASSIFIER = re.compile(r"(classifier|score|classification_head)(\.out_proj)?\.weight")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.)")


def holds_adapter(checkpoint: Checkpoint) -> bool:
    """Before the model is loaded, which reports a name that leads nowhere."""
    try:
        return any(map(checkpoint.find, (CONFIG_FILE, *WEIGHT_FILES)))
    except OSError:
        return False


class Adapter:
    def __init__(self, name: str) -> None:
        self.checkpoint = checkpoint = Checkpoint(name, is_loaded_here=True)
        if not (holds_adapter(checkpoint) and checkpoint.find(CONFIG_FILE)):
            raise ValueError(
                f"{name} is not a PEFT adapter in a folder or on the hub: it has no {CONFIG_FILE}"
            )
        self._settings = checkpoint.read(CONFIG_FILE)
        require_mergeable(self._settings, name)
        if (start := self._settings.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            raise ValueError(
                f"{name} has init_lora_weights={start!r}, so it may be for other weights than its base's: "
                "load it with peft.PeftModel.from_pretrained as in its training, and export that object"
            )
        if not (file := next(filter(None, map(checkpoint.find, WEIGHT_FILES)), None)):
            raise ValueError(f"{name} lacks the adapter's weights, {' or '.join(WEIGHT_FILES)}")
        self._folder = str(file.parent)
        with naming_damage(file):
            saved = import_peft().load_peft_weights(self._folder, device="cpu")
        # Their shapes, by the model's own names, so that those that replace one of its tensors can be found.
        self.tensors = {_WRAPPERS.sub("", key): x.shape for key, x in saved.items()}

    def base(self) -> Checkpoint:
        own, name = self.checkpoint, self._settings.get("base_model_name_or_path")
        cure = f"export the base model, with adapter={own.name!r} (--adapter)"
        if any(map(own.find, ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"))):
            raise ValueError(
                f"{own.name} holds both a whole model and an adapter, which may be merged into it already: "
                f"move {CONFIG_FILE} and the adapter's weights to a folder of their own"
            )
        if not name or not isinstance(name, str):
            raise ValueError(f"{own.name} names no base_model_name_or_path in its {CONFIG_FILE}: {cure}")
        base = Checkpoint(name, is_loaded_here=True, revision=self._settings.get("revision"))
        if not base._replace(is_loaded_here=False).find("config.json"):
            raise ValueError(f"{own.name} adapts {name}, which is no model in a folder or on the hub: {cure}")
        return base

    def fit(self, config: Any) -> None:
        """Gives the base's config the class and the labels that the adapter was trained with."""
        config.architectures = [self._architecture(config)]
        saved = self.checkpoint.read("config.json")  # some trainers leave one
        for name in (name for name in _LABEL_SETTINGS if saved.get(name) is not None):
            is_by_id = name == "id2label"
            setattr(config, name, {int(i): x for i, x in saved[name].items()} if is_by_id else saved[name])
        for name, shape in self.tensors.items():
            if _CLASSIFIER.fullmatch(name) and shape[0] != config.num_labels:
                config.num_labels = shape[0]

    def _architecture(self, config: Any) -> str:
        import transformers
        from transformers.models.auto import modeling_auto

        task = _TASKS.get(self._settings.get("task_type"))
        classes = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {})
        trained = (self._settings.get("auto_mapping") or {}).get("base_model_class")
        if name := classes.get(config.model_type) or trained:
            return str(name)
        own = (config.architectures or [""])[0]
        prefix = getattr(getattr(transformers, own, None), "base_model_prefix", None)
        has_head = any(name.startswith(f"{prefix}.") for name in self.tensors)
        return str(own if has_head else modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type, own))

    def on(self, base: Any) -> Any:
        """A PeftModel around a copy of `base`."""
        name, model = self.checkpoint.name, unshared_copy(base)
        named = model.state_dict(keep_vars=True)
        written = {named[key] for key in self.tensors if key in named}
        replace_tensors(model, lambda _, x: values_of(x).clone() if x in written else x)
        self._resize_vocabulary(model)
        with self.checkpoint.in_utf8(CONFIG_FILE) as readable:
            folder = readable if Path(readable).is_dir() else self._folder
            try:
                return self._loaded(model, folder)
            except (KeyError, RuntimeError, TypeError, ValueError) as error:
                reason = " ".join(str(error).split())[:400]
                raise ValueError(
                    f"the adapter {name} does not fit this {type(base).__name__} ({reason}): "
                    "export it with the base that it was trained on"
                ) from error

    def _loaded(self, model: Any, folder: str) -> Any:
        """With each of its tensors in use, and none missing.

        peft's own check is too strict: it saves a trained embedding under two names, and loads only one.
        """
        peft, options = import_peft(), {"torch_device": "cpu", "strict_adapter_check": "ignore"}
        model = peft.PeftModel.from_pretrained(model, folder, **options)
        result = model.load_adapter(folder, "default", **options)  # again, as only this call reports
        if result.missing_keys:
            raise ValueError(f"missing adapter keys: {result.missing_keys}")
        held = {key.replace(".default", ""): x for key, x in model.state_dict().items()}
        saved = peft.load_peft_weights(self._folder, device="cpu") if result.unexpected_keys else {}
        if unused := [
            key
            for key in result.unexpected_keys
            if not (key in saved and key in held and values_of(held[key]).equal(saved[key].to(held[key])))
        ]:
            raise ValueError(f"unexpected adapter keys: {unused}")
        return model

    def _resize_vocabulary(self, model: Any) -> None:
        """To the size of the embeddings that the adapter has, as PEFT saves them if tokens were added."""
        if model.main_input_name != "input_ids" and not model.can_generate():
            return
        try:
            layers = (model.get_input_embeddings(), model.get_output_embeddings())
        except NotImplementedError:  # a model of several towers
            return
        names: Mapping[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        sizes = [
            next(
                (
                    self.tensors[name][0]
                    for name, x in names.items()
                    if x is layer.weight and name in self.tensors
                ),
                None,
            )
            for layer in layers
            if layer is not None
        ]
        if set(sizes) <= {None, len(layers[0].weight)}:
            return
        if len(set(sizes)) > 1:
            raise ValueError(
                f"{self.checkpoint.name} has {max(filter(None, sizes))} tokens where its base has "
                f"{len(layers[0].weight)}, but not in both the embedding and the output layer: save it with "
                "save_embedding_layers=True"
            )
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
