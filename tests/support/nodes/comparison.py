"""Holds two runs of a node to each other. Each family's own tests hold the kernels to float64."""

import math

import numpy as np

# Of the largest expected value, by the coarsest dtype that a node has.
_TOLERANCES = {"float32": 2e-4, "float16": 4e-3, "bfloat16": 3e-2}
_OF_FLIPPED_ROUNDING = {"int8": 1e-2, "float8_e4m3fn": 6e-2}  # where x is rounded to 8 bits inside a GEMM


def specified(node, y):
    """Without the rows past a row_count, and those that are not the place of exactly one token."""
    if "places" in node.inputs:
        rows, counts = np.unique(node.inputs["places"], return_counts=True)
        return y[rows[(counts == 1) & (rows >= 0) & (rows < len(y))]]
    if "row_count" not in node.inputs:
        return y
    return y.reshape(math.prod(y.shape[:-1]), y.shape[-1])[: max(node.inputs["row_count"].item(), 0)]


def _tolerance(node):
    found = [_TOLERANCES.get(x.dtype.name, 2e-4) for x in node.inputs.values()]
    if node.op == "FusedQuantLinear":
        found.append(_OF_FLIPPED_ROUNDING[node.inputs["weight"].dtype.name])
    if node.op == "QuantPagedAttention":
        found.append(_OF_FLIPPED_ROUNDING["int8"])
    if node.attributes.get("tf32") or (node.op == "QuantLinear" and node.inputs["x"].dtype != np.int8):
        found.append(_TOLERANCES["float16"])
    return max(found)


def assert_close(node, actual, expected):
    for name, y in actual.items():
        wanted = expected[name]
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape), f"{name} of {node}"
        found, wanted = (specified(node, x).astype(np.float64) for x in (y, wanted))
        relative, absolute = 0, 0
        if y.dtype == np.int8:
            absolute = 1
        elif y.dtype.name == "float8_e4m3fn":
            relative, absolute = 1 / 8, 2e-2
        elif "float" in y.dtype.name:
            absolute = _tolerance(node) * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        with np.errstate(invalid="ignore"):
            is_close = (abs(found - wanted) <= absolute + relative * abs(wanted)).all()
        if not is_close:  # numpy's slower check also pairs up NaN and infinities
            np.testing.assert_allclose(found, wanted, relative, absolute, err_msg=f"{name} of {node}")


def assert_same(node, first, second):
    """Bit for bit."""
    for name, y in first.items():
        assert specified(node, y).tobytes() == specified(node, second[name]).tobytes(), f"{name} of {node}"
