"""A decoder's one graph, for prompts and for single tokens. docs/generation.md lists its inputs."""

import onnx_ir as ir
import torch
from torch import Tensor

from ortops.export.generation.builder import Builder
from ortops.export.generation.description import CrossAttention, Decoder, Layer, Linear, Norm, SelfAttention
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
    """The hidden state is two values, the latest result and the residual. The next norm adds them."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype, mesh: Mesh, logit_bias: bool) -> None:
        self._decoder, self._mesh, self._op = decoder, mesh, Builder(dtype)
        self.weight_bytes = 0  # of the products
        ids, self._positions = (
            self._op.input(name, torch.int32, ["batch", "tokens"]) for name in ("input_ids", "positions")
        )
        rows = self._op.input("logit_rows", torch.int32, ["rows"])
        sampling = {name: self._op.input(name, kind, ["rows"]) for name, kind in _SAMPLING.items()}
        if decoder.layers[0].cross:
            self._source_lengths = self._op.input("source_lengths", torch.int32, ["batch"])

        x, residual = self._embed(ids)
        for index, layer in enumerate(decoder.layers):
            x, residual = self._layer(index, layer, x, residual)
        x, _ = self._norm("final_norm", decoder.final_norm, x, residual, keeps_sum=False)
        self._choose_tokens(self._op.ours("TakeRows", x=x, indices=rows)[0], sampling, logit_bias)
        self.model = self._op.model()

    def _fp32(self, name: str, table: Tensor | None) -> ir.Value | None:
        return None if table is None else self._op.weight(name, table, dtype=torch.float32)

    def _linear(self, name: str, layer: Linear, x: ir.Value) -> ir.Value:
        op = self._op
        self.weight_bytes += sum(part.numel() for part in layer.weights) * op.dtype.itemsize
        weight = op.weight(f"{name}.weight", *layer.weights, rank=2)
        bias = op.weight(f"{name}.bias", *layer.biases, rank=1) if layer.biases else None
        return op.ours("Linear", x=x, weight=weight, bias=bias, activation=layer.activation)[0]

    def _norm(
        self, name: str, norm: Norm, x: ir.Value, residual: ir.Value | None = None, keeps_sum: bool = True
    ) -> tuple[ir.Value, ir.Value]:
        """The result, and the next residual."""
        op = self._op
        weight = (
            op.weight(f"{name}.weight", norm.weight)
            if norm.factor == 1
            else self._fp32(f"{name}.weight", norm.weight.float() * norm.factor)
        )
        bias = None if norm.bias is None else op.weight(f"{name}.bias", norm.bias)
        sums = keeps_sum and residual is not None and not self._decoder.residual_is_normalised
        options = {"eps": norm.eps, "zero_centered": norm.zero_centered}
        y, *summed = op.ours(norm.op, 1 + sums, x=x, weight=weight, bias=bias, residual=residual, **options)
        return y, y if self._decoder.residual_is_normalised else summed[0] if sums else x

    def _embed(self, ids: ir.Value) -> tuple[ir.Value, ir.Value | None]:
        op, decoder = self._op, self._decoder
        (x,) = op.ours("TakeRows", x=op.weight("embedding", decoder.embedding), indices=ids)
        if decoder.embedding_scale != 1:
            scale = op.number("embedding_scale", torch.tensor(decoder.embedding_scale).to(op.dtype).item())
            x = op.cast(op.standard("Mul", op.cast(x, torch.float32), scale), op.dtype)
        if decoder.embedding_norm:
            x, _ = self._norm("embedding_norm", decoder.embedding_norm, x)
        if decoder.position_table is None:
            return x, None
        table = op.weight("position_table", decoder.position_table)
        return x, op.ours("TakeRows", x=table, indices=self._positions)[0]

    def _layer(
        self, index: int, layer: Layer, x: ir.Value, residual: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        name = f"layers.{index}"

        def finished(x: ir.Value, part: int) -> ir.Value:
            if self._mesh.tp > 1:
                (x,) = self._op.ours("AllReduce", x=x, **self._mesh.place("tp")._asdict())
            return (
                self._norm(f"{name}.output_norm{part}", layer.output_norms[part], x)[0]
                if layer.output_norms
                else x
            )

        x, residual = self._norm(f"{name}.attention_norm", layer.attention_norm, x, residual)
        x = finished(self._self_attention(index, layer.attention, x), 0)
        if layer.cross:
            x, residual = self._norm(f"{name}.cross_norm", layer.cross.norm, x, residual)
            x = self._cross_attention(index, layer.cross, layer.attention, x)
        x, residual = self._norm(f"{name}.mlp_norm", layer.mlp_norm, x, residual)
        x = self._linear(f"{name}.down", layer.down, self._linear(f"{name}.up", layer.up, x))
        return finished(x, 1), residual

    def _self_attention(self, index: int, attention: SelfAttention, x: ir.Value) -> ir.Value:
        op, decoder, name = self._op, self._decoder, f"layers.{index}"
        axes: list[int | str] = ["batch", "slots", attention.kv_heads, attention.head_size]
        caches = {kind: op.input(f"{kind}.{index}", op.dtype, axes) for kind in ("key_cache", "value_cache")}
        cos, sin = decoder.rotary or (None, None)
        q_norm, k_norm = attention.qk_norms or (None, None)
        y, *written = op.ours(
            "CachedAttention",
            3,
            qkv=self._linear(f"{name}.qkv", attention.qkv, x),
            **caches,
            positions=self._positions,
            cos=self._fp32("rotary_cos", cos),
            sin=self._fp32("rotary_sin", sin),
            q_norm=q_norm and op.weight(f"{name}.q_norm", q_norm.weight),
            k_norm=k_norm and op.weight(f"{name}.k_norm", k_norm.weight),
            eps=q_norm and q_norm.eps,
            alibi_slopes=self._fp32("alibi_slopes", decoder.alibi_slopes),
            distance_bias=self._fp32("distance_bias", decoder.distance_bias),
            num_heads=attention.heads,
            scale=attention.scale,
            window=attention.window,
            softcap=attention.softcap,
        )
        for cache, new in zip(caches.values(), written, strict=True):
            op.output(new, f"{NEW_PREFIX}{cache.name}", op.dtype, axes)
        return self._linear(f"{name}.out", attention.out, y)

    def _cross_attention(
        self, index: int, cross: CrossAttention, like: SelfAttention, x: ir.Value
    ) -> ir.Value:
        op = self._op
        kv = op.input(cross_name(index), op.dtype, ["batch", "source", 2 * like.heads * like.head_size])
        q = self._linear(f"layers.{index}.cross_q", cross.q, x)
        (y,) = op.ours(
            "Attention", q=q, k=kv, key_lengths=self._source_lengths, num_heads=like.heads, scale=like.scale
        )
        return self._linear(f"layers.{index}.cross_out", cross.out, y)

    def _choose_tokens(self, x: ir.Value, sampling: dict[str, ir.Value], logit_bias: bool) -> None:
        op, vocabulary = self._op, len(self._decoder.head.weights[0])
        scores = logits = self._linear("head", self._decoder.head, x)
        if softcap := self._decoder.logit_softcap:
            cap = op.number("logit_softcap", softcap)
            scores = op.standard("Div", op.cast(logits, torch.float32), cap)
            scores = logits = op.cast(op.standard("Mul", op.standard("Tanh", scores), cap), op.dtype)
        if logit_bias:
            bias = op.input("logit_bias", torch.float32, [vocabulary])
            scores = op.standard("Add", op.cast(logits, torch.float32), bias)
        op.output(op.ours("SampleTokens", logits=scores, **sampling)[0], "tokens", torch.int32, ["rows"])
        op.output(logits, "logits", op.dtype, ["rows", vocabulary])
