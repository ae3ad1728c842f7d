"""Moves an exported torch graph onto the ortops ops.

The rewrites match torch's own ops with their exact shapes and dtypes, never a module's name. So they reach
users' own modules, and a variant that they do not know stays as it is. These are the rewrites that must come
before autograd and calibration. All others work on the ONNX graph, in `ortops.optimizer`.
"""

import torch
from torch.export import ExportedProgram

from ortops.export.traced.fusion import (
    attention,
    embedding,
    indexing,
    linear,
    loss,
    norm,
    positions,
    rope,
    routing,
)
from ortops.export.traced.fusion.graph import Rewriter, without_guards
from ortops.report import Left


def rewrite(
    program: ExportedProgram, fused: bool, differentiable: bool = False
) -> tuple[ExportedProgram, list[Left]]:
    """The rewritten program, and the layers that stayed. Unless `fused`, only experts become an ortops op."""
    # Rewrites move work past other nodes, which is sound only if none writes in place.
    modules = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    schemas = (getattr(node.target, "_schema", None) for module in modules for node in module.graph.nodes)
    if any(schema is not None and schema.is_mutable for schema in schemas):
        program = without_guards(program).run_decompositions({})

    rewriter = Rewriter(program, differentiable)
    indexing.rewrite(rewriter)
    routing.rewrite(rewriter)
    if fused:
        positions.rewrite(rewriter)
        norm.rewrite(rewriter)
        linear.rewrite(rewriter)
        attention.rewrite(rewriter)
        if differentiable:
            rope.rewrite(rewriter)
            loss.rewrite(rewriter)
            attention.report_written_out(rewriter)
        else:
            embedding.rewrite(rewriter)
    rewriter.finish()
    return program, rewriter.left
