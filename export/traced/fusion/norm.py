"""Finds norms, also those written out by hand, and folds residual adds into them."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ortops.export.ops.norm import LAYER_NORM, RMS_NORM, RMS_NORM_QUANT
from ortops.export.traced.fusion.graph import (
    Rewriter,
    arguments,
    aten,
    both_orders,
    is_like,
    is_op,
    is_tensor,
    module_of,
    sole_user,
    value,
)
from ortops.export.traced.fusion.views import CASTS, before_widening, is_cast

_NORMS = (RMS_NORM.overload, LAYER_NORM.overload, RMS_NORM_QUANT.overload)


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(aten.layer_norm.default, aten.rms_norm.default):
        _replace_builtin(rewriter, node)
    for node in rewriter.nodes(aten.mul.Tensor):
        _replace_written_out(rewriter, node)
    _report_unknown(rewriter)
    for node in rewriter.nodes(*_NORMS):
        _fold_residual(rewriter, node)


def _replace_builtin(rewriter: Rewriter, node: Node) -> None:
    call = arguments(node)
    x, weight, shape = call["input"], call["weight"], call["normalized_shape"]
    if len(shape) != 1 or not isinstance(shape[0], int):
        return rewriter.leave(node, "it does not normalise one axis of a fixed size")
    if weight is None:
        weight = rewriter.insert(node, aten.ones.default, shape, dtype=value(x).dtype, device=value(x).device)
    if node.target == aten.layer_norm.default:
        given = LAYER_NORM.with_defaults(x=x, weight=weight, bias=call["bias"], eps=float(call["eps"]))
        rewriter.replace_with_op(node, LAYER_NORM, *given)
    else:
        # torch's default is the epsilon of the type that it computes in.
        eps = torch.finfo(torch.float32).eps if call["eps"] is None else float(call["eps"])
        rewriter.replace_with_op(node, RMS_NORM, *RMS_NORM.with_defaults(x=x, weight=weight, eps=eps))
    rewriter.erase_unused(weight)


def _is_power(node: Any, exponent: float) -> bool:
    return is_op(node, aten.pow.Tensor_Scalar) and node.args[1] == exponent


def _mean_square_plus_eps(node: Any) -> tuple[Node, float] | None:
    """(x, eps) for mean(x^2, -1, keepdim=True) + eps."""
    for mean, eps in both_orders(node, aten.add.Tensor):
        if not (is_op(mean, aten.mean.dim) and isinstance(eps, float | int)):
            continue
        call = arguments(mean)
        square = call["self"]
        over_last_axis = list(call["dim"] or ()) in ([-1], [value(square).ndim - 1]) and call["keepdim"]
        is_square = _is_power(square, 2) or is_op(square, aten.square.default)
        if over_last_axis and (
            is_square or (is_op(square, aten.mul.Tensor) and square.args[0] is square.args[1])
        ):
            return before_widening(square.args[0]), float(eps)
    return None


def _normalised(node: Any) -> tuple[Node, float] | None:
    """(x, eps) for x / sqrt(mean(x^2) + eps) in its usual spellings, perhaps cast to x's dtype or fp32."""
    if is_op(node, *CASTS):
        found = _normalised(node.args[0])
        return found if found and is_cast(node, torch.float32, value(found[0]).dtype) else None
    products = both_orders(node, aten.mul.Tensor)
    candidates = [
        (x, root) for x, root in products if is_op(root, aten.rsqrt.default) or _is_power(root, -0.5)
    ]
    if is_op(node, aten.div.Tensor) and is_op(node.args[1], aten.sqrt.default):
        candidates.append(node.args)
    for x, root in candidates:
        found = _mean_square_plus_eps(root.args[0])
        if found and found[0] is before_widening(x):
            return found
    return None


def _replace_written_out(rewriter: Rewriter, product: Node) -> None:
    """normalised * weight, or * (1 + weight), as Llama, T5 and Gemma write it."""
    for normalised, factor in both_orders(product, aten.mul.Tensor):
        found = _normalised(normalised)
        if not found or not is_tensor(factor):
            continue
        x, eps = found
        offsets = [
            w for w, one in both_orders(factor, aten.add.Tensor) if isinstance(one, float | int) and one == 1
        ]
        weight = before_widening(offsets[0] if offsets else factor)
        last = sole_user(product)
        result = last if last and is_cast(last, value(x).dtype) and last.args[0] is product else product
        given = RMS_NORM.with_defaults(x=x, weight=weight, eps=eps, zero_centered=bool(offsets))
        rewriter.replace_with_op(result, RMS_NORM, *given)
        return


def _report_unknown(rewriter: Rewriter) -> None:
    settled = {module_of(node)[0] for node in rewriter.nodes(*_NORMS)} | {
        left.module for left in rewriter.left
    }
    for node in rewriter.nodes():
        path, kind = module_of(node)
        if kind.rstrip("123d").endswith("Norm") and path not in settled:
            rewriter.leave(node, "it is not a LayerNorm or an RMSNorm in a form that ortops knows")
            settled.add(path)


def _fold_residual(rewriter: Rewriter, norm: Node) -> None:
    call = arguments(norm)
    add = call["x"]
    terms = both_orders(add, aten.add.Tensor)
    if call["residual"] is not None or call.get("addend") is not None:
        return
    if not terms or any(name != "x" and call[name] is add for name in call):
        return
    if not all(is_like(term, add) for term in terms[0]):  # an add that broadcasts or promotes is no residual
        return

    # The fused node goes before the sum's first user, and needs the norm's other inputs by then.
    first_user = min(add.users)
    if any(source is not add and not source < first_user for source in norm.all_input_nodes):
        return
    x, residual = terms[0]
    fused = rewriter.insert(first_user, norm.target, *{**call, "x": x, "residual": residual}.values())  # type: ignore[arg-type]
    total = rewriter.insert(first_user, operator.getitem, fused, len(value(fused)) - 1)
    rewriter.replace(norm, fused)
    if not add._erased:
        rewriter.replace(add, total)
    rewriter.erase_unused(total)
