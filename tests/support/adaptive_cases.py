"""AdaptiveNorm's inputs and tolerance, for the tests and the benchmarks alike."""

import torch

from ortops.export import reference
from tests.support import cases


def adaptive_inputs(shape, dtype, names, *, vectors=None, weight_dtype=None, device="cpu"):
    """x, and the optional inputs that `names` lists. A gate, scale or shift is [*vectors, C]."""
    vectors = (shape[0], *[1] * (len(shape) - 2)) if vectors is None else vectors
    layouts = dict.fromkeys(["weight", "bias"], (shape[-1:], weight_dtype or dtype, 1))
    layouts["residual"] = shape, dtype, 1
    layouts |= dict.fromkeys(["gate", "scale", "shift"], ((*vectors, shape[-1]), dtype, 0.5))
    inputs = {"x": (torch.randn(shape, device=device) + 0.25).to(dtype)}
    for name in names.split():
        size, kind, spread = layouts[name]
        inputs[name] = (spread * torch.randn(size, device=device)).to(kind)
    return inputs


def assert_adaptive_norm(inputs, outputs, slack=1, **options):
    """Holds the sum to float64, and y to float64 of that rounded sum, each with one rounding."""
    y, *summed = outputs
    given = {name: x.to(y.device) for name, x in inputs.items()}
    assert [(out.dtype, out.shape) for out in outputs] == [(given["x"].dtype, given["x"].shape)] * (
        1 + ("residual" in given)
    )
    if summed:
        wide = {name: given.pop(name).double() for name in ("x", "residual", "gate") if name in given}
        cases.assert_rounded(summed[0], reference.adaptive_norm(**wide)[1], atol=5e-7)
        given["x"] = summed[0]
    cases.assert_rounded(y, cases.exact("adaptive_norm", given, **options)[0], atol=slack * 4e-6)
