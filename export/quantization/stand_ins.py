"""Runs a traced program whose weights are codes on float weights instead, for a check in two tight steps.

With its first weights the program must match eager torch. With the dequantised ones it must match the file.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node

from ortops.export.ops.matmul import linear_reference
from ortops.export.traced.fusion.graph import arguments
from ortops.export.traced.tracing import Example
from ortops.export.verify import near_ties

_WITHOUT_CODES = dict.fromkeys(["up_scale", "down_scale", "up_zero_point", "down_zero_point"]) | {
    "group_size": 0
}


class StandIn(NamedTuple):
    """For the codes of one node, by the names of its arguments."""

    floats: Mapping[str, Tensor]
    dequantised: Callable[[str], Tensor]


def called_with(interpreter: Interpreter, node: Node) -> dict[str, Any]:
    """A node's arguments by name, just before it runs."""
    return dict(torch.fx.node.map_arg(arguments(node), interpreter.env.__getitem__))


def _following(logits: Tensor, top_k: int) -> Tensor:
    """Logits by which the MoE op chooses what torch's `topk` does, which `near_ties.Following` can steer."""
    kept, chosen = logits.float().topk(top_k)
    below = kept.amin(-1, keepdim=True).nextafter(kept.new_tensor(-torch.inf))
    return logits.float().minimum(below).scatter(-1, chosen, kept)


class _InFloats(near_ties.ScoreRecorder):
    def __init__(
        self, program: ExportedProgram, stand_ins: Mapping[Node, StandIn], dequantised: bool
    ) -> None:
        super().__init__(program)
        self._stand_ins, self._dequantised = stand_ins, dequantised

    def run_node(self, node: Node) -> Any:
        if (stand_in := self._stand_ins.get(node)) is None:
            return super().run_node(node)
        call = called_with(self, node)
        for name, weight in stand_in.floats.items():
            call[name] = stand_in.dequantised(name).to(weight) if self._dequantised else weight
        if "weight" in call:
            activation = None if call["activation"] == "none" else call["activation"]
            return linear_reference(call["x"], call["weight"], call["bias"], activation=activation)
        if "router_logits" in call:
            self.scores.append(call["router_logits"])
            call["router_logits"] = _following(call["router_logits"], call["top_k"])
        assert callable(node.target)
        return node.target(*(call | _WITHOUT_CODES).values())


def run_in_floats(
    program: ExportedProgram, stand_ins: Mapping[Node, StandIn], example: Example, *, dequantised: bool
) -> list[Tensor]:
    return _InFloats(program, stand_ins, dequantised).results(example)
