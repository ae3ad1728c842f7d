"""The ops in plain torch, with the signatures of `functional`. They compute in fp32, or in float64."""

# ruff: noqa: F401
from ortops.export.functional import __all__
from ortops.export.ops.alibi import alibi_bias_reference as alibi_bias
from ortops.export.ops.alibi import alibi_slopes
from ortops.export.ops.attention_reference import attention, cross_attention, self_attention
from ortops.export.ops.cached_attention import cached_attention_reference as cached_attention
from ortops.export.ops.cross_entropy import cross_entropy_reference as cross_entropy
from ortops.export.ops.eagle import eagle_draft_reference as eagle_draft
from ortops.export.ops.four_bit import pack_4bit, unpack_4bit
from ortops.export.ops.logits import adjust_logits_reference as adjust_logits
from ortops.export.ops.logits import token_log_probs_reference as token_log_probs
from ortops.export.ops.matmul import fused_linear_reference as fused_linear
from ortops.export.ops.matmul import linear_reference as linear
from ortops.export.ops.matmul import matmul_reference as matmul
from ortops.export.ops.moe import moe_reference as moe
from ortops.export.ops.norm import adaptive_norm_reference as adaptive_norm
from ortops.export.ops.norm import layer_norm_quant_reference as layer_norm_quant
from ortops.export.ops.norm import layer_norm_reference as layer_norm
from ortops.export.ops.norm import rms_norm_quant_reference as rms_norm_quant
from ortops.export.ops.norm import rms_norm_reference as rms_norm
from ortops.export.ops.paged_attention import paged_attention_reference as paged_attention
from ortops.export.ops.quant_linear import fused_quant_linear_reference as fused_quant_linear
from ortops.export.ops.quant_linear import quant_linear_reference as quant_linear
from ortops.export.ops.quant_paged_attention import quant_paged_attention_reference as quant_paged_attention
from ortops.export.ops.quantize import quantize_reference as quantize
from ortops.export.ops.rope import qk_norm_rope_reference as qk_norm_rope
from ortops.export.ops.sampling import sample_tokens_reference as sample_tokens
from ortops.export.ops.softmax import softmax_reference as softmax
from ortops.export.ops.speculative_reference import (
    eagle_accept,
    eagle_expand,
    eagle_flatten,
    eagle_move,
    eagle_prepare,
)
from ortops.export.ops.tokens import embed_layer_norm_reference as embed_layer_norm
from ortops.export.ops.tokens import pack_tokens_reference as pack_tokens
from ortops.export.ops.tokens import take_rows_reference as take_rows
from ortops.export.ops.weight_only import weight_only_linear_reference as weight_only_linear
