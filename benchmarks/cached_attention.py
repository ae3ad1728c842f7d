"""A decode step, with GQA of 32 heads of 128 on 8, against GroupQueryAttention. Both write the KV cache."""

from collections.abc import Iterator

import torch

from benchmarks.driver import Row, bound_node, stock_nodes
from tests.support.cache_cases import assert_cached_attention, cache_inputs

HEADS, KV_HEADS, SIZE = 32, 8, 128


def _row(batch: int, slots: int) -> Row:
    sizes = {"heads": HEADS, "kv_heads": KV_HEADS, "size": SIZE}
    inputs = cache_inputs([(slots - 1, 0, 1)] * batch, 1, slots, torch.float16, **sizes, device="cuda")
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    y = inputs["qkv"][..., : HEADS * SIZE].clone()
    outputs = {"y": y, "new_keys": inputs["key_cache"], "new_values": inputs["value_cache"]}
    ours = bound_node("CachedAttention", inputs, outputs, {"num_heads": HEADS})
    assert_cached_attention(before, list(outputs.values()), num_heads=HEADS)

    parts = inputs["qkv"].split([HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * SIZE], 2)
    fed = {name: part.contiguous() for name, part in zip("qkv", parts, strict=True)}
    fed |= {name: inputs[name].transpose(1, 2).contiguous() for name in ("key_cache", "value_cache")}
    fed["last"] = inputs["positions"].flatten()
    body = f"""
        total = Constant<value = int32[1] {{{slots}}}>()
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = {KV_HEADS}>(
            q, k, v, key_cache, value_cache, last, total)"""
    stock = stock_nodes(body, fed, {"y": y.clone(), "keys": fed["key_cache"], "values": fed["value_cache"]})
    return Row(f"B{batch}, {slots} slots", ours, {"stock ORT": stock})


def rows() -> Iterator[Row]:
    for batch, slots in ((1, 1024), (1, 32768), (4, 4096), (4, 16384), (32, 4096), (64, 8192)):
        yield _row(batch, slots)
