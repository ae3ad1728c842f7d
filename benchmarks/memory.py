"""The host memory of an export, and the GPU memory of generation: python -m benchmarks.memory [SHAPE]"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.llamas import config_of, random_weights

SLOTS = 8192
GENERATE = f"""
import sys, ortops
generator = ortops.Generator(sys.argv[1], cuda_graph=True)
print(len(generator.generate([list(range({SLOTS - 64}))], 64, eos_token_ids=[])[0]), "tokens")
"""


def _write_checkpoint(shape: str, folder: Path) -> int:
    """A few weights to a file, so that they are never all in memory. Gives their bytes."""
    config = config_of(shape)
    config.save_pretrained(folder)
    weights, files, total = random_weights(config, "cuda" if torch.cuda.is_available() else "cpu"), {}, 0
    while part := dict(itertools.islice(weights, 9)):
        name = f"model-{len(files)}.safetensors"
        safetensors.torch.save_file(part, folder / name, {"format": "pt"})
        files |= dict.fromkeys(part, name)
        total += sum(weight.nbytes for weight in part.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return total


def _peak_resident_bytes(*arguments: object) -> int:
    """With the pages of mapped files."""
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *map(str, arguments)]).pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def _peak_gpu_bytes(*arguments: object) -> int:
    """With the process's CUDA context. Nothing else may use the GPU meanwhile."""
    before = least = torch.cuda.mem_get_info()[0]
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    while process.poll() is None:
        least = min(least, torch.cuda.mem_get_info()[0])
        time.sleep(0.005)
    assert process.returncode == 0
    return before - least


def main(shape: str = "8B") -> None:
    config = config_of(shape)
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "source"), Path(scratch, "export")
        weights = _write_checkpoint(shape, source)
        peak = _peak_resident_bytes("-m", "ortops", "export", source, folder)
        print(
            f"export: {peak / 1e9:.2f} GB resident, {peak / weights:.2f}x the weights' {weights / 1e9:.2f} GB"
        )
        if not torch.cuda.is_available():
            return print("generation: not measured, as there is no GPU")
        cache = 2 * 2 * config.num_hidden_layers * SLOTS * config.num_key_value_heads * config.head_dim
        peak = _peak_gpu_bytes("-c", GENERATE, folder)
        print(
            f"generation: {peak / 1e9:.2f} GB of the GPU, {(peak - weights - cache) / 1e9:.2f} GB more than "
            f"the weights and a KV cache of {cache / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
