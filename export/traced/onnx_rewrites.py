"""Runs the optimiser's rewrites and its packer on a translated graph."""

import ast
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ortops.optimizer import packing, passes
from ortops.optimizer.inference import infer_facts
from ortops.optimizer.padding import Padding, of_blind_queries
from ortops.report import Left

_NORM_OPS = ("Sqrt", "Pow")  # of a norm that is written out


class Rewritten(NamedTuple):
    model: ir.Model
    left: list[Left]
    padding: Padding | None  # where a packed file's results are unspecified
    blind: Padding | None  # where those of another may be


def _module_of(node: ir.Node) -> tuple[str, str]:
    """The path and the class name of the innermost module that made the node. The last entry is its op."""
    path, kind = (
        ["", *ast.literal_eval(node.metadata_props.get(f"pkg.torch.onnx.{key}", "[]"))[:-1]][-1]
        for key in ("name_scopes", "class_hierarchy")
    )
    return path or "(the top module)", kind.rpartition(".")[2] or node.op_type


def rewrite(
    model: ir.Model,
    trials: Sequence[Mapping[str, Any]],
    left: Sequence[Left],
    pack_tokens: bool | None,
    unread: Collection[str],
) -> Rewritten:
    """`left` is what the trace left. `pack_tokens=None` packs if only the outputs in `unread` then change."""
    with_norms = {_module_of(node)[0] for node in model.graph if node.op_type in _NORM_OPS}
    if not model.graph.inputs:
        return Rewritten(model, list(left), None, None)
    graph = passes.rewritten(model, infer_facts(model, trials), bool(pack_tokens))

    rewritten = with_norms - {_module_of(node)[0] for node in graph.nodes(*_NORM_OPS)}
    left = [entry for entry in left if not ("Norm" in entry.kind and entry.module in rewritten)]
    named = {entry.module for entry in left}
    left += [
        Left(*_module_of(node), why) for node, why in graph.left().items() if _module_of(node)[0] not in named
    ]
    if pack_tokens is not False:
        try:
            return Rewritten(graph.model, left, packing.rewrite(graph, None if pack_tokens else unread), None)
        except packing.NotPackableError as error:
            if pack_tokens:
                raise
            left += [Left("(the top module)", "encoder", str(error))]
    return Rewritten(graph.model, left, None, of_blind_queries(graph))
