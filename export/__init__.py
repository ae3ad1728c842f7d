"""The torch side of ortops: the ops as torch functions, and exporters that put models onto them."""

# In a checkout this folder is also importable as `export`, which would register the torch ops twice.
if __name__ != "ortops.export":
    raise ImportError("this package is installed as ortops.export: import it under that name")

from ortops.export import functional, reference, sharding
from ortops.export.built.heads import EagleHead
from ortops.export.pretrained import export_pretrained
from ortops.export.traced.exporter import to_onnx
from ortops.export.training.gradients import export_gradients
from ortops.report import Report
from ortops.verify.parity import ParityError

__all__ = [
    "EagleHead",
    "ParityError",
    "Report",
    "export_gradients",
    "export_pretrained",
    "functional",
    "reference",
    "sharding",
    "to_onnx",
]
