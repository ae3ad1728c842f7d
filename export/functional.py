"""The ops as torch functions: the kernel in eager mode and under torch.compile, the node in an export."""

from ortops.export.ops.alibi import alibi_bias, alibi_slopes
from ortops.export.ops.attention import attention, cross_attention, self_attention
from ortops.export.ops.eagle import eagle_draft
from ortops.export.ops.matmul import linear, matmul
from ortops.export.ops.norm import layer_norm, rms_norm, rms_norm_quant
from ortops.export.ops.softmax import softmax

__all__ = [
    "alibi_bias",
    "alibi_slopes",
    "attention",
    "cross_attention",
    "eagle_draft",
    "layer_norm",
    "linear",
    "matmul",
    "rms_norm",
    "rms_norm_quant",
    "self_attention",
    "softmax",
]
