"""The ops as torch functions: the kernel in eager mode and under torch.compile, the node in an export."""

from ortops.export.ops.matmul import linear, matmul
from ortops.export.ops.norm import layer_norm, rms_norm, rms_norm_quant

__all__ = ["layer_norm", "linear", "matmul", "rms_norm", "rms_norm_quant"]
