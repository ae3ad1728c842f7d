"""What an export was asked for, and the model that it works on. Every stage reads these two."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ortops.export.built.heads import EagleHead
from ortops.export.quantization.samples import Samples
from ortops.export.quantization.settings import Quantization
from ortops.report import Left
from ortops.runtime import arrays

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def named_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is not None and arrays.dtype_name(dtype) not in _DTYPES:
        raise ValueError(f"dtype is {dtype}, expected one of {', '.join(_DTYPES)}")
    return None if dtype is None else _DTYPES[arrays.dtype_name(dtype)]


@dataclass(frozen=True, kw_only=True)
class Options:
    """`to_onnx` and `export_pretrained` describe them."""

    fused: bool
    check: bool
    tolerance: float | None
    verbose: bool
    pack_tokens: bool | None  # None packs where that is safe and possible
    quantization: Quantization | None

    # Of `to_onnx` alone.
    opset: int | None = None
    external_data: bool | None = None

    # Of `export_pretrained` alone.
    dtype: torch.dtype | None = None  # None keeps each weight's own
    cache: bool | None = None
    tp: int = 1
    max_length: int | None = None
    adapter: str | os.PathLike[str] | None = None
    tokenizer: Any = None
    calibration: Any = None
    draft: EagleHead | str | os.PathLike[str] | None = None
    example_inputs: Any = None
    dynamic_shapes: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tp, int) or self.tp < 1:
            raise ValueError(f"tp is {self.tp!r}, expected a positive integer")
        if self.max_length is not None and (type(self.max_length) is not int or self.max_length < 1):
            raise ValueError(f"max_length is {self.max_length!r}, expected a positive integer")
        if not isinstance(self.adapter, str | os.PathLike | None):
            raise TypeError(
                f"adapter is a {type(self.adapter).__name__}, expected a folder or a hub name: "
                "pass a PeftModel as the model"
            )
        if not isinstance(self.draft, EagleHead | str | os.PathLike | None):
            raise TypeError(
                f"draft is a {type(self.draft).__name__}, expected an EagleHead, a folder or a hub name"
            )
        if not isinstance(self.dynamic_shapes, Mapping | None):
            raise TypeError(
                f"dynamic_shapes is a {type(self.dynamic_shapes).__name__}, expected a mapping of inputs' "
                "names to their axes, such as {'pixel_values': {0: 'batch'}}"
            )


class Media(NamedTuple):
    """What a checkpoint's processor gives its model. None leaves it to the model's config."""

    image_size: tuple[int, int] | None = None
    masks_audio: bool | None = None


@dataclass(kw_only=True)
class Source:
    """A loaded Hugging Face model, with all that belongs to it."""

    model: Any
    dtype: torch.dtype  # of the export
    generates: bool  # so it is built with a KV cache, and not traced
    tokenizer: Any = None
    draft: EagleHead | None = None
    samples: Samples | None = None  # to calibrate on
    with_head: Callable[[torch.nn.Module], torch.nn.Module] = lambda model: model  # adds the pooling
    text_settings: dict[str, Any] = field(default_factory=dict)  # those of sentence-transformers
    processor_files: dict[str, Any] = field(default_factory=dict)  # their JSON, by name
    media: Media = field(default_factory=Media)
    examples: tuple[list[dict[str, Any]], Mapping[str, Any]] | None = None  # the caller's, and their axes
    unread: tuple[str, ...] | None = None  # outputs whose padding no caller reads, if it packs by default
    left: list[Left] = field(default_factory=list)  # what the checkpoint has, and the export does not
    imported: list[str] = field(default_factory=list)  # what became of a quantised checkpoint
    unapplied: dict[str, object] = field(default_factory=dict)
