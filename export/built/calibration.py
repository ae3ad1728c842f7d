"""Runs a Hugging Face model on the calibration samples, and records each linear layer's inputs."""

import mmap
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ortops.export.built.description import Calibrated, Decoder, Linear
from ortops.export.quantization.activations import MOST_ROWS, Activations
from ortops.export.quantization.settings import KEPT, Quantization
from ortops.export.traced.models import inference_copy
from ortops.export.traced.tracing import Example
from ortops.export.verify import parity
from ortops.export.verify.eager import in_fp32
from ortops.progress import track
from ortops.report import Left


def _names_in(model: Any) -> dict[Any, str]:
    return {module: name for name, module in model.named_modules()}


def _room_for_rows(decoder: Decoder, folder: Path) -> torch.Tensor:
    """[channels of all layers, MOST_ROWS], which is about half of a dense model's size.

    So it is in a file, which has no name, and goes with the tensor or the process.
    """
    channels = sum(layer.weights[0].shape[-1] for layer in (*decoder.layer_linears(), decoder.head))
    size = channels * MOST_ROWS * torch.bfloat16.itemsize
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would kill the process at a write
        except OSError as error:
            raise OSError(f"calibration needs {size / 1e6:.0f} MB in {folder}: {error}") from error
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.bfloat16).view(-1, MOST_ROWS)


def calibrate(
    model: Any,
    decoder: Decoder,
    settings: Quantization,
    examples: Sequence[dict[str, torch.Tensor]],
    folder: Path,
) -> tuple[Decoder, list[Left]]:
    """Also gives the layers that stay in floats. The disk of `folder` holds the recorded inputs."""
    widens = model.device.type == "cpu"  # most CPUs are many times slower in 16 bits
    working: Any = in_fp32(model) if widens else inference_copy(model)
    names, room, left = _names_in(model), _room_for_rows(decoder, folder), []

    def watched(layer: Linear) -> Linear:
        nonlocal room
        own = [names[module] for module in layer.modules]
        if settings.keeps(own):
            left.append(Left(own[0], "Linear", KEPT))
            return layer
        channels = layer.weights[0].shape[-1]
        seen, room = Activations(own[0], channels, room[:channels].view(MOST_ROWS, channels)), room[channels:]
        working.get_submodule(own[0]).register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0]))
        return replace(layer, calibrated=Calibrated(seen, settings, gives_logits=layer is decoder.head))

    decoder = decoder.with_linears(watched)
    for inputs in track(examples, "sample"):
        cast = {
            name: x.to(working.device, torch.float32 if widens and x.is_floating_point() else None)
            for name, x in inputs.items()
        }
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
