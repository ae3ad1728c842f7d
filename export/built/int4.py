"""Rounds a decoder's weights to 4 bits, in one forward pass of all calibration samples.

A hook rounds each layer just before it runs. So a layer is calibrated on what the rounded layers before it
give, and only its own weight and inputs are on the device.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ortops.distributed.mesh import Mesh
from ortops.export.built.description import Decoder, Linear, MoE
from ortops.export.built.families import adapter_for
from ortops.export.deferred import converted, is_small, replace_tensors, values_of
from ortops.export.quantization import int4
from ortops.export.quantization.activations import never_reached
from ortops.export.quantization.gptq import Rounded
from ortops.export.quantization.samples import Inputs, first_tokens, spread
from ortops.export.quantization.settings import KEPT, Quantization
from ortops.export.quantization.storage import CodeFile, StoredWeight
from ortops.export.traced.models import inference_copy
from ortops.export.traced.tracing import Example
from ortops.export.verify import parity
from ortops.formats.four_bit import GROUP_SIZES
from ortops.progress import counting
from ortops.report import Left

_MOST_TOKENS, _LONGEST = 2**15, 1024  # of the padded batch, and of each sequence
_SOURCE_SHARE = 4  # a source's tokens reach few layers, so this many count as one


class Quantised(NamedTuple):
    model: Any  # a copy, whose weights read as their dequantised values
    decoder: Decoder
    left: list[Left]


def _turned(module: Any, weight: Tensor) -> Tensor:
    """Between a module's own layout and [..., outputs, inputs]."""
    is_transposed = type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)
    return weight.mT if is_transposed else weight


def _copy_on(model: Any, device: torch.device, floats: torch.dtype | None = None) -> Any:
    """A large weight gets to the device, and is cast, as it is read."""
    copy: Any = inference_copy(model)
    for module in copy.modules():
        vars(module).pop("forward", None)  # a wrapper such as accelerate's, which would call the original
    buffers = set(copy.buffers())

    def moved(name: str, x: Tensor) -> Tensor:
        there = converted(x, device, floats if floats and x.is_floating_point() else x.dtype)
        return values_of(there) if x in buffers or is_small(name, x) else there

    replace_tensors(copy, moved)
    return copy


def _batch(model: Any, examples: Sequence[Inputs], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """The model's inputs, and which flat tokens are real. No real token sees the padding that follows it."""

    def padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        marks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
        return pad_sequence(list(rows), True).to(device), pad_sequence(marks, True).to(device)

    if not model.config.is_encoder_decoder:
        pieces = [piece for inputs in examples for piece in inputs["input_ids"][0].split(_LONGEST)]
        ids, is_real = padded(spread(pieces, _MOST_TOKENS // max(map(len, pieces))))
        return {"input_ids": ids}, is_real.flatten()

    def encoded(inputs: Inputs) -> Tensor:
        source = inputs[model.main_input_name]
        source = source.to(device, torch.float32 if source.is_floating_point() else None)
        states: Tensor = parity.run_eager(model.get_encoder(), Example((source,), {}))[0][0]
        return states

    longest = max(
        max(
            min(x["decoder_input_ids"].shape[1], _LONGEST),
            x[model.main_input_name].shape[-1] // _SOURCE_SHARE,
        )
        for x in examples
    )
    examples = spread(examples, max(_MOST_TOKENS // longest, 1))
    ids, is_real = padded([inputs["decoder_input_ids"][0, :_LONGEST] for inputs in examples])
    states, mask = padded(list(map(encoded, examples)))
    return {"decoder_input_ids": ids, "encoder_outputs": (states,), "attention_mask": mask}, is_real.flatten()


class _Pass:
    def __init__(self, model: Any, settings: Quantization, dtype: torch.dtype, folder: Path) -> None:
        self._settings, self._dtype, self._file = settings, dtype, CodeFile(folder)
        self._names = {module: name for name, module in model.named_modules()}
        self._device = int4.working_device(model.device)
        self._working = _copy_on(model, self._device, torch.float32)
        self._working.config._experts_implementation, self._working.config.return_dict = "eager", True
        self.result = _copy_on(model, model.device)
        self._waiting: dict[str, Callable[..., None]] = {}  # by the name of the module that a hook is on
        self._recorded: dict[str, list[Tensor]] = {}  # the inputs of those modules for lone first tokens
        self._is_real, self._only_records = torch.empty(0), False
        self._advance: Callable[[int], object] = lambda _: None
        self.left: list[Left] = []

    def _group_size(self, name: str, columns: int, share: int) -> int:
        """A rank has `share` of the columns, and whole groups."""
        fitting = [size for size in GROUP_SIZES if share == columns or not share % size]
        if not fitting:
            raise ValueError(
                f"a rank has {share} columns of {name}, expected a multiple of {min(GROUP_SIZES)} for int4: "
                "export it with a smaller tp, or name that layer in keep"
            )
        return max(size for size in fitting if size <= self._settings.group_size)

    def _before(self, name: str, work: Callable[..., None]) -> None:
        def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            rows = [x.reshape(len(self._is_real), -1)[self._is_real] for x in inputs]
            if self._only_records:
                self._recorded[name] = [
                    x.to("cpu", torch.bfloat16 if x.is_floating_point() else None) for x in rows
                ]
            elif waiting := self._waiting.pop(name, None):
                for index, earlier in enumerate(self._recorded.pop(name, ())):
                    rows[index] = torch.cat([rows[index], earlier.to(rows[index])])
                waiting(*rows)
                self._advance(1)

        self._waiting[name] = work
        self._working.get_submodule(name).register_forward_pre_hook(hook)

    def _replace(self, names: Sequence[str], parameter: str, stored: StoredWeight) -> None:
        """The modules' weights, which lie end to end in the stored one."""
        for model in (self._working, self.result):
            modules = [model.get_submodule(name) for name in names]
            olds = [_turned(module, module.get_parameter(parameter)) for module in modules]
            whole = stored.tensor(olds[0].device, olds[0].dtype)
            parts = whole.split([old.shape[:-1].numel() for old in olds])
            for module, old, new in zip(modules, olds, parts, strict=True):
                setattr(module, parameter, nn.Parameter(_turned(module, new.view(old.shape)), False))

    def _is_kept(self, kind: str, name: str, names: Sequence[str]) -> bool:
        if is_kept := self._settings.keeps(names):
            self.left.append(Left(name, kind, KEPT))
        return is_kept

    def plan_linear(self, layer: Linear, share: Linear) -> None:
        names = [self._names[module] for module in layer.modules]
        if not self._is_kept("Linear", names[0], names):
            size = self._group_size(names[0], layer.weights[0].shape[-1], share.weights[0].shape[-1])
            self._before(names[0], functools.partial(self._round_linear, layer, names, size))

    def _round_linear(self, layer: Linear, names: list[str], group_size: int, rows: Tensor) -> None:
        parts = [
            values_of(_turned(module, module.weight.detach())).to(rows.device) for module in layer.modules
        ]
        rounded = int4.round_linear(names[0], torch.cat(parts), rows, group_size, self._dtype)
        self._replace(names, "weight", self._file.add_int4(names[0], rounded, group_size))

    def plan_experts(self, moe: MoE, share: MoE) -> None:
        name = self._names[moe.module]
        if not self._is_kept("MoE", name, moe.weight_names(name)):
            size = self._group_size(name, moe.down.weights[0].shape[-1], share.down.weights[0].shape[-1])
            self._before(name, functools.partial(self._round_experts, moe.module, size))

    def _round_experts(self, module: Any, group_size: int, rows: Tensor, chosen: Tensor, *_: Tensor) -> None:
        name, parameters = self._names[module], ("gate_up_proj", "down_proj")
        up, down = (_turned(module, getattr(module, parameter).detach()) for parameter in parameters)
        experts = int4.FloatExperts(up, getattr(module, "gate_up_proj_bias", None), module._apply_gate, down)
        is_chosen = int4.multi_hot(chosen, len(up))
        layers = int4.round_experts(name, experts, rows, is_chosen, group_size, self._dtype)
        for parameter, rounded in zip(parameters, layers, strict=True):
            flat = Rounded(*(x.flatten(0, 1) for x in rounded))
            self._replace([name], parameter, self._file.add_int4(f"{name}.{parameter}", flat, group_size))

    def plan_head(self, head: Linear) -> None:
        name = self._names[head.modules[0]]
        if not self._is_kept("Linear", name, [name]):
            self._before(name, functools.partial(self._round_head, name, head.weights[0]))
        # The logits would be the largest tensor by far.
        self._working.get_submodule(name).forward = lambda x: x[..., :0]

    def _round_head(self, name: str, weight: Tensor, rows: Tensor) -> None:
        self._replace([name], "weight", self._file.add_int8(name, *int4.round_head(name, weight, rows)))

    def _record_first_tokens(self, examples: Sequence[Inputs]) -> None:
        """In a pass of their own, as padding them to the samples' length would cost far more."""
        ids = first_tokens(examples, self._working.config.vocab_size).to(self._device)
        self._is_real, self._only_records = torch.ones_like(ids[:, 0], dtype=torch.bool), True
        parity.run_eager(self._working, Example((), {"input_ids": ids, "use_cache": False}))
        self._only_records = False

    def run(self, examples: Sequence[Inputs]) -> None:
        if not self._working.config.is_encoder_decoder:  # whose decoder always starts with the same token
            self._record_first_tokens(examples)
        inputs, self._is_real = _batch(self._working, examples, self._device)
        self._advance = counting(len(self._waiting), "layer")
        parity.run_eager(self._working, Example((), inputs | {"use_cache": False}))
        for name in self._waiting:
            raise never_reached(name)


def quantise(
    model: Any,
    decoder: Decoder,
    settings: Quantization,
    examples: Sequence[Inputs],
    dtype: torch.dtype,
    tp: int,
    folder: Path,
) -> Quantised:
    """`dtype` is that of the export. The disk of `folder` holds the codes."""
    work, shard = _Pass(model, settings, dtype, folder), decoder.shard(Mesh(tp=tp, rank=0))
    for linear, share in zip(decoder.layer_linears(), shard.layer_linears(), strict=True):
        work.plan_linear(linear, share)
    for layer, own in zip(decoder.layers, shard.layers, strict=True):
        if isinstance(layer.mlp, MoE) and isinstance(own.mlp, MoE):
            work.plan_experts(layer.mlp, own.mlp)
    work.plan_head(decoder.head)
    work.run(examples)
    new = adapter_for(type(model))(work.result)
    decoder = replace(decoder, layers=new.layers, head=new.head, fp32_weights=new.fp32_weights)
    return Quantised(work.result, decoder, work.left)
