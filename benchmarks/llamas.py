"""Llamas of three published shapes, with random weights."""

from collections.abc import Iterator

import torch
import transformers as hf
from torch import Tensor

_FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "135M": (30, 576, 1536, 9, 3, 49152),
    "1B": (16, 2048, 8192, 32, 8, 128256),
    "8B": (32, 4096, 14336, 32, 8, 128256),
}


def config_of(shape: str) -> hf.LlamaConfig:
    sizes = dict(zip(_FIELDS.split(), SHAPES[shape], strict=True))
    return hf.LlamaConfig(
        **sizes, max_position_embeddings=8192, dtype="float16", architectures=["LlamaForCausalLM"]
    )


def random_weights(config: hf.LlamaConfig, device: str) -> Iterator[tuple[str, Tensor]]:
    """In fp16, with a few outlier channels, as real models have."""
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in hf.LlamaForCausalLM(config).state_dict().items()}
    for name, shape in shapes.items():
        weight = torch.randn(shape, device=device)
        if "embed" in name:
            weight[:, ::500] *= 20
        else:
            weight = 1 + weight / 10 if len(shape) == 1 else weight.mul_(shape[1] ** -0.5)
        yield name, weight.half()


def random_llama(shape: str, device: str) -> hf.LlamaForCausalLM:
    config = config_of(shape)
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in random_weights(config, device):
        model.get_parameter(name).copy_(weight)
    return model
