"""Runs a Hugging Face model on the calibration samples, and records each linear layer's inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ortops.export.built.description import Calibrated, Decoder, Linear
from ortops.export.quantization.activations import Activations
from ortops.export.quantization.settings import KEPT, Quantization
from ortops.export.traced.models import inference_copy
from ortops.export.traced.tracing import Example
from ortops.export.verify import parity
from ortops.progress import track
from ortops.report import Left

_MOST_WIDENED_PARAMETERS = 2e9


def _names_in(model: Any) -> dict[Any, str]:
    return {module: name for name, module in model.named_modules()}


def calibrate(
    model: Any, decoder: Decoder, settings: Quantization, examples: Sequence[dict[str, torch.Tensor]]
) -> tuple[Decoder, list[Left]]:
    """Also gives the layers that stay in floats."""
    # Most CPUs are many times slower in 16 bits.
    widens = model.device.type == "cpu" and model.num_parameters() <= _MOST_WIDENED_PARAMETERS
    names, working, left = _names_in(model), inference_copy(model, torch.float32 if widens else None), []

    def watched(layer: Linear) -> Linear:
        own = [names[module] for module in layer.modules]
        if settings.keeps(own):
            left.append(Left(own[0], "Linear", KEPT))
            return layer
        seen = Activations(own[0], layer.weights[0].shape[-1])
        working.get_submodule(own[0]).register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0]))
        return replace(layer, calibrated=Calibrated(seen, settings, gives_logits=layer is decoder.head))

    decoder = decoder.with_linears(watched)
    for inputs in track(examples, "sample"):
        cast = {name: x.float() if widens and x.is_floating_point() else x for name, x in inputs.items()}
        parity.run_eager(working, Example((), cast))
    return decoder, left


def for_encoder(model: Any, decoder: Decoder, settings: Quantization) -> Quantization:
    """With `keep` in the names of `encoder_of`'s module."""
    names, encoder = _names_in(model), model.get_encoder()
    keep = [
        f"encoder.{name}"
        for name, _ in encoder.named_parameters()
        if settings.keeps([f"{names[encoder]}.{name}"])
    ]
    keep = [name.removesuffix(".weight") for name in keep]
    for index, layer in enumerate(decoder.layers):
        if layer.cross and settings.keeps(names[module] for module in layer.cross.kv.modules):
            keep.append(f"projections.{index}")
    return replace(settings, keep=tuple(keep))
