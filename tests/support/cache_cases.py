"""Inputs and float64 checks for CachedAttention, for the tests and the benchmarks alike."""

import torch

from ortops.export import functional, reference
from tests.support import memo
from tests.support.cases import assert_rounded

_reference = memo.by_content(reference.cached_attention)

# The further inputs and the attributes of each case.
OPTIONS = {
    "plain": ("", {}),
    "rotary": ("cos sin", {}),
    "qk_norm": ("cos sin q_norm k_norm", {"eps": 0.1}),
    "window": ("cos sin", {"window": 37}),
    "softcap": ("", {"softcap": 1.5, "scale": 0.4}),
    "alibi": ("alibi_slopes", {}),
    "distance_bias": ("distance_bias", {"scale": 0.1}),
    "all": ("cos sin q_norm k_norm alibi_slopes distance_bias", {"window": 70, "softcap": 4.0}),
}


def cache_inputs(runs, tokens, slots, dtype, *, heads=4, kv_heads=2, size=16, device="cpu"):
    """Each of `runs` is a row's (slots in use, first token, count). All that is unused holds NaN."""

    def random(*shape):
        return torch.randn(len(runs), *shape, device=device).to(dtype)

    qkv = random(tokens, (heads + 2 * kv_heads) * size)
    keys, values = random(slots, kv_heads, size), random(slots, kv_heads, size)
    positions = torch.full((len(runs), tokens), -1, dtype=torch.int32, device=device)
    for row, (used, first, count) in enumerate(runs):
        positions[row, first : first + count] = torch.arange(used, used + count)
        keys[row, used:] = values[row, used:] = torch.nan
    qkv[positions < 0] = torch.nan
    return {"qkv": qkv, "key_cache": keys, "value_cache": values, "positions": positions}


def rotary_inputs(rows, size, device="cpu"):
    angles = torch.arange(rows, device=device)[:, None] * 100 ** -torch.linspace(
        0, 1, size // 2, device=device
    )
    return {"cos": angles.cos(), "sin": angles.sin()}


def extras_for(names, dtype, slots=512, heads=4, size=16):
    known = rotary_inputs(slots, size) | {
        "q_norm": (1 + 0.2 * torch.randn(size)).to(dtype),
        "k_norm": (1 + 0.2 * torch.randn(size)).to(dtype),
        "alibi_slopes": functional.alibi_slopes(heads),
        "distance_bias": torch.randn(heads, 20),
    }
    return {name: known[name] for name in names.split()}


def _is_inexact(inputs):
    """fp32 arithmetic may round a rotated or normalised element the other way."""
    return "cos" in inputs or "q_norm" in inputs


def assert_caches(found, wanted, inputs):
    (keys, values), (wanted_keys, wanted_values) = found, wanted
    torch.testing.assert_close(values, wanted_values, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(keys.isnan(), wanted_keys.isnan())
    keys, wanted_keys = keys.nan_to_num(), wanted_keys.nan_to_num()
    if "cos" in inputs and len(inputs.get("q_norm", ())) > keys.shape[3] and keys.dtype != torch.float32:
        # A norm over all heads is rounded before RoPE. Where that goes the other way, both of a pair move.
        differs, (low, high) = keys != wanted_keys, wanted_keys.double().chunk(2, 3)
        allowed = 3 * torch.finfo(keys.dtype).eps * low.hypot(high).tile(2)
        assert ((keys.double() - wanted_keys).abs() <= allowed).all()
        assert differs.sum() <= 4 + 0.01 * inputs["qkv"][..., 0].numel() * keys[0, 0].numel()
    else:
        assert_rounded(keys, wanted_keys, roundings=2 * _is_inexact(inputs))


def beyond_rounding(y, wanted, terms, inputs, slack):
    """Where y is wrong. `terms` is the result for the values' magnitudes."""
    inexact = _is_inexact(inputs)
    assert (y.dtype, y.shape) == (inputs["qkv"].dtype, wanted.shape)
    rounding = torch.finfo(y.dtype).eps / 2
    allowed = (
        rounding * wanted.abs() + (rounding * (1 + 2 * inexact) + slack * 1e-5) * terms + 2e-7 * (terms > 0)
    )
    return ~((y - wanted).abs() <= allowed)


def assert_cached_attention(inputs, outputs, slack=1, **options):
    qkv, (y, keys, values) = inputs["qkv"].double(), outputs
    wanted, wanted_keys, wanted_values = _reference(**inputs | {"qkv": qkv}, **options)
    assert_caches((keys, values), (wanted_keys, wanted_values), inputs)

    first_value = qkv.shape[2] - values.shape[2] * values.shape[3]
    magnitudes = {"qkv": torch.cat([qkv[..., :first_value], qkv[..., first_value:].abs()], 2)}
    magnitudes["value_cache"] = inputs["value_cache"].abs()
    terms = _reference(**inputs | magnitudes, **options)[0]
    wrong = beyond_rounding(y, wanted, terms, inputs, slack)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} are wrong, from {wrong.nonzero()[0].tolist()} on"
    )
