"""A Llama as a CUDA graph of ONNX Runtime's fused ops, without the embedding and the choice of a token."""

import functools
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers as hf
from torch import Tensor

from benchmarks.driver import Run, Tensors, stock_nodes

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
        self._shapes = {f"{name}{i}": layer[name] for i in range(config.num_hidden_layers) for name in layer}
        self._shapes["lm_head"] = width, config.vocab_size

    @functools.cached_property
    def _weights(self) -> dict[str, Tensor]:
        return {name: _random(*shape) * shape[0] ** -0.5 for name, shape in self._shapes.items()}

    def _matmul(self, x: str, weight: str) -> str:
        return f"MatMul({x}, {weight})"

    def _session(self, body: str, inputs: Tensors, outputs: Tensors) -> Run:
        return stock_nodes(body, {**inputs, **self._weights}, outputs, cuda_graph=True)

    def step(self, batch: int, tokens: int, context: int) -> Run:
        """Reads the last `tokens` of a context, and gives the last one's logits."""
        config, layers = self._config, self._config.num_hidden_layers
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        inputs = {name: _random(batch, tokens, config.hidden_size) for name in ("x0", "d0")}
        inputs |= {name: _random(context, size // 2) for name in ("cos", "sin")}
        inputs["gain"] = _random(config.hidden_size).fill_(1)
        inputs["last"] = torch.full((batch,), context - 1, dtype=torch.int32, device="cuda")
        outputs = {"logits": _random(batch, 1, config.vocab_size)}

        attend = f"{_ATTENTION}<num_heads = {heads}, kv_num_heads = {kv_heads}, do_rotary = 1>"
        body = f"total = Constant<value = int32 {{{context}}}>()"
        for i in range(layers):
            for cache in "kv":
                inputs[f"{cache}{i}"] = outputs[f"new_{cache}{i}"] = _random(batch, kv_heads, context, size)
            body += f"""
                n{i}, "", "", r{i} = {_NORM}(x{i}, d{i}, gain)
                p{i} = {self._matmul(f"n{i}", f"qkv{i}")}
                a{i}, new_k{i}, new_v{i} = {attend}(p{i}, "", "", k{i}, v{i}, last, total, cos, sin)
                o{i} = {self._matmul(f"a{i}", f"out{i}")}
                m{i}, "", "", x{i + 1} = {_NORM}(r{i}, o{i}, gain)
                g{i} = {self._matmul(f"m{i}", f"gate{i}")}
                u{i} = {self._matmul(f"m{i}", f"up{i}")}
                s{i} = Sigmoid(g{i})
                t{i} = Mul(g{i}, s{i})
                h{i} = Mul(t{i}, u{i})
                d{i + 1} = {self._matmul(f"h{i}", f"down{i}")}"""
        body += f"\n final = {_NORM}(x{layers}, d{layers}, gain)"
        if tokens > 1:
            body += f"""
                row = Constant<value = int64[1] {{{tokens - 1}}}>()
                kept = Gather<axis = 1>(final, row)"""
        body += f"\n logits = {self._matmul('kept' if tokens > 1 else 'final', 'lm_head')}"
        return self._session(body, inputs, outputs)


class NBitsDecoder(StockDecoder):
    """With MatMulNBits. `prepacked` turns on its fpA_intB kernels, which need blocks of 32."""

    def __init__(self, config: hf.LlamaConfig, bits: int, prepacked: bool) -> None:
        super().__init__(config)
        self._bits, self._prepacked = bits, prepacked
        self._block = 32 if prepacked else math.gcd(128, config.hidden_size)

    def _matmul(self, x: str, weight: str) -> str:
        k, n = self._shapes[weight]
        attributes = f"K = {k}, N = {n}, bits = {self._bits}, block_size = {self._block}"
        return f"com.microsoft.MatMulNBits<{attributes}>({x}, {weight}, {weight}_scales)"

    def _session(self, body: str, inputs: Tensors, outputs: Tensors) -> Run:
        """Each weight is a constant of its own, read from the start of one file of random bytes."""
        most, constants = max(map(math.prod, self._shapes.values())), []
        for weight, (k, n) in self._shapes.items():
            blocks = k // self._block
            for name, file, kind, shape, size in [
                (weight, "quantised", onnx.TensorProto.UINT8, [n, blocks, self._block * self._bits // 8], 1),
                (f"{weight}_scales", "scales", onnx.TensorProto.FLOAT16, [n, blocks], 2),
            ]:
                constants.append(
                    onnx.TensorProto(name=name, data_type=kind, dims=shape, data_location="EXTERNAL")
                )
                constants[-1].external_data.add(key="location", value=file)
                constants[-1].external_data.add(key="length", value=str(size * math.prod(shape)))
        with tempfile.TemporaryDirectory() as folder:
            torch.randint(256, (most,), dtype=torch.uint8, device="cuda").cpu().numpy().tofile(
                Path(folder, "quantised")
            )
            scale = 2.0 ** (1 - self._bits) / self._config.hidden_size**0.5
            np.full(most // self._block, scale, np.float16).tofile(Path(folder, "scales"))
            entries = {"session.model_external_initializers_file_folder_path": folder}
            entries["ep.cuda.fpa_intb_gemm"] = str(int(self._prepacked))
            entries["ep.cuda.fpa_intb_profile_m"] = str(
                math.prod(inputs["x0"].shape[:2])
            )  # the rows to tune for
            return stock_nodes(body, inputs, outputs, constants, cuda_graph=True, entries=entries)
