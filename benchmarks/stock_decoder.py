"""A Llama as a CUDA graph of ONNX Runtime's fused ops, without the embedding and the choice of a token."""

import torch
import transformers as hf
from torch import Tensor

from benchmarks.driver import Run, stock_nodes

_ATTENTION = "com.microsoft.GroupQueryAttention"
_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


class StockDecoder:
    """With random weights."""

    def __init__(self, config: hf.LlamaConfig) -> None:
        self._config = config
        width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        layer = {"qkv": (width, (heads + 2 * kv_heads) * size), "out": (heads * size, width)}
        layer |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        shapes = {f"{name}{i}": layer[name] for i in range(config.num_hidden_layers) for name in layer}
        shapes["head"] = width, config.vocab_size
        self._weights = {name: _random(*shape) * shape[0] ** -0.5 for name, shape in shapes.items()}
        self._weights["gain"] = _random(width).fill_(1)

    def step(self, batch: int, tokens: int, context: int, cuda_graph: bool = True) -> Run:
        """Reads the last `tokens` of a context, and gives the last one's logits."""
        config, layers = self._config, self._config.num_hidden_layers
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        inputs = self._weights | {name: _random(batch, tokens, config.hidden_size) for name in ("x0", "d0")}
        inputs |= {name: _random(context, size // 2) for name in ("cos", "sin")}
        inputs["last"] = torch.full((batch,), context - 1, dtype=torch.int32, device="cuda")
        outputs = {"logits": _random(batch, 1, config.vocab_size)}

        attend = f"{_ATTENTION}<num_heads = {heads}, kv_num_heads = {kv_heads}, do_rotary = 1>"
        body = f"total = Constant<value = int32 {{{context}}}>()"
        for i in range(layers):
            for cache in "kv":
                inputs[f"{cache}{i}"] = outputs[f"new_{cache}{i}"] = _random(batch, kv_heads, context, size)
            body += f"""
                n{i}, "", "", r{i} = {_NORM}(x{i}, d{i}, gain)
                p{i} = MatMul(n{i}, qkv{i})
                a{i}, new_k{i}, new_v{i} = {attend}(p{i}, "", "", k{i}, v{i}, last, total, cos, sin)
                o{i} = MatMul(a{i}, out{i})
                m{i}, "", "", x{i + 1} = {_NORM}(r{i}, o{i}, gain)
                g{i} = MatMul(m{i}, gate{i})
                u{i} = MatMul(m{i}, up{i})
                s{i} = Sigmoid(g{i})
                t{i} = Mul(g{i}, s{i})
                h{i} = Mul(t{i}, u{i})
                d{i + 1} = MatMul(h{i}, down{i})"""
        body += f"\n final = {_NORM}(x{layers}, d{layers}, gain)"
        if tokens > 1:
            body += f"""
                row = Constant<value = int64[1] {{{tokens - 1}}}>()
                kept = Gather<axis = 1>(final, row)"""
        body += f"\n logits = MatMul({'kept' if tokens > 1 else 'final'}, head)"
        return stock_nodes(body, inputs, outputs, cuda_graph)
