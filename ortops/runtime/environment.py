"""Whether CUDA can work here, and what to do if it cannot."""

import ctypes
import functools
import importlib.metadata
import logging
import sys
from pathlib import Path

from ortops import _C

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"

# What the CUDA provider links to, each after the libraries that it needs itself.
_REQUIRED_LIBRARIES = ("libcudart.so.13", "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10")
_OPTIONAL_LIBRARIES = ("libcudnn.so.9",)  # opened by the stock ops that use it
_REINSTALL_ORT = "run `pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"


@functools.cache
def platform() -> _C.Platform:
    return _C.describe_platform()


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def cuda_version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def load_library(name: str) -> bool:
    # The wheels come first: torch loads those later, and parts of two releases do not mix.
    in_wheels = [
        Path(folder, "nvidia", part, "lib", name) for folder in sys.path for part in ("cu13", "cudnn", "nccl")
    ]
    for candidate in [*(str(path) for path in in_wheels if path.exists()), name]:
        try:
            ctypes.CDLL(candidate)
        except OSError:
            continue
        return True
    return False


@functools.cache
def load_nvidia_libraries() -> list[str]:
    """Loads NVIDIA's libraries, as the linker does not look in wheels. Returns those that are missing."""
    missing = [name for name in _REQUIRED_LIBRARIES if not load_library(name)]
    for name in _OPTIONAL_LIBRARIES:
        load_library(name)
    return missing


def _onnxruntime_problem() -> str | None:
    try:
        from onnxruntime import get_available_providers
    except ImportError as error:
        return f"onnxruntime does not import ({error}): {_REINSTALL_ORT}"
    if CUDA in get_available_providers():
        return None
    if package_version("onnxruntime") and package_version("onnxruntime-gpu"):
        return f"the CPU package onnxruntime is installed over onnxruntime-gpu: {_REINSTALL_ORT}"
    return f"this onnxruntime has no CUDA provider: {_REINSTALL_ORT}"


def _has_code_for(capability: int, architectures: str) -> bool:
    for name in architectures.split():
        built = int(name.removesuffix("-real").removesuffix("a"))
        # Machine code for an "a" architecture runs on that one alone; PTX runs on every later GPU.
        if built == capability or (built < capability and not name.endswith("-real")):
            return True
    return False


def _gpu_problem(device_id: int) -> str | None:
    facts = platform()
    if not facts.architectures:
        return "ortops was built without CUDA kernels: reinstall it without ORTOPS_CUDA=OFF"
    if not facts.driver_version:
        return "no NVIDIA driver was found: install one (580 or later), or start the container with --gpus"
    if facts.driver_version // 1000 < facts.toolkit_version // 1000:
        return f"the driver runs CUDA up to {cuda_version_text(facts.driver_version)}: install 580 or later"
    if not facts.gpus:
        return f"no GPU is visible ({facts.gpu_error}): check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if not 0 <= device_id < len(facts.gpus):
        return f"device_id is {device_id}, expected 0 to {len(facts.gpus) - 1} (the visible GPUs)"
    gpu = facts.gpus[device_id]
    if gpu.capability < 80:
        return f"the {gpu.name} is sm_{gpu.capability}, and ortops needs sm_80 (Ampere) or later"
    if not _has_code_for(gpu.capability, facts.architectures):
        return (
            f"ortops was built for {facts.architectures}, and the {gpu.name} is sm_{gpu.capability}: "
            "reinstall it on this machine"
        )
    if missing := load_nvidia_libraries():
        return f"{', '.join(missing)} cannot be loaded: install ortops with its [cuda] extra"
    return None


def cuda_problems(device_id: int = 0) -> list[str]:
    """What keeps a session off this GPU, each with its remedy. Empty if CUDA works."""
    return [problem for problem in (_onnxruntime_problem(), _gpu_problem(device_id)) if problem]


def defaults_to_cuda() -> bool:
    """For a caller that named no device. The CPU comes with a notice."""
    if problems := cuda_problems():
        logging.getLogger("ortops").warning("ortops: running on the CPU, as %s", problems[0])
    return not problems
