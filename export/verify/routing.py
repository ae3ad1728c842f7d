"""Checks a mixture of experts without letting a near tie between two experts decide the result.

Rounding can change a token's experts, and then its logits jump. So the files are given eager torch's router
logits, and their own are compared with those as outputs. Everything that is compared is then continuous.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.engine.model import Model
from ortops.engine.scoring import Scorer
from ortops.export.built.experts import router_logits_name
from ortops.verify.parity import Checker, Kind

_GIVEN, _OWN = "given.", "own."  # before the name of a router's logits
_DTYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.BFLOAT16: torch.bfloat16,
}


def _routers(model: Any) -> dict[str, Any]:
    """By the name of their logits in the files. They are the model's own, as a description may be wrong."""
    return {
        router_logits_name(int(found[1])): module
        for name, module in model.named_modules()
        if (found := re.search(r"layers\.(\d+)\.", name))
        and hasattr(module, "top_k")
        and hasattr(module, "weight")
    }


def _without_ties(logits: Tensor, chosen: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded to `dtype`, with all other experts' strictly below those of the chosen ones."""
    rounded = logits.to(dtype)
    kept = rounded.gather(1, chosen)
    least = kept.amin(1, keepdim=True).float()
    below = least - (least.abs() * torch.finfo(dtype).eps).clamp(min=torch.finfo(torch.float16).tiny)
    return torch.minimum(rounded, below.to(dtype)).scatter(1, chosen, kept).float()


class Routing:
    """Of the prompts of one batch. For a dense model it is empty, and changes nothing."""

    def __init__(self) -> None:
        # By router and prompt: the logits [tokens, experts], and the chosen experts [tokens, top k].
        self._recorded: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._compared: dict[str, list[tuple[Any, Any]]] = defaultdict(list)  # the files', and eager torch's

    def __bool__(self) -> bool:
        return bool(self._recorded)

    @contextlib.contextmanager
    def recording(self, model: Any) -> Iterator[None]:
        """Around eager torch's runs, one for each prompt."""

        def record(name: str, router: Any, inputs: tuple[Tensor], results: tuple[Tensor, ...]) -> None:
            logits = F.linear(inputs[0].flatten(0, -2), router.weight, getattr(router, "bias", None))
            self._recorded[name].append((logits.float().cpu(), results[-1].cpu()))

        with contextlib.ExitStack() as hooks:
            for name, router in _routers(model).items():
                hooks.enter_context(router.register_forward_hook(functools.partial(record, name)))
            yield

    def tapped(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """With an input for each router that takes its place unless it is NaN, and an output of its own."""
        model = ir.from_proto(proto)
        graph, fp32 = model.graph, ir.TensorType(ir.DataType.FLOAT)
        values = [value for node in graph for value in node.outputs if value.name]
        for name, ((logits, _), *_) in self._recorded.items():
            shape = ir.Shape(["tokens", logits.shape[1]])
            graph.inputs.append(given := ir.Value(name=_GIVEN + name, type=fp32, shape=shape))
            for value in (value for value in values if str(value.name).startswith(name)):  # of each rank
                uses = list(value.uses())
                own = ir.node("Cast", [value], {"to": onnx.TensorProto.FLOAT})
                is_free = ir.node("IsNaN", [given])
                taken = ir.node("Where", [*is_free.outputs, *own.outputs, given])
                rounded = ir.node("CastLike", [*taken.outputs, value])
                for index, node in enumerate(added := [is_free, taken, rounded, own]):
                    node.name = node.outputs[0].name = f"tap{index}.{value.name}"
                own.outputs[0].name = f"{_OWN}{value.name}"
                own.outputs[0].type, own.outputs[0].shape = fp32, shape
                graph.extend(added)
                graph.outputs.append(own.outputs[0])
                for node, index in uses:
                    node.replace_input_with(index, rounded.outputs[0])
        graph.sort()
        return ir.to_proto(model)

    def step(
        self,
        model: Model,
        scorer: Scorer,
        span: tuple[int, int],
        wanted: Sequence[Sequence[int]],
        outputs: Sequence[str],
        follows: bool = True,
    ) -> list[Any]:
        """`Scorer.step` of a tapped model, which `follows` eager torch's routing, or else its own."""
        given: dict[str, Any] = {}
        expected: dict[str, Any] = {}
        for name, prompts in self._recorded.items():
            logits, chosen = (
                torch.cat([x[slice(*span)] for x in part]) for part in zip(*prompts, strict=True)
            )
            dtype = _DTYPES.get(model.inputs["key_cache.0"].onnx_type, torch.float32)
            given[_GIVEN + name] = _without_ties(logits, chosen, dtype).numpy() + (0 if follows else np.nan)
            own = [output for output in model.outputs if output.startswith(_OWN + name)]
            if not own:
                raise ValueError(f"its graph has no {name}")
            expected |= dict.fromkeys(own if follows else (), logits.numpy())
        results = scorer.step(*span, wanted, [*outputs, *expected], **given)
        for name, found in zip(expected, results[len(outputs) :], strict=True):
            self._compared[name].append((found, expected[name]))
        return results[: len(outputs)]

    def compare(self, checker: Checker, inputs: str, kind: Kind) -> None:
        """Each router alone, so that the others cannot hide its error."""
        for name, steps in self._compared.items():
            actual, expected = ({"router logits": np.concatenate(x)} for x in zip(*steps, strict=True))
            checker.compare(
                f"{inputs}, at {name.removeprefix(_OWN)}", actual, expected, kind=kind, examples=0
            )
        self._compared.clear()
