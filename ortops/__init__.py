"""CUDA kernels for transformers in ONNX Runtime. Only `ortops.export` and a mesh's `connect` import torch."""

import importlib
import importlib.metadata
import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds these sources first. The compiled parts are then in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

try:
    importlib.import_module("ortops._C")
except ModuleNotFoundError:
    raise ImportError(
        f"ortops at {__path__[0]} is not built for this Python: run `pip install .` in its checkout"
    ) from None

from ortops.runtime.library import library_path, register

if TYPE_CHECKING:
    from ortops.bodies import attach_bodies
    from ortops.distributed.mesh import Mesh
    from ortops.encoder import Encoder
    from ortops.engine.speculative.trees import DynamicTree, StaticTree
    from ortops.generator import Generator
    from ortops.optimizer import optimize
    from ortops.runtime.session import InferenceSession
    from ortops.verify.parity import ParityError

__version__ = importlib.metadata.version("ortops")
__all__ = [
    "DynamicTree",
    "Encoder",
    "Generator",
    "InferenceSession",
    "Mesh",
    "ParityError",
    "StaticTree",
    "attach_bodies",
    "library_path",
    "optimize",
    "register",
]

# Loaded on first use, so that `ortops info` works where onnxruntime or onnx does not import.
_LAZY = {
    **dict.fromkeys(["DynamicTree", "StaticTree"], "ortops.engine.speculative.trees"),
    "Encoder": "ortops.encoder",
    "Generator": "ortops.generator",
    "InferenceSession": "ortops.runtime.session",
    "Mesh": "ortops.distributed.mesh",
    "ParityError": "ortops.verify.parity",
    "attach_bodies": "ortops.bodies",
    "optimize": "ortops.optimizer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ortops' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
