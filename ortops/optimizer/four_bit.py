"""Matmuls with a 4-bit weight become WeightOnlyLinear: MatMulNBits, and a MatMul after DequantizeLinear."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.formats import four_bit
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.linear import next_with_vector, unflattened
from ortops.optimizer.nodes import attribute, inputs_of, made_by

_NBITS_ATTRIBUTES = dict.fromkeys(["K", "N", "bits", "block_size", "accuracy_level"]) | {
    "weight_prepacked": 0
}
_OFFSETS = {ir.DataType.INT4: 8, ir.DataType.UINT4: 0}  # from a stored value to its code
_FAST_COLUMNS = 8  # the fast kernels take a multiple of it


class _Weight(NamedTuple):
    """[rows, columns], with a scale and a zero point for each block of a row. The arrays are read late."""

    rows: int
    columns: int
    block_size: int
    codes: Callable[[], Any]  # [rows, columns or more]
    scales: Callable[[], Any]  # [blocks, rows]
    zero_points: Callable[[], Any] | None  # as the scales
    order: Any = None  # the columns, sorted by their blocks


def _require_constants(graph: Graph, *parts: ir.Value | None) -> None:
    for part in filter(None, parts):
        if part.is_graph_input():
            raise UnfitError("its weight is an input of the model, which a run may replace")
        if not graph.is_constant(part):
            raise UnfitError("its weight is not constant")


def _reader(graph: Graph, value: ir.Value, *shape: int) -> Callable[[], Any]:
    """Older files store these tensors flat."""
    if np.prod(graph.shape(value)) != np.prod(shape):
        raise UnfitError("its weight is empty, or does not have the sizes that it states")
    read = graph.reader(value)
    return lambda: read().reshape(shape)


def nibbles(pairs: Any) -> Any:
    """From [rows, n] bytes to [rows, 2n] codes, the low half of a byte first."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


def _zero_points(graph: Graph, value: ir.Value, rows: int, blocks: int) -> Callable[[], Any]:
    if graph[value].dtype == ir.DataType.UINT8:
        pairs = _reader(graph, value, rows, -(-blocks // 2))
        return lambda: nibbles(pairs())[:, :blocks].T
    floats = _reader(graph, value, rows, blocks)
    if not np.isin(floats().astype(np.float32), range(32)).all():
        raise UnfitError("its zero points are not whole numbers from 0 to 31")
    return lambda: floats().astype(np.float32).T


def _order(blocks_of_columns: Any, columns: int, block_size: int) -> Any:
    """From GPTQ's g_idx. None if the columns are in order already."""
    blocks, usual = blocks_of_columns.ravel()[:columns], np.arange(columns)
    order = np.argsort(blocks, kind="stable")
    if not np.array_equal(blocks[order], usual // block_size):
        raise UnfitError("its g_idx gives the blocks unequal numbers of columns")
    return None if np.array_equal(order, usual) else order


def _of_nbits(graph: Graph, node: ir.Node) -> _Weight:
    _, codes, scales, zero_points, g_idx = inputs_of(node, 5)
    if (bits := attribute(node, "bits", 4)) != 4:
        raise UnfitError(f"its weight has {bits} bits, and only 4 are rewritten")
    graph.require_plain(node, 6, _NBITS_ATTRIBUTES)
    _require_constants(graph, codes, scales, zero_points, g_idx)
    rows, columns, block_size = (attribute(node, name) for name in ("N", "K", "block_size"))
    blocks = -(-columns // block_size)
    pairs, of_rows = (
        _reader(graph, codes, rows, blocks * block_size // 2),
        _reader(graph, scales, rows, blocks),
    )
    return _Weight(
        rows,
        columns,
        block_size,
        lambda: nibbles(pairs()),
        lambda: of_rows().T,
        zero_points and _zero_points(graph, zero_points, rows, blocks),
        g_idx and _order(graph.constant(g_idx), columns, block_size),
    )


def _of_dequantized(graph: Graph, node: ir.Node) -> _Weight:
    codes, scales, zero_points = inputs_of(node, 3)
    graph.require_plain(node, 3, {"axis": None, "block_size": None, "output_dtype": 0})
    _require_constants(graph, codes, scales, zero_points)
    block_size = attribute(node, "block_size", 0)
    if len(graph.shape(codes)) != 2 or attribute(node, "axis", 1) not in (0, -2) or not block_size:
        raise UnfitError("its weight is not a matrix that is quantised in blocks along K")
    (columns, rows), offset = graph.shape(codes), _OFFSETS[ir.DataType(graph[codes].dtype)]
    of_blocks, stored = (-(-columns // block_size), rows), graph.reader(codes)
    zeros = _reader(graph, zero_points, *of_blocks) if zero_points else lambda: np.zeros(of_blocks)
    is_centred = offset == four_bit.MIDDLE_ZERO_POINT and not zeros().astype(np.int8).any()
    return _Weight(
        rows,
        columns,
        block_size,
        lambda: (stored().astype(np.int8) + offset).view(np.uint8).T,
        _reader(graph, scales, *of_blocks),
        None if is_centred else lambda: zeros().astype(np.int8) + offset,
    )


def _group_size(graph: Graph, x: ir.Value, weight: _Weight) -> int:
    """A node stays where ours would only have its slow kernel."""
    sizes = [size for size in four_bit.GROUP_SIZES if weight.block_size % size == 0]
    if not sizes:
        raise UnfitError(f"its blocks have {weight.block_size} columns, which is not a multiple of 32")
    if weight.columns % _FAST_COLUMNS:
        raise UnfitError(f"its K is not a multiple of {_FAST_COLUMNS}, so WeightOnlyLinear would be slower")
    if graph[x].dtype == ir.DataType.FLOAT and not graph.will_be_narrowed:
        raise UnfitError("its activations are fp32, for which WeightOnlyLinear is slower: pass --dtype fp16")
    return max(sizes)


def _stored(graph: Graph, weight: _Weight, group_size: int, dtype: int) -> dict[str, Any]:
    """WeightOnlyLinear's arguments."""
    rows, columns, order = weight.rows, weight.columns, weight.order
    blocks = np.arange(0, columns, group_size) // weight.block_size  # of each group

    def of_groups(read: Callable[[], Any], dtype: int) -> ir.Value:
        return graph.weight(lambda: read()[blocks], dtype, (len(blocks), rows))

    def words() -> Any:
        return four_bit.pack(weight.codes()[:, slice(columns) if order is None else order])

    given = {
        "weight": graph.weight(words, ir.DataType.INT32, (rows, four_bit.words_for(columns))),
        "weight_scale": of_groups(weight.scales, dtype),
        "zero_point": weight.zero_points and of_groups(weight.zero_points, ir.DataType.INT8),
    }
    if order is not None:  # layers can be joined only if they share it
        given["order"] = graph.once(
            (order.tobytes(), "order"), lambda: graph.literal(order, ir.DataType.INT32)
        )
    return given | {"group_size": group_size}


def _replace(graph: Graph, node: ir.Node, weight: _Weight) -> None:
    (x, *parts, bias), y = inputs_of(node, 6), node.outputs[0]
    group_size = _group_size(graph, x, weight)
    given = graph.once(  # layers may share their weights
        (*parts, weight.columns, weight.block_size, "4 bits"),
        lambda: _stored(graph, weight, group_size, graph[x].dtype),
    )
    if not bias:
        y, bias = next_with_vector(graph, y, "Add")
    x, y = unflattened(graph, x, y)
    graph.replace(y, graph.ours("WeightOnlyLinear", x=x, bias=bias, **given)[0])


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("ms.MatMulNBits"):
        with graph.attempt(node):
            _replace(graph, node, _of_nbits(graph, node))
    for node in graph.nodes("MatMul"):
        source = made_by(node.inputs[1], "DequantizeLinear")
        if source and graph.knows(source.inputs[0]) and graph[source.inputs[0]].dtype in _OFFSETS:
            with graph.attempt(node):
                _replace(graph, node, _of_dequantized(graph, source))
