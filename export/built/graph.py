"""A decoder's one graph, for prompts and for single tokens. docs/generation.md lists its inputs."""

import onnx_ir as ir
import torch

from ortops.distributed.mesh import Mesh
from ortops.export.built.builder import Builder
from ortops.export.built.description import Decoder, Norm, Taps
from ortops.export.built.layers import Layers
from ortops.export.built.linears import Hidden, Linears, NamedNorm

_SAMPLING = {
    "uniform": torch.float32,
    "temperature": torch.float32,
    "top_k": torch.int32,
    "top_p": torch.float32,
}


class DecoderGraph:
    def __init__(self, decoder: Decoder, dtype: torch.dtype, mesh: Mesh, logit_bias: bool) -> None:
        self._decoder, self._op = decoder, Builder(dtype, decoder.fp32_weights.get(dtype, ()))
        self.linears = Linears(self._op)
        ids, self._positions = (
            self._op.input(name, torch.int32, ["batch", "tokens"]) for name in ("input_ids", "positions")
        )
        rows = self._op.input("logit_rows", torch.int32, ["rows"])
        sampling = {name: self._op.input(name, kind, ["rows"]) for name, kind in _SAMPLING.items()}

        layers = Layers(self._op, self.linears, mesh, self._placing(), decoder.residual_is_normalised)
        states = [self._embed(ids)]
        for index, layer in enumerate(decoder.layers):
            states.append(layers.write(index, layer, states[-1]))
        self._choose_tokens(self._head(states[-1], rows), sampling, logit_bias)
        if decoder.taps:
            self._give_features(decoder.taps, states)
        self.model = self._op.model()

    def _norm(self, name: str, norm: Norm, hidden: Hidden) -> ir.Value:
        return self.linears.norm(NamedNorm(name, norm), hidden)[0]

    def _look_up(self, name: str, table: torch.Tensor, indices: ir.Value) -> ir.Value:
        op = self._op
        return op.ours("TakeRows", x=op.weight(name, table, dtype=op.dtype_for(table)), indices=indices)[0]

    def _embed(self, ids: ir.Value) -> Hidden:
        op, decoder = self._op, self._decoder
        x = self._look_up("embedding", decoder.embedding, ids)
        if decoder.embedding_scale != 1:
            dtype = op.dtype_of(x)
            scale = op.number("embedding_scale", torch.tensor(decoder.embedding_scale).to(dtype).item())
            x = op.cast(op.standard("Mul", op.cast(x, torch.float32), scale), dtype)
        if decoder.embedding_norm:
            x = self._norm("embedding_norm", decoder.embedding_norm, Hidden(x))
        if decoder.position_table is None:
            return Hidden(x)
        places = self._look_up("position_table", decoder.position_table, self._positions)
        return Hidden(*op.promoted(x, places))

    def _placing(self) -> dict[str, ir.Value | None]:
        op, decoder = self._op, self._decoder
        cos, sin = decoder.rotary or (None, None)
        return {
            "positions": self._positions,
            "cos": op.fp32("rotary_cos", cos),
            "sin": op.fp32("rotary_sin", sin),
            "alibi_slopes": op.fp32("alibi_slopes", decoder.alibi_slopes),
            "distance_bias": op.fp32("distance_bias", decoder.distance_bias),
            "ancestors": op.input("ancestors", torch.bool, ["batch", "tokens", "tree"])
            if decoder.taps
            else None,
        }

    def _whole(self, hidden: Hidden) -> ir.Value:
        if hidden.residual is None:
            return hidden.x
        terms = (self._op.cast(term, torch.float32) for term in (hidden.x, hidden.residual))
        return self._op.cast(self._op.standard("Add", *terms), self._op.dtype_of(hidden.x))

    def _give_features(self, taps: Taps, states: list[Hidden]) -> None:
        """`states` are the layers' inputs, and then the last one's result."""
        if taps.projection:
            parts = [self._whole(states[i]) for i in taps.layers]
            for index, norm in enumerate(taps.norms):
                parts[index] = self._norm(f"features_norm.{index}", norm, Hidden(parts[index]))
            joined = self._op.standard("Concat", *self._op.promoted(*parts), axis=2)
            before = NamedNorm("features_norm", taps.joined_norm) if taps.joined_norm else None
            features = self.linears.linear("features", taps.projection, joined, before)
        else:
            features = self._norm("features_norm", self._decoder.final_norm, states[-1])
        size = len(taps.projection.weights[0]) if taps.projection else self._decoder.embedding.shape[1]
        features = self._op.cast(features, self._op.dtype)
        self._op.output(features, "features", self._op.dtype, ["batch", "tokens", size])

    def _head(self, hidden: Hidden, rows: ir.Value) -> ir.Value:
        final, is_whole = NamedNorm("final_norm", self._decoder.final_norm), hidden.residual is None
        (x,) = self._op.ours("TakeRows", x=hidden.x if is_whole else self._norm(*final, hidden), indices=rows)
        return self.linears.linear("head", self._decoder.head, x, final if is_whole else None)

    def _choose_tokens(self, logits: ir.Value, sampling: dict[str, ir.Value], logit_bias: bool) -> None:
        op, vocabulary = self._op, len(self._decoder.head.weights[0])
        scores, dtype = logits, op.dtype_of(logits)
        if softcap := self._decoder.logit_softcap:
            cap = op.number("logit_softcap", softcap)
            scores = op.standard("Div", op.cast(logits, torch.float32), cap)
            scores = logits = op.cast(op.standard("Mul", op.standard("Tanh", scores), cap), dtype)
        if logit_bias:
            bias = op.input("logit_bias", torch.float32, [vocabulary])
            scores = op.standard("Add", op.cast(logits, torch.float32), bias)
        op.output(op.ours("SampleTokens", logits=scores, **sampling)[0], "tokens", torch.int32, ["rows"])
        op.output(logits, "logits", dtype, ["rows", vocabulary])
