"""Lets eager torch decide a near tie between experts as a traced export did.

Rounding can change a token's experts, and then its results jump. So the export also gives the scores that it
chose by. Eager torch takes that choice for a token only if, by its own scores, it is nearly as good.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.utils._python_dispatch import TorchDispatchMode

from ortops import _C
from ortops.export.ops.moe import MOE
from ortops.export.ops.quantize import LARGEST_QUANTISED
from ortops.export.traced.fusion.graph import is_op
from ortops.export.traced.fusion.routing import ROUTED_EXPERTS
from ortops.export.traced.tracing import Example, plain_inference, tensors_in
from ortops.export.verify.validity import interpret
from ortops.verify.difference import ROW_ROOM
from ortops.verify.parity import tolerance_for

aten = torch.ops.aten

_SCORES = {(_C.DOMAIN, "MoE"): 1, ("", "TopK"): 0}  # the input that each op chooses by
_QUANTISED_MARGIN = 0.75  # of the spread of a token's scores
_OFFSET_SHARE = 1 / 32  # of the scores' size, which rounding turns into noise even if they are close together


def has_experts(program: ExportedProgram) -> bool:
    return any(is_op(node, MOE.overload, ROUTED_EXPERTS) for node in program.graph.nodes)


@contextlib.contextmanager
def file_with_scores(path: Path) -> Iterator[Path]:
    """A copy beside the file, whose further outputs are the scores of each top k."""
    model = onnx.load(path, load_external_data=False)
    graph, nodes = model.graph, list(model.graph.node)
    scores = [node.input[_SCORES[key]] for node in nodes if (key := (node.domain, node.op_type)) in _SCORES]
    places = [known.name for known in _C.OPS["PackTokens"].outputs].index("places")
    packings = [
        node.output[places] for node in nodes if node.op_type == "PackTokens" and node.output[places:]
    ]
    for source in dict.fromkeys(scores):
        names = [f"{source}.scores", *(f"{source}.scores.{packing}" for packing in packings)]
        graph.node.append(helper.make_node("Cast", [source], names[:1], to=onnx.TensorProto.FLOAT))
        for packing, name in zip(packings, names[1:], strict=True):  # in the order of eager torch's tokens
            graph.node.append(helper.make_node("TakeRows", [names[0], packing], [name], domain=_C.DOMAIN))
        graph.output.extend(helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in names)
    copy = path.with_name(f"scores.{path.name}")
    try:
        onnx.save(model, copy)
        del model, graph, nodes  # which may hold the weights
        yield copy
    finally:
        copy.unlink(missing_ok=True)


class ScoreRecorder(Interpreter):
    """The same for a program that runs in the file's place."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self._program = program
        self.scores: list[Tensor] = []

    def results(self, example: Example) -> list[Tensor]:
        """The outputs, and then the routers' scores, as from a file."""
        with plain_inference():
            results = interpret(self, self._program, example)
        outputs = tensors_in(results[-len(self._program.graph_signature.user_outputs) :])
        return outputs + (self.scores if has_experts(self._program) else [])

    def run_node(self, node: Node) -> Any:
        if is_op(node, MOE.overload, aten.topk.default):
            self.scores.append(self.fetch_args_kwargs_from_env(node)[0][node.target == MOE.overload])
        return super().run_node(node)


class Following(TorchDispatchMode):
    """Around a run of eager torch. `scores` are the export's, in any order, and `dtypes` all that it uses."""

    def __init__(self, scores: Sequence[Tensor], dtypes: Collection[torch.dtype]) -> None:
        super().__init__()
        self._rankings = [x.float().argsort(dim=-1, descending=True, stable=True) for x in scores]
        is_quantised = any(dtype in LARGEST_QUANTISED for dtype in dtypes)
        self._margin = _QUANTISED_MARGIN if is_quantised else ROW_ROOM * tolerance_for(dtypes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._top_k(result, *args, **(kwargs or {})) if func is aten.topk.default else result

    def _top_k(
        self, own: Any, scores: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any
    ) -> Any:
        choices = [
            ranking[..., :k].reshape(own[1].shape).to(scores.device)
            for ranking in self._rankings
            if (ranking.numel(), ranking.shape[-1:]) == (scores.numel(), scores.shape[-1:])
        ]
        if not (choices and largest and own[1].numel() and dim in (-1, scores.ndim - 1)):
            return own
        wide = scores.float().where(scores.isfinite(), torch.nan)  # a group that is left out has -inf
        spread = (wide - wide.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True).sqrt()
        margin = self._margin * (spread + _OFFSET_SHARE * wide.abs().nanmean(-1, keepdim=True))

        def shortfall(choice: Tensor) -> Tensor:
            """How far its worst expert is below the best one that it omits."""
            omitted = scores.float().scatter(-1, choice, -torch.inf).amax(-1, keepdim=True)
            return (omitted - scores.float().gather(-1, choice).amin(-1, keepdim=True)).clamp(min=0)

        closest = min(choices, key=lambda choice: float(shortfall(choice).nan_to_num(0, 1e9).sum()))
        chosen = closest.where(shortfall(closest) <= margin, own[1])
        return scores.gather(-1, chosen), chosen
