"""Finds what the CUDA build needs, on the machine or in NVIDIA's wheels. CMake runs this file."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

CUDA_MAJOR = 13  # that of onnxruntime-gpu
# 13.0, so that the PTX loads on every driver for CUDA 13.
NVCC_WHEELS = ["cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"]
CUBLAS_WHEELS = ["nvidia-cublas==13.1.0.*"]
CUTLASS_WHEELS = ["nvidia-cutlass~=4.2.0"]


def cuda_enabled() -> bool:
    setting = os.environ.get("ORTOPS_CUDA") or "ON"
    if setting.upper() not in ("ON", "OFF", "1", "0"):
        raise SystemExit(f"ORTOPS_CUDA is {setting!r}, expected ON or OFF")
    return setting.upper() in ("ON", "1")


def output_of(*command: str) -> str:
    """What a program prints; nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def machine_nvcc() -> Path | None:
    if os.environ.get("ORTOPS_NVCC") == "wheels":
        return None
    for candidate in (os.environ.get("CUDACXX"), shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc"):
        if candidate and f"release {CUDA_MAJOR}." in output_of(candidate, "--version"):
            return Path(shutil.which(candidate) or candidate)
    return None


def machine_cublas_header() -> Path | None:
    nvcc = machine_nvcc()
    header = nvcc.resolve().parents[1] / "include" / "cublasLt.h" if nvcc else None
    return header if header and header.exists() else None


def missing_wheels() -> list[str]:
    if not cuda_enabled():
        return []
    return [
        *([] if machine_nvcc() else NVCC_WHEELS),
        *([] if machine_cublas_header() else CUBLAS_WHEELS),
        *(CUTLASS_WHEELS if "90a-real" in architectures() else []),
    ]


def in_wheels(relative: str, package: str = f"nvidia/cu{CUDA_MAJOR}") -> Path:
    for folder in sys.path:
        if (path := Path(folder, package, relative)).exists():
            return path
    wheels = " ".join(f"'{wheel}'" for wheel in missing_wheels())
    raise SystemExit(f"ortops cannot find {relative}: run `pip install {wheels}`, or set ORTOPS_CUDA=OFF")


def present_gpus() -> list[int]:
    """Their compute capabilities, of those that ortops runs on."""
    listed = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", listed, re.MULTILINE)}
    return sorted(gpu for gpu in present if gpu >= 80)


def architectures() -> list[str]:
    """In CMake's spelling. 80 carries PTX too, which newer GPUs compile when they load it."""
    chosen = re.findall(r"[^\s,;]+", os.environ.get("ORTOPS_CUDA_ARCHITECTURES", ""))
    if not chosen:
        chosen = ["90a" if gpu == 90 else str(gpu) for gpu in present_gpus()] or ["80", "90a"]
    for name in chosen:
        if not re.fullmatch(r"\d+a?", name) or int(name.rstrip("a")) < 80:
            raise SystemExit(f"ORTOPS_CUDA_ARCHITECTURES has {name!r}, expected 80 or later, as in '80 90a'")
    return [f"{name}-real" if name.endswith("a") else name for name in chosen]


def answer(question: str) -> object:
    if question == "nvcc":
        return machine_nvcc() or in_wheels("bin/nvcc")
    if question == "cublas-include":
        return (machine_cublas_header() or in_wheels("include/cublasLt.h")).parent
    if question == "cutlass-include":
        return in_wheels("include/cute", "cutlass_library/source").parent
    return ";".join(architectures())


if __name__ == "__main__":
    print(answer(sys.argv[1]))
