"""A Llama's decoding step as a CUDA graph, against the graph of ONNX Runtime's own fused ops."""

import os
import sys
import tempfile
from collections.abc import Iterator

import torch
import transformers as hf
from torch import Tensor

from benchmarks.driver import Row, Run, stock_nodes
from benchmarks.llamas import SHAPES, random_llama
from ortops import Generator
from ortops.export import export_pretrained

CONTEXT = 1024


def _stock_step(config: hf.LlamaConfig) -> Run:
    """With random weights, and without the embedding and the choice of a token."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    heads, kv_heads, layers = config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers
    inputs = {"x0": random(1, 1, width), "d0": random(1, 1, width), "gain": random(width).fill_(1)}
    inputs |= {name: random(CONTEXT, size // 2) for name in ("cos", "sin")}
    inputs["last"] = torch.tensor([CONTEXT - 1], dtype=torch.int32, device="cuda")
    inputs["head"] = random(width, config.vocab_size) * width**-0.5
    outputs = {"logits": random(1, 1, config.vocab_size)}
    shapes = {"qkv": (width, (heads + 2 * kv_heads) * size), "out": (heads * size, width)}
    shapes |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}

    norm = "com.microsoft.SkipSimplifiedLayerNormalization"
    attend = (
        f"com.microsoft.GroupQueryAttention<num_heads = {heads}, kv_num_heads = {kv_heads}, do_rotary = 1>"
    )
    body = f"total = Constant<value = int32 {{{CONTEXT}}}>()"
    for i in range(layers):
        inputs |= {f"{name}{i}": random(*shape) * shape[0] ** -0.5 for name, shape in shapes.items()}
        for cache in "kv":
            inputs[f"{cache}{i}"] = outputs[f"new_{cache}{i}"] = random(1, kv_heads, CONTEXT, size)
        body += f"""
            n{i}, "", "", r{i} = {norm}(x{i}, d{i}, gain)
            p{i} = MatMul(n{i}, qkv{i})
            a{i}, new_k{i}, new_v{i} = {attend}(p{i}, "", "", k{i}, v{i}, last, total, cos, sin)
            o{i} = MatMul(a{i}, out{i})
            m{i}, "", "", x{i + 1} = {norm}(r{i}, o{i}, gain)
            g{i} = MatMul(m{i}, gate{i})
            u{i} = MatMul(m{i}, up{i})
            s{i} = Sigmoid(g{i})
            t{i} = Mul(g{i}, s{i})
            h{i} = Mul(t{i}, u{i})
            d{i + 1} = MatMul(h{i}, down{i})"""
    body += f"""
        final = {norm}(x{layers}, d{layers}, gain)
        logits = MatMul(final, head)"""
    return stock_nodes(body, inputs, outputs, cuda_graph=True)


def _rows_for(shape: str, folder: str) -> Iterator[Row]:
    model = random_llama(shape, "cuda")
    export_pretrained(model, folder)
    generator = Generator(folder, cuda_graph=True)
    prompt = torch.randint(model.config.vocab_size, (CONTEXT - 1,)).tolist()

    # Each token must be eager torch's best, but for fp16's rounding.
    (tokens,) = generator.generate([prompt], 64, eos_token_ids=[])
    logits = model(torch.tensor([prompt + tokens], device="cuda")).logits[0, len(prompt) - 1 : -1].float()
    assert (logits.max(1).values - logits[range(len(tokens)), tokens]).max() < 0.05
    generator.generate([prompt], 256, eos_token_ids=[])
    speed = generator.statistics
    print(
        f"{shape}: Generator {1e6 / speed.tokens_per_second:.0f} us a token, "
        f"{speed.bytes_per_second / 1e12:.2f} TB/s; prefill {speed.prefill_seconds * 1e3:.1f} ms",
        file=sys.stderr,
    )

    with generator._decoder.workspace(1, CONTEXT) as space:
        space.step.controls["input_ids"][:], space.step.controls["positions"][:] = tokens[0], len(prompt)
        assert space.step.run() == tokens[1:2]
        yield Row(f"{shape}, batch 1", space.step.run, {"stock ORT": _stock_step(model.config)}, "wall")


def rows() -> Iterator[Row]:
    for shape in os.environ.get("SHAPES", " ".join(SHAPES)).split():
        with tempfile.TemporaryDirectory() as folder:
            yield from _rows_for(shape, folder)
