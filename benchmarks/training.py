"""A small Llama's loss and gradients: its exported graph, as a CUDA graph, against torch."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import ortops
from benchmarks.driver import Row
from ortops.export import export_gradients

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_hidden_layers": 2}


def rows() -> Iterator[Row]:
    config = hf.LlamaConfig(**SIZES, vocab_size=8000, use_cache=False)
    model = hf.LlamaForCausalLM(config).to("cuda", torch.bfloat16)
    ids = torch.randint(config.vocab_size, (8, 1024), device="cuda")
    batch, parameters = {"input_ids": ids, "labels": ids}, dict(model.named_parameters())
    with tempfile.TemporaryDirectory() as folder:
        report = export_gradients(model, batch, Path(folder, "gradients.onnx"))  # which checks it
        session = ortops.InferenceSession(report.path, cuda_graph=True)
    outputs = ["loss", *(f"{name}.grad" for name in parameters)]

    @torch.enable_grad()
    def in_torch(module: Any) -> object:
        return torch.autograd.grad(module(**batch).loss, list(parameters.values()))

    compiled = torch.compile(model, dynamic=False)
    peers = {"torch": lambda: in_torch(model), "torch.compile": lambda: in_torch(compiled)}
    yield Row("Llama, 8 x 1024 tokens", lambda: session.run(outputs, batch | parameters), peers)
