"""A decoder's layers as nodes, for a model and for its draft head."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch

from ortops.distributed.mesh import Mesh
from ortops.export.built.builder import Builder
from ortops.export.built.description import DenseMLP, Layer, Linear, MoE, Norm, Rotary, SelfAttention
from ortops.export.built.experts import Mixtures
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
        positions: int | None,
        score_biases: Mapping[str, ir.Value | None],
        residual_is_normalised: bool = False,
    ) -> None:
        """All self-attention nodes share `step` and `score_biases`. A RoPE table has so many `positions`."""
        self._op, self._linears, self._mixtures, self._mesh = op, linears, Mixtures(op, linears), mesh
        self._step, self._positions, self._score_biases = step, positions, score_biases
        self._rotary_tables: dict[Rotary, dict[str, ir.Value | None]] = {}
        self._block_tables: dict[str, ir.Value] = {}
        self._residual_is_normalised = residual_is_normalised
        self._source_lengths: ir.Value | None = None

    def write(self, index: int, layer: Layer, hidden: Hidden) -> Hidden:
        name = f"layers.{index}"
        if layer.cross and self._source_lengths is None:
            self._source_lengths = self._op.input("source_lengths", torch.int32, ["sequences"])
        qkv, residual = self._in_projection(
            f"{name}.attention_norm",
            layer.attention_norm,
            f"{name}.qkv",
            layer.attention.ordered_qkv(),
            hidden,
        )
        return self.write_after_qkv(index, layer, qkv, residual)

    def write_after_qkv(self, index: int, layer: Layer, qkv: ir.Value, residual: ir.Value) -> Hidden:
        name, attention = f"layers.{index}", layer.attention
        after_attention, after_mlp = layer.output_norms or (None, None)
        x = self._self_attention(index, attention, qkv)
        if layer.is_parallel and isinstance(layer.mlp, DenseMLP):
            return self._in_parallel(name, layer, layer.mlp.with_folded_order(), x, residual)
        hidden = self._out_projection(f"{name}.out", attention.out, x, residual, after_attention)
        if cross := layer.cross:
            x, residual = self._in_projection(
                f"{name}.cross_norm", cross.norm, f"{name}.cross_q", cross.q, hidden
            )
            x = self._cross_attention(index, attention, x)
            hidden = self._out_projection(f"{name}.cross_out", cross.out, x, residual)
        mlp = layer.mlp
        if isinstance(mlp, MoE):
            return self._mixture(index, mlp, layer.mlp_norm, hidden, after_mlp)
        mlp = mlp.with_folded_order()
        x, residual = self._in_projection(f"{name}.mlp_norm", layer.mlp_norm, f"{name}.up", mlp.up, hidden)
        return self._out_projection(f"{name}.down", mlp.down, x, residual, after_mlp)

    def _in_parallel(self, name: str, layer: Layer, mlp: DenseMLP, attended: ir.Value, x: ir.Value) -> Hidden:
        """One GEMM's result is the next one's residual, so that ranks need one all-reduce for both."""
        linear, out = self._linears.linear, layer.attention.out
        up, _ = self._in_projection(f"{name}.mlp_norm", layer.mlp_norm, f"{name}.up", mlp.up, Hidden(x))

        def block(addend: ir.Value | None) -> ir.Value:
            first = linear(f"{name}.out", out, attended, residual=addend)
            return linear(f"{name}.down", mlp.down, up, residual=first)

        return self._added(f"{name}.down", block, self._linears.dtype_of(mlp.down), x)

    def _mixture(self, index: int, moe: MoE, norm: Norm | None, hidden: Hidden, after: Norm | None) -> Hidden:
        name, dtype = f"layers.{index}", self._mixtures.dtype_of(moe)
        before = NamedNorm(f"{name}.mlp_norm", norm) if norm else None
        x = residual = hidden.x
        adds = hidden.residual is not None
        if before and (adds or before.norm.op != "RMSNorm" or self._op.dtype_of(x) != dtype):
            results = self._linears.norm(before, hidden, outputs=1 + adds)
            before, x, residual = None, results[0], results[-1] if adds else hidden.x

        def block(addend: ir.Value | None) -> ir.Value:
            return self._mixtures.write(index, moe, x, before, addend)

        return self._added(f"{name}.experts", block, dtype, residual, after)

    def _in_projection(
        self, norm_name: str, norm: Norm | None, name: str, layer: Linear, hidden: Hidden
    ) -> tuple[ir.Value, ir.Value]:
        """Of attention or an MLP, from the normalised state. Also gives the residual."""
        if norm is None:
            assert hidden.residual is None
            return self._linears.linear(name, layer, hidden.x), hidden.x
        if not self._residual_is_normalised:
            return self._linears.after_sum(name, layer, hidden, NamedNorm(norm_name, norm))
        (x,) = self._linears.norm(NamedNorm(norm_name, norm), hidden)
        return self._linears.linear(name, layer, x), x

    def _out_projection(
        self, name: str, layer: Linear, x: ir.Value, residual: ir.Value, output_norm: Norm | None = None
    ) -> Hidden:
        def block(addend: ir.Value | None) -> ir.Value:
            return self._linears.linear(name, layer, x, residual=addend)

        return self._added(name, block, self._linears.dtype_of(layer), residual, output_norm)

    def _added(
        self,
        name: str,
        block: Callable[[ir.Value | None], ir.Value],
        dtype: torch.dtype,
        residual: ir.Value,
        output_norm: Norm | None = None,
    ) -> Hidden:
        """The state after a block, which gives its result in `dtype`, plus what it is passed."""
        if self._mesh.tp > 1 and dtype != self._op.dtype:
            raise ValueError(
                f"tp is {self._mesh.tp}, and the model keeps {name} in fp32, while the all-reduce is "
                f"in {self._op.dtype}: export it with tp=1, or in fp32"
            )
        holds_residual = self._op.dtype_of(residual).itemsize <= dtype.itemsize
        # An all-reduce with the residual in it would round at the residual's size, once for each rank.
        if self._mesh.tp == 1 and output_norm is None and holds_residual:
            return Hidden(block(residual))
        x = block(None)
        if self._mesh.tp > 1:
            (x,) = self._op.ours("AllReduce", x=x, **self._mesh.place("tp")._asdict())
        terms = self._op.promoted(x, residual)
        if output_norm:
            return Hidden(self._linears.norm_onto(NamedNorm(f"{name}_norm", output_norm), *terms))
        return Hidden(*terms)

    def _block_table(self, group: str) -> ir.Value:
        if group not in self._block_tables:
            self._block_tables[group] = self._op.input(TABLE_PREFIX + group, torch.int32, table_axes(group))
        return self._block_tables[group]

    def _rotary(self, attention: SelfAttention) -> dict[str, ir.Value | None]:
        if (rotary := attention.rotary) is None:
            return {}
        if rotary not in self._rotary_tables:
            assert self._positions
            tables = rotary.tables(torch.arange(self._positions, device="cpu"), attention.head_size)
            suffix = f".{len(self._rotary_tables)}" if self._rotary_tables else ""
            self._rotary_tables[rotary] = {
                kind: self._op.fp32(f"rotary_{kind}{suffix}", table)
                for kind, table in zip(("cos", "sin"), tables, strict=True)
            }
        return self._rotary_tables[rotary]

    def _qk_norms(self, name: str, attention: SelfAttention) -> dict[str, Any]:
        if not attention.qk_norms:
            return {}
        (q_norm, k_norm), order = attention.qk_norms, attention.head_order()
        if q_norm.eps != k_norm.eps:
            raise ValueError(
                f"{name} has an eps of {q_norm.eps} for q and {k_norm.eps} for k: make them equal"
            )
        given: dict[str, Any] = {"eps": q_norm.eps}
        for kind, gain in (("q_norm", q_norm.gain()), ("k_norm", k_norm.gain())):
            ordered = gain if order is None else gain.view(-1, len(order))[:, order].flatten()
            given[kind] = self._op.weight(f"{name}.{kind}", ordered)
        return given

    def _self_attention(self, index: int, attention: SelfAttention, qkv: ir.Value) -> ir.Value:
        op, name, group = self._op, f"layers.{index}", group_of(attention.window)
        table, axes = self._block_table(group), cache_axes(group, attention.kv_heads, attention.head_size)
        caches = {kind: op.input(f"{kind}.{index}", op.dtype, axes) for kind in ("key_cache", "value_cache")}
        y, *written = op.ours(
            "PagedAttention",
            3,
            qkv=op.cast(qkv, op.dtype),
            **caches,
            **self._step,
            **self._score_biases,
            **self._rotary(attention),
            **self._qk_norms(name, attention),
            block_table=table,
            sinks=op.fp32(f"{name}.sinks", attention.sinks),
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
