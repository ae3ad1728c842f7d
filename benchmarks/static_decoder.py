"""A Llama's decode step on a static KV cache, under torch.compile and as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional as F


def _joined(*layers: nn.Linear) -> Tensor:
    """One weight, of which the layers keep views, so that the model takes no more memory."""
    joined = torch.cat([layer.weight for layer in layers])
    for layer, part in zip(layers, joined.split([layer.out_features for layer in layers]), strict=True):
        layer.weight.data = part
    return joined


class StaticDecoder:
    """On the model's weights. All layers run one compiled function, which saves minutes of compiling."""

    def __init__(self, model: hf.LlamaForCausalLM) -> None:
        self._model, self._config = model, model.config
        self._layers = [
            [
                weight.detach()
                for weight in (
                    layer.input_layernorm.weight,
                    _joined(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                    layer.self_attn.o_proj.weight,
                    layer.post_attention_layernorm.weight,
                    _joined(layer.mlp.gate_proj, layer.mlp.up_proj),
                    layer.mlp.down_proj.weight,
                )
            ]
            for layer in model.model.layers
        ]

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self._config.rms_norm_eps)

    def _layer(
        self, x: Tensor, weights: list[Tensor], cache: list[Tensor], slot: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        """x is [batch, width], and the KV cache's keys and values are [batch, kv heads, slots, head size]."""
        attention_norm, qkv, out, mlp_norm, gate_and_up, down = weights
        heads, kv_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        projected = F.linear(self._norm(x, attention_norm), qkv).view(len(x), heads + 2 * kv_heads, 1, -1)
        q, k, v = projected.split([heads, kv_heads, kv_heads], 1)

        def rotated(head: Tensor) -> Tensor:
            first, second = head.chunk(2, -1)
            return head * cos + torch.cat([-second, first], -1) * sin

        keys, values = cache
        keys[:, :, slot], values[:, :, slot] = rotated(k), v
        # The KV cache is full, so it goes without the mask that would keep torch from its fastest kernels.
        attended = F.scaled_dot_product_attention(rotated(q), keys, values, enable_gqa=True)
        x = x + F.linear(attended.flatten(1), out)
        gate, up = F.linear(self._norm(x, mlp_norm), gate_and_up).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, down)

    def _best_tokens(self, x: Tensor) -> Tensor:
        return F.linear(self._norm(x, self._model.model.norm.weight), self._model.lm_head.weight).argmax(-1)

    def step(self, ids: Tensor, caches: Sequence[list[Tensor]]) -> Callable[[], Tensor]:
        """Puts `ids`, [batch], in the KV cache's last slot, and gives the next tokens, on the device."""
        torch.compiler.reset()
        # With this tuning, Inductor writes its own GEMMs for one row, and fuses them.
        options = {"coordinate_descent_tuning": len(ids) == 1}
        layer, best_tokens = (
            torch.compile(function, fullgraph=True, dynamic=False, options=options)
            for function in (self._layer, self._best_tokens)
        )
        slot = torch.tensor([caches[0][0].shape[2] - 1], device="cuda")
        embedding = self._model.model.embed_tokens
        cos, sin = self._model.model.rotary_emb(embedding.weight, slot[None])

        def run() -> Tensor:
            x = embedding(ids)
            for weights, cache in zip(self._layers, caches, strict=True):
                x = layer(x, weights, cache, slot, cos, sin)
            return best_tokens(x)

        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tokens = run()

        def replay(_alive: object = run) -> Tensor:
            graph.replay()
            return tokens

        return replay
