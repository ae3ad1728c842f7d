"""QKNormRoPE's inputs and tolerance, for the tests and the benchmarks alike."""

import torch

from tests.support import cases


def rope_inputs(tokens, heads, size, dtype, names, *, table=None, table_dtype=None, weight_dtype=None):
    """x [*tokens, heads * size], and the optional inputs that `names` lists. "tables" stands for both.

    The halves of a full-width table differ. With places, a quarter of the tokens and of the rows are unused.
    """
    inputs, names = {"x": (torch.randn(*tokens, heads * size) + 0.25).to(dtype)}, names.split()
    if "tables" in names:
        angles = 7 * torch.rand(table or (tokens[1], size // 2))
        inputs |= {"cos": angles.cos().to(table_dtype or dtype), "sin": angles.sin().to(table_dtype or dtype)}
    for name in ("q_weight", "k_weight", "q_bias", "k_bias"):
        if name in names:
            inputs[name] = torch.randn(size).to(weight_dtype or dtype)
    if "places" in names:
        inputs["x"] = inputs["x"].flatten(0, 1)
        rows = torch.randperm(len(inputs["x"])).view(tokens)
        inputs["places"] = rows.masked_fill(torch.rand(tokens) < 0.25, -1).int()
    return inputs


def assert_rope(inputs, y, slack=1, **options):
    """Holds the rows that have a token to float64, with one rounding."""
    (expected,) = cases.exact("qk_norm_rope", {name: x.to(y.device) for name, x in inputs.items()}, **options)
    assert (y.dtype, y.shape) == (inputs["x"].dtype, expected.shape)
    if "places" in inputs:
        rows = inputs["places"][inputs["places"] >= 0].to(y.device)
        y, expected = y[rows], expected[rows]
    cases.assert_rounded(y, expected, atol=slack * 4e-6)
