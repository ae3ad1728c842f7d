"""The ops as torch functions: the kernel in eager mode and under torch.compile, the node in an export."""

from ortops.export.ops.alibi import alibi_bias, alibi_slopes
from ortops.export.ops.attention import attention, cross_attention, self_attention
from ortops.export.ops.cached_attention import cached_attention
from ortops.export.ops.cross_entropy import cross_entropy
from ortops.export.ops.eagle import eagle_draft
from ortops.export.ops.four_bit import pack_4bit, unpack_4bit
from ortops.export.ops.logits import adjust_logits, token_log_probs
from ortops.export.ops.matmul import fused_linear, linear, matmul
from ortops.export.ops.moe import moe
from ortops.export.ops.norm import adaptive_norm, layer_norm, layer_norm_quant, rms_norm, rms_norm_quant
from ortops.export.ops.paged_attention import paged_attention
from ortops.export.ops.quant_linear import fused_quant_linear, quant_linear
from ortops.export.ops.quant_paged_attention import quant_paged_attention
from ortops.export.ops.quantize import quantize
from ortops.export.ops.rope import qk_norm_rope
from ortops.export.ops.sampling import sample_tokens
from ortops.export.ops.softmax import softmax
from ortops.export.ops.speculative import eagle_accept, eagle_expand, eagle_flatten, eagle_move, eagle_prepare
from ortops.export.ops.tokens import embed_layer_norm, pack_tokens, take_rows
from ortops.export.ops.weight_only import weight_only_linear

__all__ = [
    "adaptive_norm",
    "adjust_logits",
    "alibi_bias",
    "alibi_slopes",
    "attention",
    "cached_attention",
    "cross_attention",
    "cross_entropy",
    "eagle_accept",
    "eagle_draft",
    "eagle_expand",
    "eagle_flatten",
    "eagle_move",
    "eagle_prepare",
    "embed_layer_norm",
    "fused_linear",
    "fused_quant_linear",
    "layer_norm",
    "layer_norm_quant",
    "linear",
    "matmul",
    "moe",
    "pack_4bit",
    "pack_tokens",
    "paged_attention",
    "qk_norm_rope",
    "quant_linear",
    "quant_paged_attention",
    "quantize",
    "rms_norm",
    "rms_norm_quant",
    "sample_tokens",
    "self_attention",
    "softmax",
    "take_rows",
    "token_log_probs",
    "unpack_4bit",
    "weight_only_linear",
]
