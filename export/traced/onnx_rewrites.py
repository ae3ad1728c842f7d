"""Runs the optimiser's rewrites and its packer on a translated graph."""

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import Tensor

from ortops.optimizer import attention, packing, passes
from ortops.optimizer.graph import Graph
from ortops.optimizer.inference import infer_facts
from ortops.optimizer.nodes import arguments, kind
from ortops.optimizer.padding import Padding, of_blind_queries
from ortops.optimizer.probing import Facts
from ortops.report import Left

Feeds = Iterable[Mapping[str, Any]]  # one for each trial

_NORM_OPS = ("Sqrt", "Pow")  # of a norm that is written out


class Rewritten(NamedTuple):
    model: ir.Model
    left: list[Left]
    padding: Padding | None  # where a packed file's results are unspecified
    blind: Padding | None  # where those of another may be


def _module_of(node: ir.Node) -> tuple[str, str]:
    """The path and the class name of the innermost module that made the node. The last entry is its op."""
    path, name = (
        ["", *ast.literal_eval(node.metadata_props.get(f"pkg.torch.onnx.{key}", "[]"))[:-1]][-1]
        for key in ("name_scopes", "class_hierarchy")
    )
    return path or "(the top module)", name.rpartition(".")[2] or node.op_type


def _facts(model: ir.Model, feeds: Feeds) -> dict[ir.Value, Facts]:
    trials = [
        {name: tuple(x.shape) if isinstance(x, Tensor) else x for name, x in feed.items()} for feed in feeds
    ]
    return infer_facts(model, trials)


def simplify_masks(model: ir.Model, feeds: Feeds) -> ir.Model:
    """The one rewrite for a gradient graph, whose backward nodes read what the others would replace."""
    if model.graph.inputs and any(
        kind(node) == "ortops.Attention" and "mask" in arguments(node) for node in model.graph
    ):
        graph = Graph(model, _facts(model, feeds))
        attention.simplify_boolean_masks(graph)
        graph.tidy()
    return model


def rewrite(
    model: ir.Model,
    feeds: Feeds,
    left: Sequence[Left],
    pack_tokens: bool | None,
    unread: Collection[str],
) -> Rewritten:
    """`left` is what the trace left. `pack_tokens=None` packs if only the outputs in `unread` then change."""
    with_norms = {_module_of(node)[0] for node in model.graph if node.op_type in _NORM_OPS}
    if not model.graph.inputs:
        return Rewritten(model, list(left), None, None)
    graph = passes.rewritten(model, _facts(model, feeds), bool(pack_tokens))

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
