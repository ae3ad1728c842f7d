"""A draft head's graph. docs/speculative.md lists its inputs."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from ortops.distributed.mesh import Mesh
from ortops.engine.speculative.trees import MAX_NODES
from ortops.export.built.builder import Builder
from ortops.export.built.description import Decoder, Linear, Taps
from ortops.export.built.families import llama
from ortops.export.built.families.modules import linear, norm
from ortops.export.built.families.rotary import depends_on_length, rotary_length
from ortops.export.built.heads import EagleHead
from ortops.export.built.layers import Layers, step_inputs
from ortops.export.built.linears import Hidden, Linears, NamedNorm
from ortops.export.traced.models import is_customised


def with_taps(decoder: Decoder, head: EagleHead, model: Any) -> Decoder:
    """The head's rotary table needs an end, even where the model's positions have none."""
    for name, module in head.named_modules(prefix="head"):
        if is_customised(module):
            raise ValueError(
                f"the draft {name} has a hook or a forward of its own, and only its weights are exported: "
                "remove that, or fold its effect into the weights"
            )
    taps = Taps(
        head.feature_layers(model),
        linear(head.fc) if head.version == 3 else None,
        [norm(module) for module in head.fc_norm],
        norm(head.input_norm) if head.input_norm else None,
    )
    reach = rotary_length(head.config)
    max_length = decoder.max_length or reach
    if max_length > reach and depends_on_length(head.config):
        raise ValueError(
            f"the draft head's rope_type is {head.config.rope_parameters['rope_type']!r}, whose frequencies "
            f"change past {reach} tokens, and the model takes {max_length}: use a head with a fixed scaling"
        )
    return replace(decoder, taps=taps, max_length=max_length)


def _halves(layer: Linear) -> tuple[Linear, Linear]:
    """For the embedding and for the features. Two GEMMs add up to that of the two side by side."""
    first, second = zip(*(weight.chunk(2, -1) for weight in layer.weights), strict=True)
    return replace(layer, weights=list(first), biases=None), replace(layer, weights=list(second))


class DraftGraph:
    def __init__(self, head: EagleHead, model: Any, max_length: int, dtype: torch.dtype) -> None:
        self._head, self._op = head, Builder(dtype)
        self.linears = Linears(self._op)
        op, size = self._op, head.config.hidden_size
        ids, hidden_rows = (op.input(name, torch.int32, ["tokens"]) for name in ("input_ids", "hidden_rows"))
        step = step_inputs(op, has_trees=True)
        rows = op.input("logit_rows", torch.int32, ["rows"])
        (features,) = op.ours(
            "TakeRows", x=op.input("features", dtype, ["features", size]), indices=hidden_rows
        )
        (embedded,) = op.ours("TakeRows", x=op.weight("embedding", head.embedding(model)), indices=ids)

        # A tree may reach past the model's last position.
        self._layers = Layers(op, self.linears, Mesh(tp=1, rank=0), step, max_length + MAX_NODES, {})
        hidden = (self._eagle3 if head.version == 3 else self._eagle)(embedded, features)

        (x,) = op.ours("TakeRows", x=hidden.x, indices=rows)
        last = linear(head.lm_head if head.version == 3 else model.get_output_embeddings())
        final = NamedNorm("final_norm", norm(head.norm)) if head.version == 3 else None
        if final and head.settings.get("norm_output"):
            x, final = self.linears.norm(final, Hidden(x))[0], None
        op.output(x, "hidden", dtype, ["rows", size])
        op.output(
            self.linears.linear("head", last, x, final), "logits", dtype, ["rows", len(last.weights[0])]
        )
        self.model = op.model()

    def _eagle(self, embedded: ir.Value, features: ir.Value) -> Hidden:
        head = self._head
        of_token, of_features = _halves(linear(head.fc))
        x = self.linears.linear("fc.embedding", of_token, embedded)
        hidden = Hidden(self.linears.linear("fc.features", of_features, features, residual=x))
        for index, block in enumerate(head.layers):
            hidden = self._layers.write(index, llama.layer(block, head.windows[index], head.rotary), hidden)
        return hidden

    def _eagle3(self, embedded: ir.Value, features: ir.Value) -> Hidden:
        head, linears = self._head, self.linears
        (block,) = head.layers
        layer = llama.layer(block, head.windows[0], head.rotary)
        of_token, of_features = _halves(layer.attention.ordered_qkv())
        qkv = linears.linear(
            "qkv.embedding", of_token, embedded, NamedNorm("embedding_norm", norm(block.input_layernorm))
        )
        before: NamedNorm | None = NamedNorm("features_norm", norm(block.hidden_norm))
        if before and head.settings.get("norm_before_residual"):
            features, before = linears.norm(before, Hidden(features))[0], None
        qkv = linears.linear("qkv.features", of_features, features, before, qkv)
        return self._layers.write_after_qkv(0, layer, qkv, features)
