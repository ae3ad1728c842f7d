"""A decode step, with GQA of 32 heads of 128 on 8, against GroupQueryAttention. Both write the KV cache.

The 8-bit cache is paged, and its peer is our own in fp16.
"""

from collections.abc import Iterator

import torch
from onnx import TensorProto, helper

from benchmarks.driver import Row, Run, Tensors, bound, bound_node, session_of, stock_nodes
from ortops import _C
from tests.support.cache_cases import assert_cached_attention, cache_inputs
from tests.support.coded_cases import CACHES, assert_coded_attention, coded_inputs
from tests.support.harness import node_model
from tests.support.paged_cases import paged_inputs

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


def _hinted_node(op: str, inputs: Tensors, outputs: Tensors, hints: dict[str, int]) -> Run:
    """A node that has run once. Its inputs on the host are constants."""
    types = {entry.name: getattr(inputs.get(entry.name), "dtype", None) for entry in _C.OPS[op].inputs}
    model = node_model(op, types, {name: x.dtype for name, x in outputs.items()}, num_heads=HEADS)
    for name, value in hints.items():
        model.graph.node[0].input[list(types).index(name)] = name
        model.graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [1], [value]))
    run = bound(session_of(model.SerializeToString()), inputs, outputs)
    run()
    return run


def fp8_row(batch: int, slots: int, tokens: int = 1, dtype: torch.dtype = torch.float16) -> Row:
    sizes = {"heads": HEADS, "kv_heads": KV_HEADS, "size": SIZE, "block_size": 128}
    plain = paged_inputs([(slots - tokens, tokens)] * batch, dtype, **sizes, device="cuda")
    plain["block_table"] = plain["block_table"][:, :-1].contiguous()
    coded, y = coded_inputs(plain, offset=True, scale=True), plain["qkv"][:, : HEADS * SIZE].clone()
    before = {name: tensor.clone() for name, tensor in coded.items()}
    hints = {"max_queries": tokens, "balance": int(batch <= 8 and slots > 4096)}  # as the engine gives them

    def run_of(op: str, inputs: Tensors) -> Run:
        outputs = {"y": y} | {f"new_{name}": inputs[name] for name in CACHES if name in inputs}
        return _hinted_node(op, inputs, outputs, hints)

    ours = run_of("QuantPagedAttention", coded)
    assert_coded_attention(before, [y, *(coded[name] for name in CACHES)], num_heads=HEADS)
    name = f"fp8 cache, B{batch}, {slots} slots" + f", {tokens} tokens" * (tokens > 1)
    return Row(name, ours, {"our fp16": run_of("PagedAttention", plain)})


def rows() -> Iterator[Row]:
    for batch, slots in ((1, 1024), (1, 32768), (4, 4096), (4, 16384), (32, 4096), (64, 8192)):
        yield _row(batch, slots)
    for shape in ((1, 1024, 1), (1, 32768, 1), (32, 4096, 1), (1, 4096, 2048)):
        yield fp8_row(*shape)
