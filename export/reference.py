"""The ops in plain torch, with the signatures of `functional`. They compute in fp32, or in float64."""

from ortops.export.ops.matmul import linear_reference as linear
from ortops.export.ops.matmul import matmul_reference as matmul
from ortops.export.ops.norm import layer_norm_reference as layer_norm
from ortops.export.ops.norm import rms_norm_quant_reference as rms_norm_quant
from ortops.export.ops.norm import rms_norm_reference as rms_norm

__all__ = ["layer_norm", "linear", "matmul", "rms_norm", "rms_norm_quant"]
