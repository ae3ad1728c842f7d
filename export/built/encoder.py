"""An encoder-decoder's encoder, up to the keys and values of each layer's cross attention."""

from typing import Any

import torch
from torch import Tensor, nn

from ortops.export.built.description import Decoder, Linear
from ortops.export.traced.models.huggingface import left_in_fp32


def _joined(layer: Linear) -> nn.Linear:
    joined = nn.Linear(1, 1, bias=False, device="meta")
    joined.weight = nn.Parameter(torch.cat(layer.weights), requires_grad=False)
    if layer.biases:
        joined.bias = nn.Parameter(torch.cat(layer.biases), requires_grad=False)
    return joined


class _Encoder(nn.Module):
    def __init__(self, model: Any, decoder: Decoder) -> None:
        super().__init__()
        self.encoder = model.get_encoder()
        self.projections = nn.ModuleList(_joined(layer.cross.kv) for layer in decoder.layers if layer.cross)
        left = set(map(id, left_in_fp32(model).values()))
        self._keep_in_fp32_modules_strict = [
            f"^{name}$" for name, x in self.named_parameters() if id(x) in left
        ]

    def _encode(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        hidden = self.encoder(**inputs)[0]
        return tuple(projection(hidden) for projection in self.projections)


class TextEncoder(_Encoder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        return self._encode(input_ids=input_ids, attention_mask=attention_mask)


class SpeechEncoder(_Encoder):
    def forward(self, input_features: Tensor) -> tuple[Tensor, ...]:
        return self._encode(input_features=input_features)


def encoder_of(model: Any, decoder: Decoder) -> nn.Module:
    return (SpeechEncoder if model.main_input_name == "input_features" else TextEncoder)(model, decoder)
