"""Attention, with and without a KV cache, and what prepares its heads."""

from tests.plans.cases.case import BOOL, F32, FP8, INT8, INT32, INT64, tensor
from tests.plans.cases.models import ALL

_LONGEST = 2**20
_MOST_PLACES = 2**28  # of packed tokens, of slots in a cache, and of query heads in a step


def _heads(d):
    """Query heads, KV heads, and their size."""
    if d.flip():
        model = d.choice(ALL)
        return model.heads, model.kv_heads, model.head_size
    kv_heads = d.up_to(32)
    return kv_heads * d.up_to(d.pick(4, 128)), kv_heads, 8 * d.randint(1, 32)


def _attention(d):
    (heads, kv_heads, size), batch, queries = _heads(d), d.up_to(d.pick(8, 4096)), d.up_to(d.pick(512, 2**17))
    keys = d.pick(queries, d.up_to(_LONGEST))
    batch = min(batch, _MOST_PLACES // max(queries, keys))
    q_axes, k_axes = (batch, queries), (batch, keys)
    given = {"causal": d.flip(), "window": d.maybe(d.up_to(4096), 0.2)}
    if d.flip(0.3):
        q_axes, k_axes = (batch * queries,), (batch * keys,)
        given |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], tensor(INT32, batch + 1))
    else:
        scores = [n if d.flip(0.7) else 1 for n in (batch, heads, queries, keys)]
        given |= {"mask": d.maybe(tensor(BOOL, *scores), 0.3), "bias": d.maybe(d.weights(*scores), 0.3)}
        given |= {"key_lengths": d.maybe(tensor(INT32, batch), 0.3)}
    if d.flip(0.2):
        given |= d.pick({"alibi_slopes": tensor(F32, heads)}, {"softcap": 50.0})
    if d.flip(0.1):
        given |= {"dropout": 0.1, "seed": tensor(INT64)}
    k = d.floats(*k_axes, kv_heads, size)
    return given | {"q": d.floats(*q_axes, heads, size), "k": k, "v": k}


def _attention_with_sinks(d):
    given = _attention(d)
    return given | {"sinks": d.maybe(tensor(F32, given["q"].shape[-2]), 0.2), "return_lse": d.flip()}


def _attention_grad(d):
    given = _attention(d)
    *batch, queries, heads, _ = given["q"].shape
    given |= {"y": given["q"], "dy": given["q"], "lse": tensor(F32, *batch, heads, queries)}
    return given | {"bias_grad": bool(given.get("bias")) and d.flip(0.8)}


def _cache_options(d, heads, kv_heads, size, slots):
    given = {"window": d.maybe(d.up_to(4096), 0.2), "sinks": d.maybe(tensor(F32, heads), 0.2)}
    if d.flip(0.2):
        slopes, table = tensor(F32, heads), tensor(F32, heads, 128)
        given |= d.pick({"alibi_slopes": slopes}, {"distance_bias": table}, {"softcap": 50.0})
    if d.flip(0.7):
        given |= dict.fromkeys(["cos", "sin"], tensor(F32, slots, size // 2))
    if d.flip(0.3):
        q_size, k_size = d.pick((size, size), (heads * size, kv_heads * size))
        given |= {"q_norm": d.floats(q_size), "k_norm": d.floats(k_size)}
    return given


def _step(d, heads):
    """Sequences, the most new tokens of one, the cache's slots for one, and the nodes of a draft tree."""
    tree = d.maybe(d.up_to(256), 0.25)
    tokens = tree or d.pick(1, 1, d.up_to(64), d.up_to(2**15))
    slots = tokens + d.up_to(d.pick(8192, _LONGEST))
    most_sequences = _MOST_PLACES // max(slots + 256, tokens * heads)
    return d.up_to(min(d.pick(4, 2048), most_sequences)), tokens, slots, tree


def _cached_attention(d):
    heads, kv_heads, size = _heads(d)
    batch, tokens, slots, tree = _step(d, heads)
    given = dict.fromkeys(["key_cache", "value_cache"], d.floats(batch, slots, kv_heads, size))
    given |= {
        "qkv": d.floats(batch, tokens, (heads + 2 * kv_heads) * size),
        "positions": tensor(INT32, batch, tokens),
        "cache_lengths": d.maybe(tensor(INT32, batch)),
        "ancestors": tree and tensor(BOOL, batch, tokens, tree),
        "num_heads": heads,
    }
    return given | _cache_options(d, heads, kv_heads, size, slots)


def _paged_attention(d, crosses=True):
    heads, kv_heads, size = _heads(d)
    batch, longest, slots, tree = _step(d, heads)
    tokens, block_size = d.pick(batch * longest, batch - 1 + longest), d.pick(16, 128, 128, 256)
    width = -(-slots // block_size)
    blocks = d.pick(width, width * batch)
    given = {
        "positions": tensor(INT32, tokens),
        "query_starts": tensor(INT32, batch + 1),
        "cache_lengths": tensor(INT32, batch),
        "block_table": tensor(INT32, batch, width),
        # Without it, each sequence gets blocks for all the step's tokens.
        "max_queries": longest if batch * tokens * heads > 2**30 else d.maybe(longest, 0.8),
        "balance": d.pick(None, 0, 1),
        "num_heads": heads,
    }
    if d.flip(0.1) and crosses:  # cross-attention
        cache = d.floats(blocks, block_size, 2 * kv_heads, size)
        return given | {"qkv": d.floats(tokens, heads * size), "key_cache": cache}
    given |= dict.fromkeys(["key_cache", "value_cache"], d.floats(blocks, block_size, kv_heads, size))
    given |= {
        "qkv": d.floats(tokens, (heads + 2 * kv_heads) * size),
        "ancestors": tree and tensor(BOOL, tokens, tree),
    }
    return given | _cache_options(d, heads, kv_heads, size, slots)


def _quant_paged_attention(d):
    given = _paged_attention(d, crosses=False)
    shape = given["key_cache"].shape
    return given | {
        "key_cache": tensor(INT8, *shape),
        "value_cache": tensor(FP8, *shape),
        "cache_scales": d.floats(*shape[:3], 2),
        "key_scale": d.maybe(tensor(F32, *shape[2:])),
        "max_prefills": d.pick(1, 4, 16),
    }


def _rope(d):
    (heads, kv_heads, size), batch, length = _heads(d), d.up_to(1024), d.up_to(2**17)
    rotated = d.pick(size, size, size // 2, 2)
    given = {
        "x": d.floats(batch, length, (heads + 2 * kv_heads) * size),
        "head_size": size,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "rotary_dim": rotated,
        "interleaved": d.flip(),
        "norm": d.pick("rms", "layer"),
    }
    given |= dict.fromkeys(["cos", "sin"], d.maybe(d.weights(length, rotated // 2), 0.8))
    return given | dict.fromkeys(["q_weight", "k_weight"], d.maybe(d.weights(size)))


def _rope_grad(d):
    given = _rope(d)
    return given | {"dy": given["x"], "x": given["q_weight"] and given["x"], "weight_grad": d.flip(0.8)}


MAKERS = {
    "Attention": _attention_with_sinks,
    "AttentionGrad": _attention_grad,
    "CachedAttention": _cached_attention,
    "PagedAttention": _paged_attention,
    "QuantPagedAttention": _quant_paged_attention,
    "QKNormRoPE": _rope,
    "QKNormRoPEGrad": _rope_grad,
    "AlibiBias": lambda d: {"slopes": tensor(F32, d.up_to(128)), "key_length": d.up_to(_LONGEST)},
}
