"""Finding libortops.so, and registering it with ONNX Runtime."""

from pathlib import Path
from typing import TYPE_CHECKING

from ortops import _C
from ortops.runtime import environment

if TYPE_CHECKING:
    import onnxruntime


def library_path() -> str:
    """The custom-op library, for ONNX Runtime's RegisterCustomOpsLibrary in any language."""
    return str(Path(_C.__file__).with_name("libortops.so"))


def register(session_options: "onnxruntime.SessionOptions") -> None:
    """Makes the ai.ortops kernels available to sessions made with these options. Safe to call twice."""
    if environment.platform().gpus:
        environment.load_nvidia_libraries()
    session_options.register_custom_ops_library(library_path())
