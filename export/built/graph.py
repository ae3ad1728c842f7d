"""A decoder's one graph, for a flat step over paged KV caches. docs/generation.md lists its inputs."""

from dataclasses import replace

import onnx_ir as ir
import torch

from ortops.distributed.mesh import Mesh
from ortops.export.built.builder import Builder
from ortops.export.built.description import Decoder, Norm, Taps
from ortops.export.built.layers import Layers, step_inputs
from ortops.export.built.linears import Hidden, Linears, NamedNorm


class DecoderGraph:
    def __init__(self, decoder: Decoder, dtype: torch.dtype, mesh: Mesh) -> None:
        self._decoder, self._op = decoder, Builder(dtype, decoder.fp32_weights.get(dtype, ()))
        self.linears = Linears(self._op)
        ids = self._op.input("input_ids", torch.int32, ["tokens"])
        self._step = step_inputs(self._op, has_trees=decoder.taps is not None)
        rows = self._op.input("logit_rows", torch.int32, ["rows"])

        layers = Layers(
            self._op,
            self.linears,
            mesh,
            self._step,
            decoder.max_length,
            self._score_biases(),
            decoder.residual_is_normalised,
        )
        states = [self._embed(ids)]
        for index, layer in enumerate(decoder.layers):
            states.append(layers.write(index, layer, states[-1]))
        self._give_logits(self._head(states[-1], rows))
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
        places = self._look_up("position_table", decoder.position_table, self._step["positions"])
        return Hidden(*op.promoted(x, places))

    def _score_biases(self) -> dict[str, ir.Value | None]:
        op, decoder = self._op, self._decoder
        return {
            "alibi_slopes": op.fp32("alibi_slopes", decoder.alibi_slopes),
            "distance_bias": op.fp32("distance_bias", decoder.distance_bias),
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
            joined = self._op.standard("Concat", *self._op.promoted(*parts), axis=1)
            before = NamedNorm("features_norm", taps.joined_norm) if taps.joined_norm else None
            features = self.linears.linear("features", taps.projection, joined, before)
        else:
            features = self._norm("features_norm", self._decoder.final_norm, states[-1])
        size = len(taps.projection.weights[0]) if taps.projection else self._decoder.embedding.shape[1]
        features = self._op.cast(features, self._op.dtype)
        self._op.output(features, "features", self._op.dtype, ["tokens", size])

    def _head(self, hidden: Hidden, rows: ir.Value) -> ir.Value:
        norm, head = self._decoder.final_norm, self._decoder.head
        if not (head.calibrated or head.biases) and norm.bias is None:  # so that a tied weight stays tied
            norm, head = replace(norm, factor=norm.factor * head.factor), replace(head, factor=1.0)
        final, is_whole = NamedNorm("final_norm", norm), hidden.residual is None
        (x,) = self._op.ours("TakeRows", x=hidden.x if is_whole else self._norm(*final, hidden), indices=rows)
        return self.linears.linear("head", head, x, final if is_whole else None)

    def _give_logits(self, logits: ir.Value) -> None:
        op, dtype = self._op, self._op.dtype_of(logits)
        if softcap := self._decoder.logit_softcap:
            cap = op.number("logit_softcap", softcap)
            scores = op.standard("Div", op.cast(logits, torch.float32), cap)
            logits = op.cast(op.standard("Mul", op.standard("Tanh", scores), cap), dtype)
        op.output(logits, "logits", dtype, ["rows", len(self._decoder.head.weights[0])])
