"""Inputs and float64 checks for QuantPagedAttention, for the tests and the benchmarks alike."""

import itertools

import torch

from ortops.export import reference
from ortops.export.ops.cached_attention import prepared_heads
from tests.support.cache_cases import beyond_rounding

CACHES = "key_cache", "value_cache", "cache_scales"
_HEAD_INPUTS = "cos", "sin", "q_norm", "k_norm"
_HINTS = "max_queries", "balance", "max_prefills"


def coded_inputs(inputs, *, offset=False, scale=False):
    """From `paged_inputs`. A slot that no token sees has NaN for its scales and its values' codes."""
    keys, values = inputs["key_cache"].float(), inputs["value_cache"].float()
    largest = torch.stack([keys.abs().amax(3) / 127, values.abs().amax(3) / 448], 3)
    coded = {
        "key_cache": (keys / largest[..., :1]).nan_to_num().round().to(torch.int8),
        "value_cache": (values / largest[..., 1:]).to(torch.float8_e4m3fn),
        "cache_scales": largest.to(inputs["qkv"].dtype),
    }
    if offset:
        coded["key_offset"] = torch.randn(keys.shape[2:], device=keys.device)
    if scale:
        coded["key_scale"] = 2.0 ** torch.randint(-1, 2, keys.shape[2:], device=keys.device)
    return inputs | coded


def _new_slots(inputs):
    """The tokens that are no padding, and their blocks and offsets."""
    size, found = inputs["key_cache"].shape[1], []
    positions, table = inputs["positions"].tolist(), inputs["block_table"].tolist()
    for row, (first, last) in enumerate(itertools.pairwise(inputs["query_starts"].tolist())):
        live = enumerate(
            (t for t in range(first, last) if positions[t] >= 0), int(inputs["cache_lengths"][row])
        )
        found += [(token, table[row][slot // size], slot % size) for slot, token in live]
    return torch.tensor(found, dtype=torch.int64, device=inputs["qkv"].device).view(-1, 3).T


def _decoded(keys, values, scales):
    return [
        (codes.double() * scales[..., i, None]).to(scales.dtype) for i, codes in enumerate((keys, values))
    ]


def assert_coded_attention(inputs, outputs, slack=1, *, num_heads, eps=1e-6, **options):
    """Each new code is a nearest one, no other byte has changed, and y is the attention over those codes."""
    (y, *caches), dtype = outputs, inputs["qkv"].dtype
    kv_heads, size = inputs["key_cache"].shape[2:]
    tokens, *slots = _new_slots(inputs)
    is_old = torch.ones(inputs["key_cache"].shape[:2], dtype=torch.bool, device=y.device)
    is_old[*slots] = False
    for name, cache in zip(CACHES, caches, strict=True):
        assert cache.dtype == inputs[name].dtype
        torch.testing.assert_close(
            cache.float()[is_old], inputs[name].float()[is_old], rtol=0, atol=0, equal_nan=True
        )

    heads = inputs["qkv"].double().unflatten(1, (num_heads + 2 * kv_heads, size))
    q, k, v = prepared_heads(
        heads, inputs["positions"], num_heads, dtype, *map(inputs.get, _HEAD_INPUTS), eps
    )
    factors = inputs.get("key_scale", y.new_ones(kv_heads, size)).double()
    q, k, v = q * factors.repeat_interleave(num_heads // kv_heads, 0), k[tokens].double(), v[tokens]
    rounding = (
        2 * torch.finfo(dtype).eps * k.abs().amax(2, True) / factors * ("cos" in inputs or "q_norm" in inputs)
    )
    k = (k - inputs.get("key_offset", 0)) / factors
    keys, values, scales = (cache.double()[*slots] for cache in caches)
    assert (
        (keys * scales[..., :1] - k).abs() <= scales[..., :1] * (0.501 + 0.5 * (keys.abs() == 127)) + rounding
    ).all()
    assert ((values * scales[..., 1:] - v).abs() <= v.abs() / 16 + scales[..., 1:] * 2**-10).all()
    assert (keys.abs().amax(2) >= 126).all() and (values.abs().amax(2) == 448).all()

    heads[:, :num_heads] = q.to(dtype)
    heads[tokens, num_heads:] = torch.cat(_decoded(keys, values, scales.to(dtype)), 1).double()
    others = (*CACHES, *_HEAD_INPUTS, *_HINTS, "key_offset", "key_scale")
    given = {name: x for name, x in (inputs | options).items() if name not in others} | {
        "num_heads": num_heads
    }
    given["key_cache"], old_values = _decoded(*map(inputs.get, CACHES))
    wanted = reference.paged_attention(**given | {"qkv": heads.flatten(1), "value_cache": old_values})[0]
    heads[:, -kv_heads:].abs_()
    terms = reference.paged_attention(**given | {"qkv": heads.flatten(1), "value_cache": old_values.abs()})[0]
    wrong = beyond_rounding(y, wanted, terms, inputs, slack)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} are wrong, in tokens {wrong.any(1).nonzero()[:20, 0].tolist()}"
    )
