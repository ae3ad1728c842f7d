"""`ortops info`."""

import platform
from argparse import Namespace

import ortops
from ortops import _C
from ortops.runtime import environment

_PACKAGES = (
    "onnxruntime-gpu",
    "onnxruntime",
    "onnx",
    "numpy",
    "torch",
    "transformers",
    "onnxscript",
    "tokenizers",
)
_EXTRAS = {"export": ("torch", "transformers", "onnxscript"), "text": ("tokenizers",)}


def main(_: Namespace) -> None:
    facts = environment.platform()
    versions = {name: version for name in _PACKAGES if (version := environment.package_version(name))}
    kernels = [
        f"sm_{name.removesuffix('-real')}" + ("" if name.endswith("-real") else " (with PTX)")
        for name in facts.architectures.split()
    ]
    toolkit = f", built with CUDA {environment.cuda_version_text(facts.toolkit_version)}" if kernels else ""
    gpus = [
        f"{i}: {gpu.name}, sm_{gpu.capability}, {gpu.memory_bytes / 2**30:.0f} GiB"
        for i, gpu in enumerate(facts.gpus)
    ]
    problems = environment.cuda_problems()

    rows = [
        ("ortops", f"{ortops.__version__}, on Python {platform.python_version()}"),
        ("library", ortops.library_path()),
        ("packages", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("kernels", ", ".join(["CPU", *kernels]) + toolkit),
        ("ops", f"{', '.join(_C.OPS)} (domain {_C.DOMAIN})"),
        (
            "driver",
            f"CUDA {environment.cuda_version_text(facts.driver_version)}" if facts.driver_version else "none",
        ),
        *(("GPU", gpu) for gpu in gpus or ["none"]),
        ("CUDA", "not available" if problems else "ready"),
        *(("to do", problem) for problem in problems),
    ]
    for extra, packages in _EXTRAS.items():
        if missing := [name for name in packages if name not in versions]:
            rows.append(("optional", f"{', '.join(missing)} not installed: add ortops's [{extra}] extra"))
    for label, text in rows:
        print(f"{label:10}{text}")
