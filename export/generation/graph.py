"""A decoder's one graph, for prompts and for single tokens. docs/generation.md lists its inputs."""

import onnx_ir as ir
import torch

from ortops.export.generation.builder import Builder
from ortops.export.generation.description import Decoder, Layer, Linear, Norm, SelfAttention
from ortops.export.generation.products import Hidden, NamedNorm, Products
from ortops.generation.folder import NEW_PREFIX
from ortops.mesh import Mesh

_SAMPLING = {
    "uniform": torch.float32,
    "temperature": torch.float32,
    "top_k": torch.int32,
    "top_p": torch.float32,
}


def cross_name(layer: int) -> str:
    return f"cross.{layer}"


class DecoderGraph:
    def __init__(self, decoder: Decoder, dtype: torch.dtype, mesh: Mesh, logit_bias: bool) -> None:
        self._decoder, self._mesh, self._op = decoder, mesh, Builder(dtype)
        self.products = Products(self._op)
        ids, self._positions = (
            self._op.input(name, torch.int32, ["batch", "tokens"]) for name in ("input_ids", "positions")
        )
        rows = self._op.input("logit_rows", torch.int32, ["rows"])
        sampling = {name: self._op.input(name, kind, ["rows"]) for name, kind in _SAMPLING.items()}
        if decoder.layers[0].cross:
            self._source_lengths = self._op.input("source_lengths", torch.int32, ["batch"])

        hidden = self._embed(ids)
        for index, layer in enumerate(decoder.layers):
            hidden = self._layer(index, layer, hidden)
        self._choose_tokens(self._head(hidden, rows), sampling, logit_bias)
        self.model = self._op.model()

    def _norm(self, name: str, norm: Norm, hidden: Hidden) -> ir.Value:
        return self.products.norm(NamedNorm(name, norm), hidden)[0]

    def _first_product(
        self, norm_name: str, norm: Norm, name: str, layer: Linear, hidden: Hidden
    ) -> tuple[ir.Value, ir.Value]:
        """Of attention or an MLP, from the normalised state. Also gives the residual for its last product."""
        if not self._decoder.residual_is_normalised:
            return self.products.after_sum(name, layer, hidden, NamedNorm(norm_name, norm))
        x = self._norm(norm_name, norm, hidden)
        return self.products.linear(name, layer, x), x

    def _last_product(
        self, name: str, layer: Linear, x: ir.Value, residual: ir.Value, output_norm: Norm | None = None
    ) -> Hidden:
        # An all-reduce with the residual in it would round at the residual's size, once for each rank.
        if self._mesh.tp == 1 and output_norm is None:
            return Hidden(self.products.linear(name, layer, x, residual=residual))
        x = self.products.linear(name, layer, x)
        if self._mesh.tp > 1:
            (x,) = self._op.ours("AllReduce", x=x, **self._mesh.place("tp")._asdict())
        if output_norm:
            x = self._norm(f"{name}_norm", output_norm, Hidden(x))
        return Hidden(x, residual)

    def _embed(self, ids: ir.Value) -> Hidden:
        op, decoder = self._op, self._decoder
        (x,) = op.ours("TakeRows", x=op.weight("embedding", decoder.embedding), indices=ids)
        if decoder.embedding_scale != 1:
            scale = op.number("embedding_scale", torch.tensor(decoder.embedding_scale).to(op.dtype).item())
            x = op.cast(op.standard("Mul", op.cast(x, torch.float32), scale), op.dtype)
        if decoder.embedding_norm:
            x = self._norm("embedding_norm", decoder.embedding_norm, Hidden(x))
        if decoder.position_table is None:
            return Hidden(x)
        table = op.weight("position_table", decoder.position_table)
        return Hidden(x, op.ours("TakeRows", x=table, indices=self._positions)[0])

    def _layer(self, index: int, layer: Layer, hidden: Hidden) -> Hidden:
        name, attention = f"layers.{index}", layer.attention
        after_attention, after_mlp = layer.output_norms or (None, None)
        x, residual = self._first_product(
            f"{name}.attention_norm", layer.attention_norm, f"{name}.qkv", attention.qkv, hidden
        )
        x = self._self_attention(index, attention, x)
        hidden = self._last_product(f"{name}.out", attention.out, x, residual, after_attention)
        if cross := layer.cross:
            x, residual = self._first_product(
                f"{name}.cross_norm", cross.norm, f"{name}.cross_q", cross.q, hidden
            )
            x = self._cross_attention(index, attention, x)
            hidden = self._last_product(f"{name}.cross_out", cross.out, x, residual)
        x, residual = self._first_product(f"{name}.mlp_norm", layer.mlp_norm, f"{name}.up", layer.up, hidden)
        return self._last_product(f"{name}.down", layer.down, x, residual, after_mlp)

    def _self_attention(self, index: int, attention: SelfAttention, qkv: ir.Value) -> ir.Value:
        op, decoder, name = self._op, self._decoder, f"layers.{index}"
        axes: list[int | str] = ["batch", "slots", attention.kv_heads, attention.head_size]
        caches = {kind: op.input(f"{kind}.{index}", op.dtype, axes) for kind in ("key_cache", "value_cache")}
        cos, sin = decoder.rotary or (None, None)
        q_norm, k_norm = attention.qk_norms or (None, None)
        y, *written = op.ours(
            "CachedAttention",
            3,
            qkv=qkv,
            **caches,
            positions=self._positions,
            cos=op.fp32("rotary_cos", cos),
            sin=op.fp32("rotary_sin", sin),
            q_norm=q_norm and op.weight(f"{name}.q_norm", q_norm.weight),
            k_norm=k_norm and op.weight(f"{name}.k_norm", k_norm.weight),
            eps=q_norm and q_norm.eps,
            alibi_slopes=op.fp32("alibi_slopes", decoder.alibi_slopes),
            distance_bias=op.fp32("distance_bias", decoder.distance_bias),
            num_heads=attention.heads,
            scale=attention.scale,
            window=attention.window,
            softcap=attention.softcap,
        )
        for cache, new in zip(caches.values(), written, strict=True):
            op.output(new, f"{NEW_PREFIX}{cache.name}", op.dtype, axes)
        return y

    def _cross_attention(self, index: int, like: SelfAttention, q: ir.Value) -> ir.Value:
        op = self._op
        kv = op.input(cross_name(index), op.dtype, ["batch", "source", 2 * like.heads * like.head_size])
        return op.ours(
            "Attention", q=q, k=kv, key_lengths=self._source_lengths, num_heads=like.heads, scale=like.scale
        )[0]

    def _head(self, hidden: Hidden, rows: ir.Value) -> ir.Value:
        final, is_whole = NamedNorm("final_norm", self._decoder.final_norm), hidden.residual is None
        (x,) = self._op.ours("TakeRows", x=hidden.x if is_whole else self._norm(*final, hidden), indices=rows)
        return self.products.linear("head", self._decoder.head, x, final if is_whole else None)

    def _choose_tokens(self, logits: ir.Value, sampling: dict[str, ir.Value], logit_bias: bool) -> None:
        op, vocabulary = self._op, len(self._decoder.head.weights[0])
        scores = logits
        if softcap := self._decoder.logit_softcap:
            cap = op.number("logit_softcap", softcap)
            scores = op.standard("Div", op.cast(logits, torch.float32), cap)
            scores = logits = op.cast(op.standard("Mul", op.standard("Tanh", scores), cap), op.dtype)
        if logit_bias:
            bias = op.input("logit_bias", torch.float32, [vocabulary])
            scores = op.standard("Add", op.cast(logits, torch.float32), bias)
        op.output(op.ours("SampleTokens", logits=scores, **sampling)[0], "tokens", torch.int32, ["rows"])
        op.output(logits, "logits", op.dtype, ["rows", vocabulary])
