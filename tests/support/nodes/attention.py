"""Examples of attention, with and without a KV cache, and of what prepares its heads."""

import ml_dtypes
import numpy as np

from tests.support.nodes.node import Node, run_raw


def _head_size(d):
    return d.size(8, 16, 32, 64, 64, 80, 128, 128, 192, 256)


def _operands(d, q_tokens, k_tokens, heads, kv_heads):
    """In one of the layouts."""
    size, merged = _head_size(d), d.flip()
    counts = {"num_heads": heads, "num_kv_heads": kv_heads} if merged else {}

    def tensor(tokens, *axes):
        return d.floats(*tokens, np.prod(axes) * size) if merged else d.floats(*tokens, *axes, size)

    if q_tokens == k_tokens and (merged or heads == kv_heads) and d.flip():
        return counts | {"q": tensor(q_tokens, *((heads + 2 * kv_heads,) if merged else (3, heads)))}
    if d.flip(0.3):
        return counts | {"q": tensor(q_tokens, heads), "k": tensor(k_tokens, 2, kv_heads)}
    return counts | {
        "q": tensor(q_tokens, heads),
        "k": tensor(k_tokens, kv_heads),
        "v": tensor(k_tokens, kv_heads),
    }


def _score_options(d, shape):
    """Often only one, as some kernels take no other."""
    options = {
        "bias": d.floats(
            *d.pick(d.broadcast_of(*shape), (1, *shape[1:])), dtype=d.pick(d.dtype, d.dtype, np.float32)
        ),
        "alibi_slopes": d.factors(shape[1]) / 16,
        "softcap": 5.0,
        "dropout": 0.25,
    }
    if d.flip(0.2):  # one for the whole batch
        return {"bias": d.floats(1, *shape[1:])}
    names = d.pick([], [], ["bias"], ["alibi_slopes"], [name for name in options if d.flip()])
    given = {name: options[name] for name in names}
    if "dropout" in given:
        given |= {name: d.ints(0, 9, dtype=np.int64) for name in ("seed", "batch_offset", "head_offset")}
    return given | {"bias_before_scale": "bias" in given and "softcap" not in given and d.flip(0.3)}


def _attention(d):
    queries = d.size(3, 5, 1, 40, 128, 137, 264)
    keys = d.pick(queries, queries, d.size(4, 7, 64, 200, 391))
    # Many blocks change the generic kernel's tiles, and many sequences the schedule.
    batch = d.size(2, 1, 3, *[70] * (queries * keys < 20_000))
    kv_heads, integers, causal = d.size(1, 2), d.pick(np.int32, np.int64), d.flip()
    heads = kv_heads * d.size(2, 1, 2)
    given = _score_options(d, (batch, heads, queries, keys)) | {
        "mask": d.maybe(d.mask(*d.broadcast_of(batch, heads, queries, keys)), 0.3),
        "key_lengths": d.maybe(d.ints(0, keys, batch, dtype=integers), 0.3),
        "row_offset": d.maybe(d.ints(-2, keys, dtype=np.int64), 0.2),
        "scale": d.maybe(0.2),
        "causal": causal,
        "window": d.maybe(d.size(2, 3, 100), 0.3),
        "return_lse": d.flip(),
    }
    if d.flip(0.25):
        lengths = (d.ints(0, most, batch) for most in (queries, keys))
        q_starts, k_starts = (np.cumsum([0, *each], dtype=integers) for each in lengths)
        given |= {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts, "key_lengths": None}
        return given | _operands(d, (q_starts[-1] + 1,), (k_starts[-1] + 1,), heads, kv_heads)
    order = 1 if d.flip(0.8) else -1
    given |= _operands(d, (batch, queries)[::order], (batch, keys)[::order], heads, kv_heads)
    return given | {"batch_first": order == 1}


def _attention_with_sinks(d):
    given = _attention(d)
    return given | {"sinks": d.maybe(d.factors(given.get("num_heads") or given["q"].shape[-2], high=5), 0.3)}


def _with_head_options(d, given, kv_heads, size):
    """Sinks, and QK-norm over each head or over all."""
    heads = given["num_heads"]
    if d.flip(0.3):
        given |= {"q_norm": d.floats(size), "k_norm": d.floats(size)}
    if d.seed % 5 == 2:
        given |= {"q_norm": d.floats(heads * size), "k_norm": d.floats(kv_heads * size)}
    return given | {"sinks": np.linspace(0, 5, heads, dtype=np.float32) if d.seed % 4 == 1 else None}


def _attention_grad(d):
    given = {name: value for name, value in _attention(d).items() if value is not None}
    inputs = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    attributes = {name: given[name] for name in given.keys() - inputs.keys()} | {"return_lse": True}
    results = run_raw(Node("Attention", inputs, attributes), "cpu")
    given |= results | {"return_lse": None, "bias_grad": "bias" in given and d.flip()}
    dlse = d.maybe(d.floats(*results["lse"].shape, dtype=np.float32))
    return given | {"dy": d.floats(*results["y"].shape), "dlse": dlse}


def _cached_attention(d):
    tokens, size, kv_heads = d.size(3, 1, 1, 1, 20, 70, 150), _head_size(d), d.size(1, 2)
    batch, heads = d.size(2, 1, 5), kv_heads * d.size(2, 1, 4)
    slots = tokens + d.size(3, 5, 300, 1500, *[9000] * (tokens < 64))
    if d.seed % 8 == 5 and not d.small:  # so long that Hopper merges its splits in a second launch
        tokens, batch, slots = 1, 1, 9000
    positions = d.ints(0, slots - tokens, batch, 1) + np.arange(tokens, dtype=np.int32)
    padding = d.ints(0, tokens - 1, batch, 1) * d.flip(0.3)
    given = {
        "qkv": d.floats(batch, tokens, (heads + 2 * kv_heads) * size),
        "key_cache": d.floats(batch, slots, kv_heads, size),
        "value_cache": d.floats(batch, slots, kv_heads, size),
        "positions": np.where(np.arange(tokens) < padding, np.int32(-1), positions),
        "cache_lengths": d.maybe(d.ints(0, slots - tokens, batch), 0.3),
        "num_heads": heads,
        "scale": d.maybe(0.2),
        "window": d.maybe(d.size(2, 3, 100), 0.2),
        "softcap": d.maybe(5.0, 0.15),
        "alibi_slopes": d.maybe(d.factors(heads) / 16, 0.15),
        "distance_bias": d.maybe(d.factors(heads, 4), 0.15),
    }
    if d.flip(0.7):
        angles = d.factors(slots, size // 2, low=0, high=6)
        given |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    given = _with_head_options(d, given, kv_heads, size)
    if d.flip(0.3):
        given |= {"ancestors": np.tril(d.mask(batch, tokens, tokens)), "positions": positions}
    return given


def _paged_attention(d, crosses=True):
    size, kv_heads, block_size, is_cross = (
        _head_size(d),
        d.size(1, 2),
        d.size(16, 16, 128, 128, 128),
        d.flip(0.2) and crosses,
    )
    heads, batch = kv_heads * d.size(2, 1, 4), d.size(2, 3, 1, 6)
    kinds = d.size([3, 1], [1], [1], [20, 0, 1, 5], [150, 1, 5, 70, 0], [70, 1, 64])
    spans = np.resize(kinds, batch)
    used = d.ints(0, d.size(3, 20, 300, 1500), batch)
    used[-1] = d.size(*[used[-1]] * 4, *[9000] * int(spans.max() < 64 and size <= 128))
    needed = -(-(used + spans) // block_size)
    table = np.full((batch, needed.max() + 1), -1, np.int32)
    table[np.arange(table.shape[1]) < needed[:, None]] = d.rng.permutation(needed.sum())
    padding = d.ints(0, 2, batch) * d.flip(0.3)
    runs = [
        np.where(np.arange(n) < pad, -1, first + np.arange(n))
        for first, n, pad in np.c_[used, spans, padding]
    ]
    positions = np.concatenate([*runs, [-1] * d.pick(0, 2)]).astype(np.int32)
    given = {
        "qkv": d.floats(len(positions), (heads + 2 * kv_heads * (not is_cross)) * size),
        "positions": positions,
        "query_starts": np.cumsum([0, *spans], dtype=np.int32),
        "cache_lengths": used,
        "block_table": table,
        "key_cache": d.floats(needed.sum() + 1, block_size, kv_heads * (1 + is_cross), size),
        "max_queries": d.maybe(np.int64(spans.max()), 0.7),
        "balance": d.pick(None, np.int64(0), np.int64(1)),
        "num_heads": heads,
        "scale": d.maybe(0.2),
        "softcap": d.maybe(5.0, 0.15),
    }
    if is_cross:
        return given
    given |= {
        "value_cache": d.floats(*given["key_cache"].shape),
        "window": d.maybe(d.size(2, 3, 100), 0.2),
        "alibi_slopes": d.maybe(d.factors(heads) / 16, 0.15),
        "distance_bias": d.maybe(d.factors(heads, 4), 0.15),
        "ancestors": d.maybe(d.mask(len(positions), d.size(3, 5, 24, 80)), 0.3),
    }
    if d.flip(0.7):
        angles = d.factors((used + spans).max(), size // 2, low=0, high=6)
        given |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    return _with_head_options(d, given, kv_heads, size)


def _quant_paged_attention(d):
    given = _paged_attention(d, crosses=False)
    *slots, kv_heads, size = shape = given["key_cache"].shape
    may_shift = given["sinks"] is None and given["softcap"] is None
    return given | {
        "key_cache": d.quantised(np.int8, *shape),
        "value_cache": d.quantised(ml_dtypes.float8_e4m3fn, *shape),
        "cache_scales": (d.factors(*slots, kv_heads, 2) / 64).astype(d.dtype),
        "key_offset": d.maybe(d.floats(kv_heads, size, dtype=np.float32)) if may_shift else None,
        "key_scale": d.maybe(d.factors(kv_heads, size)),
        "max_prefills": d.maybe(np.int64((np.diff(given["query_starts"]) > 1).sum())),
    }


def _qk_norm_rope(d):
    batch, length, size = d.size(2, 1, 3), d.size(3, 5, 1, 40, 900), _head_size(d)
    heads, kv_heads, norm = d.size(2, 1, 5, 8), d.size(1, 0, 2, 5), d.pick("rms", "layer")
    rotated = d.pick(size, size, size // 2, 2)
    given = {
        "x": d.floats(batch, length, (heads + kv_heads * d.pick(1, 2)) * size),
        "head_size": size,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "rotary_dim": None if rotated == size else rotated,
        "interleaved": d.flip(),
        "norm": norm,
        "zero_centered": d.flip(),
    }
    if d.flip(0.8):
        shape = (*d.pick((), (1,), (batch,)), length, d.pick(rotated // 2, rotated))
        angles, dtype = d.factors(*shape, low=0, high=6), d.pick(d.dtype, np.float32)
        given |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    dtype = d.pick(d.dtype, np.float32)
    for part in "qk":
        if d.flip(0.7):
            given[f"{part}_weight"] = d.floats(size, dtype=dtype)
            given[f"{part}_bias"] = d.maybe(d.floats(size, dtype=dtype)) if norm == "layer" else None
    if d.flip(0.3):
        rows = d.rng.permutation(batch * length).astype(np.int32).reshape(batch, length)
        given["places"] = np.where(d.mask(batch, length), rows, np.int32(-1))
        given["x"] = given["x"].reshape(batch * length, -1)
    return given


def _qk_norm_rope_grad(d):
    given = _qk_norm_rope(d)
    x = given["x"].reshape(*given["places"].shape, -1) if "places" in given else given["x"]
    has_norm = "q_weight" in given or "k_weight" in given
    given |= dict.fromkeys(["places", "q_bias", "k_bias"])
    return given | {"x": x if has_norm else None, "dy": d.floats(*x.shape), "weight_grad": d.flip(0.8)}


MAKERS = {
    "Attention": _attention_with_sinks,
    "AttentionGrad": _attention_grad,
    "CachedAttention": _cached_attention,
    "PagedAttention": _paged_attention,
    "QuantPagedAttention": _quant_paged_attention,
    "QKNormRoPE": _qk_norm_rope,
    "QKNormRoPEGrad": _qk_norm_rope_grad,
    "AlibiBias": lambda d: {
        "slopes": d.factors(d.size(2, 3, 32)),
        "key_length": np.int64(d.size(5, 8, 2049)),
    },
}
