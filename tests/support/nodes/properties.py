"""What must hold for any node: an error that names the op, or the documented result."""

import math

import numpy as np

from ortops import _C
from ortops.runtime import arrays
from tests.support.nodes.comparison import assert_close, assert_same
from tests.support.nodes.node import Node, run_raw


def output_bytes(node):
    return sum(math.prod(shape) * arrays.NUMPY_DTYPES[n].itemsize for n, shape in node.plan().values())


def refusal(node, attempt):
    """The attempt's result and None, or None and its error."""
    try:
        return attempt(), None
    except (ValueError, TypeError, RuntimeError) as error:
        assert not isinstance(error, RuntimeError) or "is registered" in str(error), f"{error} for {node}"
        assert str(error).startswith(f"{node.op}: "), f"{error} for {node}"
        return None, error


def is_tame(node):
    """Without the extreme floats on which two right implementations may differ."""
    tensors = [
        x.astype(np.float32)
        for name, x in node.inputs.items()
        if name != "scores" and "float" in x.dtype.name
    ]
    numbers = [np.float32(value) for value in node.attributes.values() if isinstance(value, float)]
    return all(((x == 0) | ((abs(x) < 1e5) & (abs(x) > 1e-30))).all() for x in (*tensors, *numbers))


def follows_its_forward(node):
    """A gradient is unspecified for a y, an lse or normalisers that its forward op cannot have given."""
    if node.op == "CrossEntropyGrad":
        forward = Node("CrossEntropy", {x: node.inputs[x] for x in ("logits", "labels")}, node.attributes)
        return np.array_equal(run_raw(forward, "cpu")["normalisers"], node.inputs["normalisers"])
    if node.op not in ("SoftmaxGrad", "AttentionGrad"):
        return True
    forward = _C.OPS[node.op.removesuffix("Grad")]
    given = node.inputs | {"x": np.zeros_like(node.inputs["y"])}
    inputs = {e.name: given[e.name] for e in forward.inputs if e.name in given}
    if node.op == "SoftmaxGrad":
        is_hidden = run_raw(Node("Softmax", inputs, node.attributes), "cpu")["y"] == 0
        return not node.inputs["y"][is_hidden].any()
    attention = Node("Attention", inputs, node.attributes | {"return_lse": True})
    results, error = refusal(attention, lambda: run_raw(attention, "cpu"))
    return bool(error) or np.array_equal(results["lse"], given["lse"])


def as_cuda_reads_it(node):
    """For the wrong values that docs/ops gives a valid meaning on CUDA."""
    given, mended = node.inputs, {}
    if "row_count" in given:
        mended["row_count"] = given["row_count"].clip(0, math.prod(given["x"].shape[:-1]))
    if node.op == "TakeRows":
        is_inside = (given["indices"] >= 0) & (given["indices"] < math.prod(given["x"].shape[:-1]))
        mended["indices"] = np.where(is_inside, given["indices"], np.int32(-1))
    if "places" in given:
        is_inside = (given["places"] >= 0) & (given["places"] < len(given["x"]))
        mended["places"] = np.where(is_inside, given["places"], np.int32(-1))
    if "key_lengths" in given and "cu_seqlens_q" not in given:
        keys = given.get("k", given["q"]).shape[int(node.attributes.get("batch_first", True))]
        mended["key_lengths"] = given["key_lengths"].clip(0, keys)
    return node.with_inputs(**{name: np.array(x) for name, x in mended.items()})


def writes_a_shared_block(node):
    """Its sequences then race on CUDA."""
    return "while it is shared" in str(refusal(node, lambda: run_raw(node, "cpu"))[1])


def check_raw(node, device, unaligned=False, fills=(0xFF, 0)):
    """Gives the outputs, or None for an error. They may not depend on what their memory held before."""
    _, error = refusal(node, node.plan)
    if error or output_bytes(node) > 2**28:
        return None
    found, error = refusal(node, lambda: run_raw(node, device, fills[0], unaligned))
    if error:
        assert device == "cpu" or node.op == "AllReduce", f"{error} for {node}"
        return None
    if device == "cuda" and node.op.endswith("PagedAttention") and writes_a_shared_block(node):
        return found
    for fill in fills[1:]:
        assert_same(node, found, run_raw(node, device, fill, unaligned))
    if device == "cuda" and is_tame(node):
        expected, error = refusal(node, lambda: run_raw(as_cuda_reads_it(node), "cpu"))
        if not error and follows_its_forward(as_cuda_reads_it(node)):
            assert_close(node, found, expected)
        elif "cu_seqlens" in str(error):
            assert np.isnan(next(iter(found.values())).astype(np.float32)).all(), f"{error} for {node}"
    return found
