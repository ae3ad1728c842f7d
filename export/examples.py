"""Inputs for tracing and checking a Hugging Face model."""

import inspect
from typing import Any

import torch


def examples_and_axes(
    model: Any, dtype: torch.dtype, encoder_only: bool = False
) -> tuple[list[dict[str, torch.Tensor]], dict[str, dict[int, str]]]:
    """The second example has other sizes, so that the check finds a size that the trace fixed."""
    traced, axes = example_inputs(model, 2, 7, dtype, encoder_only)
    return [traced, example_inputs(model, 3, 12, dtype, encoder_only)[0]], axes


def example_inputs(
    model: Any, batch: int, length: int, dtype: torch.dtype, encoder_only: bool = False
) -> tuple[dict[str, torch.Tensor], dict[str, dict[int, str]]]:
    """Random inputs with padding, and their dynamic axes."""
    config = model.config
    random = torch.Generator().manual_seed(length)
    length = min(length, getattr(config, "max_position_embeddings", length))

    def ids(limit: int, count: int) -> torch.Tensor:
        return torch.randint(limit, (batch, count), generator=random)

    def signal(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=random).to(dtype)

    if model.main_input_name == "input_ids" and hasattr(config, "vocab_size"):
        mask = torch.arange(length) < length - torch.arange(batch)[:, None]
        inputs = {"input_ids": ids(config.vocab_size, length), "attention_mask": mask.long()}
        if (
            getattr(config, "type_vocab_size", 0) > 1
            and "token_type_ids" in inspect.signature(model.forward).parameters
        ):
            inputs["token_type_ids"] = ids(config.type_vocab_size, length)
    elif model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        size = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        inputs = {"pixel_values": signal(config.num_channels, *size)}
    elif config.model_type == "whisper":
        inputs = {"input_features": signal(config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise ValueError(
            f"export_pretrained cannot make inputs for {type(model).__name__}, "
            f"which takes {model.main_input_name}: use to_onnx with an example"
        )
    axes = {
        name: {0: "batch", 1: "sequence"} if value.ndim == 2 else {0: "batch"}
        for name, value in inputs.items()
    }
    takes_decoder_ids = "decoder_input_ids" in inspect.signature(model.forward).parameters
    if config.is_encoder_decoder and takes_decoder_ids and not encoder_only:
        inputs["decoder_input_ids"] = ids(config.vocab_size, length - 2)
        axes["decoder_input_ids"] = {0: "batch", 1: "decoder_sequence"}
    return {name: value.to(model.device) for name, value in inputs.items()}, axes
