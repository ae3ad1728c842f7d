"""Llamas as 4-bit checkpoints, and their exports: python -m benchmarks.four_bit_llamas SHAPE KIND ...

They are kept in the folder that EXPORTS names, and else made anew by each benchmark. This command fills that
folder. Once the checkpoints are there, their exports need no GPU. Empty it when the exporter changes.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.llamas import config_of, random_weights
from ortops.export import export_pretrained

GROUP_SIZE = 128
# The first is what quantize="int4" writes: zero points, and an LM head in int8. The second is the usual
# checkpoint for vLLM: no zero points, and the head in fp16. The third has the values of the first.
INT4, SYMMETRIC, FP16 = KINDS = ("int4", "symmetric", "fp16")
_MIDDLE = 8  # compressed-tensors counts from this code


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _root() -> Path:
    root = Path(os.environ.get("EXPORTS") or _temporary().name)
    root.mkdir(parents=True, exist_ok=True)
    return root


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _shifts() -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=_device())


def rounded(weight: Tensor, is_symmetric: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest codes [..., K], and the scales and zero points [..., groups]."""
    groups = weight.float().unflatten(-1, (-1, GROUP_SIZE))
    high = (groups.abs() if is_symmetric else groups).amax(-1)
    low = -high if is_symmetric else groups.amin(-1)
    scales = ((high - low) / 15).to(weight.dtype)
    zero_points = torch.full_like(low, _MIDDLE) if is_symmetric else (-low / scales).round().clamp(0, 15)
    codes = (groups / scales[..., None]).round_().add_(zero_points[..., None]).clamp_(0, 15)
    return codes.flatten(-2).to(torch.uint8), scales, zero_points.to(torch.int8)


def dequantised(codes: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """In fp32."""
    groups = codes.float().unflatten(-1, (-1, GROUP_SIZE))
    return groups.sub_(zero_points[..., None]).mul_(scales[..., None]).flatten(-2)


def _saved(name: str, weight: Tensor, is_symmetric: bool) -> dict[str, Tensor]:
    """A parameter in compressed-tensors' layouts."""
    if "lm_head" in name and not is_symmetric:
        scales = weight.float().abs().amax(1, keepdim=True) / 127
        return {name: (weight / scales).round().to(torch.int8), f"{name}_scale": scales}
    if "_proj" not in name:
        return {name: weight}
    codes, scales, zero_points = rounded(weight, is_symmetric)
    words = (codes.int().view(len(codes), -1, 8) << _shifts()).sum(2, dtype=torch.int32)
    saved = {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}
    return saved if is_symmetric else saved | {f"{name}_zero_point": zero_points - _MIDDLE}


def _values(name: str, saved: dict[str, Tensor]) -> Tensor:
    if name in saved:
        return saved[name] * saved.get(f"{name}_scale", 1)
    codes, scales = (saved[f"{name}_packed"][..., None] >> _shifts() & 15).flatten(1), saved[f"{name}_scale"]
    return dequantised(codes, scales, saved.get(f"{name}_zero_point", torch.zeros_like(scales)) + _MIDDLE)


def _settings(is_symmetric: bool) -> dict[str, object]:
    layers = {"num_bits": 4, "symmetric": is_symmetric, "strategy": "group", "group_size": GROUP_SIZE}
    groups: dict[str, object] = {"group_0": {"targets": ["Linear"], "weights": layers | {"type": "int"}}}
    if not is_symmetric:
        head = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "channel"}
        groups["group_1"] = {"targets": ["lm_head"], "weights": head, "format": "int-quantized"}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"] * is_symmetric,
        "config_groups": groups,
    }


def checkpoint(shape: str, kind: str) -> Path:
    if (folder := _root() / f"{shape}-{kind}-checkpoint").exists():
        return folder
    config = config_of(shape)
    tensors: dict[str, Tensor] = {}
    for name, weight in random_weights(config, _device()):
        tensors |= {key: x.cpu() for key, x in _saved(name, weight, kind == SYMMETRIC).items()}
    config.quantization_config = _settings(kind == SYMMETRIC)
    staging = Path(tempfile.mkdtemp(dir=_root()))
    config.save_pretrained(staging)
    save_file(tensors, staging / "model.safetensors", {"format": "pt"})
    torch.cuda.empty_cache()
    return staging.rename(folder)


def dequantised_llama(shape: str, kind: str) -> hf.LlamaForCausalLM:
    """The checkpoint's values in fp16, for eager torch."""
    saved = load_file(checkpoint(shape, kind) / "model.safetensors", _device())
    with torch.device(_device()):
        model = hf.AutoModelForCausalLM.from_config(config_of(shape)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(_values(name, saved))
    return model


def exported(shape: str, kind: str) -> Path:
    """Without the exporter's check, as a benchmark checks its answers."""
    if not (folder := _root() / f"{shape}-{kind}").exists():
        model = dequantised_llama(shape, INT4) if kind == FP16 else checkpoint(shape, kind)
        export_pretrained(model, folder, "fp16", check=False)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.four_bit_llamas", description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--checkpoints", action="store_true", help="only those, without the exports")
    arguments = parser.parse_args()
    if not os.environ.get("EXPORTS"):
        parser.error("EXPORTS is not set: name a folder to keep the exports in")
    if arguments.checkpoints and FP16 in arguments.kinds:
        parser.error(f"{FP16} has no checkpoint of its own: name {INT4}")
    for kind in arguments.kinds:
        print((checkpoint if arguments.checkpoints else exported)(arguments.shape, kind))


if __name__ == "__main__":
    main()
