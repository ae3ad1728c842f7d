"""Undoes a reshape from [B,S,C] to [B*S,C] and back, around work that goes row by row anyway.

A reshape that keeps [B,S,C] goes too.
"""

from contextlib import suppress

import onnx_ir as ir

from ortops.optimizer import rows
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import inputs_of, kind
from ortops.optimizer.proof.algebra import equal


def _rewrite(graph: Graph, flatten: ir.Node) -> None:
    (x,), flat = inputs_of(flatten, 1), flatten.outputs[0]
    tokens = graph.dims(x)[:-1]
    if len(tokens) == 2 and x.producer() and not x.is_graph_output() and graph.same_shape(x, flat):
        return graph.replace(flat, x)
    if len(tokens) != 2 or not equal(graph.dims(flat), (tokens[0] * tokens[1], graph.dims(x)[-1])):
        return
    inside, between, exits = {flat}, [], []
    for node in graph.model.graph.all_nodes():
        if not inside.intersection(node.inputs):
            continue
        if (
            kind(node) == "Reshape"
            and node.graph is flat.graph
            and rows.has_tokens(graph, node.outputs[0], tokens)
        ):
            exits.append(node)
        elif (read := rows.row_inputs(graph, node, graph.dims(flat)[:1])) and inside.issuperset(read):
            between.append(node)
            inside.update(node.outputs)
        else:
            return
    if not between or any(y.is_graph_output() for y in inside):
        return
    moved = {flat: x}
    for node in between:
        moved |= zip(node.outputs, rows.on_other_rows(graph, node, moved), strict=False)
    for node in exits:
        graph.replace(node.outputs[0], moved[inputs_of(node, 1)[0]])
    graph.tidy()


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("Reshape"):
        with suppress(UnfitError):
            if node.graph:  # or an earlier rewrite has removed it
                _rewrite(graph, node)
