"""Rewrites a decoder's or a draft head's graph, in memory, for a KV cache of 8 bits."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper

from ortops import _C
from ortops.bodies import attach_bodies
from ortops.formats.generation import NEW_PREFIX, damaged

# Each is an input of QuantPagedAttention, and with a layer's number one of the graph.
KEY_CACHE, CACHE_SCALES, KEY_OFFSET, KEY_SCALE = "key_cache", "cache_scales", "key_offset", "key_scale"
MAX_PREFILLS = "max_prefills"
_CODE_TYPES = {KEY_CACHE: TensorProto.INT8, "value_cache": TensorProto.FLOAT8E4M3FN}


def _inputs_of(node: onnx.NodeProto) -> dict[str, str]:
    names = (argument.name for argument in _C.OPS[node.op_type].inputs)
    return {name: value for name, value in zip(names, node.input, strict=False) if value}


def _quantize(graph: onnx.GraphProto, node: onnx.NodeProto, declared: dict[str, onnx.ValueInfoProto]) -> None:
    given = _inputs_of(node)
    layer = given[KEY_CACHE].removeprefix(KEY_CACHE)
    cache = declared[given[KEY_CACHE]].type.tensor_type
    *slots, heads, size = (axis.dim_param or axis.dim_value for axis in cache.shape.dim)
    added = {
        CACHE_SCALES: (cache.elem_type, [*slots, heads, 2]),
        KEY_SCALE: (TensorProto.FLOAT, [heads, size]),
    }
    if "sinks" not in given and not any(x.name == "softcap" and x.f for x in node.attribute):
        added[KEY_OFFSET] = added[KEY_SCALE]
    graph.input.extend(helper.make_tensor_value_info(name + layer, *kind) for name, kind in added.items())
    graph.output.append(
        helper.make_tensor_value_info(NEW_PREFIX + CACHE_SCALES + layer, *added[CACHE_SCALES])
    )
    for name, code_type in _CODE_TYPES.items():
        for value in (given[name], NEW_PREFIX + given[name]):
            declared[value].type.tensor_type.elem_type = code_type

    given |= {name: name + layer for name in added} | {MAX_PREFILLS: MAX_PREFILLS}
    node.op_type = "QuantPagedAttention"
    node.input[:] = [given.get(argument.name, "") for argument in _C.OPS[node.op_type].inputs]
    node.output.append(graph.output[-1].name)


def with_fp8_cache(model: Path | bytes, path: Path) -> bytes:
    """`model` is the file at `path` in today's format. Cross attention keeps its cache."""
    proto = onnx.load_from_string(model.read_bytes() if isinstance(model, Path) else model)
    graph = proto.graph
    nodes = [node for node in graph.node if (node.domain, node.op_type) == (_C.DOMAIN, "PagedAttention")]
    if not (nodes := [node for node in nodes if "value_cache" in _inputs_of(node)]):
        raise ValueError(
            f"kv_cache='fp8' needs PagedAttention nodes, and {path} has none: export it without fused=False"
        )
    declared = {value.name: value for value in (*graph.input, *graph.output)}
    for value in [value for value in graph.value_info if value.name in declared]:
        graph.value_info.remove(value)
    try:
        for node in nodes:
            _quantize(graph, node, declared)
    except KeyError as error:
        raise damaged(path, f"its graph lacks {error.args[0]}") from error
    graph.input.append(helper.make_tensor_value_info(MAX_PREFILLS, TensorProto.INT64, [1]))
    return bytes(attach_bodies(proto).SerializeToString())
