"""Loads a model whose weights stay in its checkpoint, and are read one at a time as they are used."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ortops.export.deferred import DeferredTensor, is_small, replace_tensors
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.layouts.importer import Importer
from ortops.export.pretrained.layouts.layout import CURE
from ortops.export.quantization.weight import QuantisedRows, cast, is_quantised, rows_of

aten = torch.ops.aten

# In transformers' order.
_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class _SavedTensor(DeferredTensor):
    """Stays deferred through what transformers does as it loads: casts, and joining a layer's experts."""

    deferred_ops = (aten._to_copy, aten.stack, aten.cat, aten.clone)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (
            op.overloadpacket in cls.deferred_ops
            and (kept := _with_codes(op, args, kwargs or {})) is not None
        ):
            return cls.alias_of(kept)
        return super().__torch_dispatch__(op, types, args, kwargs)


def _with_codes(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of one of those ops on quantised tensors, unless it mixes their rows."""
    if isinstance(first := args[0], Tensor):
        stays = is_quantised(first) and str(kwargs.get("device", "cpu")) == "cpu"
        return cast(first, kwargs.get("dtype") or first.dtype) if stays else None
    rank = first[0].ndim + (op.overloadpacket is aten.stack)
    if not all(map(is_quantised, first)) or (axis := (*args, 0)[1] % rank) == rank - 1:
        return None
    if len({x.shape[-1] for x in first}) > 1:
        return None
    joined = QuantisedRows.joined([rows_of(x) for x in first], lambda indices: op(indices, axis))
    return joined.tensor(first[0].dtype)


def load_deferred(
    kind: Any, checkpoint: Checkpoint, readable: str, importer: Importer | None, config: Any, **options: Any
) -> Any:
    """`kind.from_pretrained`, which still renames, converts and ties the tensors, and reports on them."""
    import transformers

    usual = [*importer.layout.files, *_FILES, *importer.layout.last_files] if importer else [*_FILES]
    files = _weight_files(checkpoint, readable, getattr(config, "transformers_weights", None), usual)
    tensors = {name: x for file in files for name, x in _tensors_in(file)}
    if importer:
        tensors = importer.plain_tensors(tensors, kind, config)
        tensors = {name: _SavedTensor.alias_of(x) for name, x in tensors.items()}
    if options.get("generation_config") is None:  # given no name, transformers would not look for it
        has_file = checkpoint.find("generation_config.json")
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(
            readable,
            revision=checkpoint.revision,
            **({} if has_file else {"config_file_name": "config.json", "_from_model_config": True}),
        )
    model, loading = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    replace_tensors(model, _settled)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = buffer.read() if isinstance(buffer, DeferredTensor) else buffer
    return model, loading


def _settled(name: str, x: Tensor) -> Tensor:
    if not isinstance(x, _SavedTensor):
        return x
    if is_quantised(x):
        return DeferredTensor.alias_of(x)
    return x.read() if is_small(name, x) else DeferredTensor.of(x.read, x.shape, x.dtype)


def _weight_files(checkpoint: Checkpoint, readable: str, named: str | None, usual: list[str]) -> list[str]:
    """`named` is the file that the config names, in place of the first of the `usual` ones that exists."""
    from transformers.utils.hub import get_checkpoint_shard_files

    if named and (Path(named).is_absolute() or ".." in Path(named).parts):
        raise ValueError(f"transformers_weights in {checkpoint.name} is {named}, expected a file inside it")
    names = [named] if named else list(dict.fromkeys(usual))
    if not (found := next(filter(None, map(checkpoint._replace(name=readable).find, names)), None)):
        raise FileNotFoundError(f"{checkpoint.name} has no weights, expected {' or '.join(names)}")
    if found.suffix != ".json":
        return [str(found)]
    shards: list[str] = get_checkpoint_shard_files(readable, str(found), revision=checkpoint.revision)[0]
    return shards


@contextlib.contextmanager
def naming_damage(file: str | Path) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged or cut short ({error}): download or save it again") from error


def _tensors_in(file: str) -> Iterator[tuple[str, Tensor]]:
    from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

    if not file.endswith(".safetensors"):  # torch maps it into memory
        for name, x in load_state_dict(file).items():
            yield name, _SavedTensor.of(x.detach, x.shape, x.dtype)
        return
    with naming_damage(file):
        # A mapping would keep every page that was read, and the kernel may refuse one that exceeds memory.
        opened = safetensors.safe_open(file, "pt", backend="pread")
    for name in opened.keys():  # noqa: SIM118 (it is no mapping)
        saved = opened.get_slice(name)
        if saved.get_dtype() not in str_to_torch_dtype:
            raise ValueError(f"{file} has {name} in {saved.get_dtype()}, which cannot be read: {CURE}")
        read = functools.partial(opened.get_tensor, name)
        yield name, _SavedTensor.of(read, saved.get_shape(), str_to_torch_dtype[saved.get_dtype()])
