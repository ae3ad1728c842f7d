"""A decoder's layers as nodes, for a model and for its draft head."""

from collections.abc import Mapping

import onnx_ir as ir
import torch

from ortops.distributed.mesh import Mesh
from ortops.export.built.builder import Builder
from ortops.export.built.description import Layer, Linear, Norm, SelfAttention
from ortops.export.built.linears import Hidden, Linears, NamedNorm
from ortops.formats.generation import CROSS, NEW_PREFIX, TABLE_PREFIX, cache_axes, group_of, table_axes


def cross_name(layer: int) -> str:
    return f"cross.{layer}"


def step_inputs(op: Builder, has_trees: bool) -> dict[str, ir.Value]:
    """Those that lay out a step's tokens, under PagedAttention's names."""
    axes = {"positions": "tokens", "query_starts": "bounds", "cache_lengths": "sequences"}
    step = {name: op.input(name, torch.int32, [axis]) for name, axis in axes.items()}
    step |= {name: op.input(name, torch.int64, [1]) for name in ("max_queries", "balance")}
    if has_trees:
        step["ancestors"] = op.input("ancestors", torch.bool, ["tokens", "tree"])
    return step


class Layers:
    def __init__(
        self,
        op: Builder,
        linears: Linears,
        mesh: Mesh,
        step: Mapping[str, ir.Value],
        position_tables: Mapping[str, ir.Value | None],
        residual_is_normalised: bool = False,
    ) -> None:
        """`step` and `position_tables` have the inputs that all self-attention nodes share."""
        self._op, self._linears, self._mesh = op, linears, mesh
        self._step, self._position_tables = step, position_tables
        self._block_tables: dict[str, ir.Value] = {}
        self._residual_is_normalised = residual_is_normalised
        self._source_lengths: ir.Value | None = None

    def write(self, index: int, layer: Layer, hidden: Hidden) -> Hidden:
        name = f"layers.{index}"
        if layer.cross and self._source_lengths is None:
            self._source_lengths = self._op.input("source_lengths", torch.int32, ["sequences"])
        qkv, residual = self._in_projection(
            f"{name}.attention_norm", layer.attention_norm, f"{name}.qkv", layer.attention.qkv, hidden
        )
        return self.write_after_qkv(index, layer, qkv, residual)

    def write_after_qkv(self, index: int, layer: Layer, qkv: ir.Value, residual: ir.Value) -> Hidden:
        name, attention = f"layers.{index}", layer.attention
        after_attention, after_mlp = layer.output_norms or (None, None)
        x = self._self_attention(index, attention, qkv)
        hidden = self._out_projection(f"{name}.out", attention.out, x, residual, after_attention)
        if cross := layer.cross:
            x, residual = self._in_projection(
                f"{name}.cross_norm", cross.norm, f"{name}.cross_q", cross.q, hidden
            )
            x = self._cross_attention(index, attention, x)
            hidden = self._out_projection(f"{name}.cross_out", cross.out, x, residual)
        x, residual = self._in_projection(f"{name}.mlp_norm", layer.mlp_norm, f"{name}.up", layer.up, hidden)
        return self._out_projection(f"{name}.down", layer.down, x, residual, after_mlp)

    def _in_projection(
        self, norm_name: str, norm: Norm | None, name: str, layer: Linear, hidden: Hidden
    ) -> tuple[ir.Value, ir.Value]:
        """Of attention or an MLP, from the normalised state. Also gives the residual."""
        if norm is None:
            return self._linears.linear(name, layer, hidden.x), hidden.x
        if not self._residual_is_normalised:
            return self._linears.after_sum(name, layer, hidden, NamedNorm(norm_name, norm))
        (x,) = self._linears.norm(NamedNorm(norm_name, norm), hidden)
        return self._linears.linear(name, layer, x), x

    def _out_projection(
        self, name: str, layer: Linear, x: ir.Value, residual: ir.Value, output_norm: Norm | None = None
    ) -> Hidden:
        dtype = self._linears.dtype_of(layer)
        if self._mesh.tp > 1 and dtype != self._op.dtype:
            raise ValueError(
                f"tp is {self._mesh.tp}, and the model keeps {name} in fp32, while the all-reduce is "
                f"in {self._op.dtype}: export it with tp=1, or in fp32"
            )
        holds_residual = self._op.dtype_of(residual).itemsize <= dtype.itemsize
        # An all-reduce with the residual in it would round at the residual's size, once for each rank.
        if self._mesh.tp == 1 and output_norm is None and holds_residual:
            return Hidden(self._linears.linear(name, layer, x, residual=residual))
        x = self._linears.linear(name, layer, x)
        if self._mesh.tp > 1:
            (x,) = self._op.ours("AllReduce", x=x, **self._mesh.place("tp")._asdict())
        if output_norm:
            (x,) = self._linears.norm(NamedNorm(f"{name}_norm", output_norm), Hidden(x))
        return Hidden(*self._op.promoted(x, residual))

    def _block_table(self, group: str) -> ir.Value:
        if group not in self._block_tables:
            self._block_tables[group] = self._op.input(TABLE_PREFIX + group, torch.int32, table_axes(group))
        return self._block_tables[group]

    def _self_attention(self, index: int, attention: SelfAttention, qkv: ir.Value) -> ir.Value:
        op, name, group = self._op, f"layers.{index}", group_of(attention.window)
        table, axes = self._block_table(group), cache_axes(group, attention.kv_heads, attention.head_size)
        caches = {kind: op.input(f"{kind}.{index}", op.dtype, axes) for kind in ("key_cache", "value_cache")}
        q_norm, k_norm = attention.qk_norms or (None, None)
        y, *written = op.ours(
            "PagedAttention",
            3,
            qkv=op.cast(qkv, op.dtype),
            **caches,
            **self._step,
            **self._position_tables,
            block_table=table,
            q_norm=q_norm and op.weight(f"{name}.q_norm", q_norm.weight),
            k_norm=k_norm and op.weight(f"{name}.k_norm", k_norm.weight),
            eps=q_norm and q_norm.eps,
            num_heads=attention.heads,
            scale=attention.scale,
            window=attention.window,
            softcap=attention.softcap,
        )
        for cache, new in zip(caches.values(), written, strict=True):
            op.output(new, f"{NEW_PREFIX}{cache.name}", op.dtype, axes)
        return y

    def _cross_attention(self, index: int, like: SelfAttention, q: ir.Value) -> ir.Value:
        op, table = self._op, self._block_table(CROSS)
        # A slot has the keys of all heads, and then their values.
        kv = op.input(cross_name(index), op.dtype, cache_axes(CROSS, 2 * like.heads, like.head_size))
        return op.ours(
            "PagedAttention",
            qkv=op.cast(q, op.dtype),
            **{**self._step, "cache_lengths": self._source_lengths, "ancestors": None},
            block_table=table,
            key_cache=kv,
            num_heads=like.heads,
            scale=like.scale,
        )[0]
