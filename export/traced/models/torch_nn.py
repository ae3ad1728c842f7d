"""torch.nn's attention layers, without their transposes and expanded masks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ortops.export.ops.attention import attention, takes_heads


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Here True hides a key. The graph rewrites make a mask of it again."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)


class MultiheadAttention(nn.MultiheadAttention):
    """Has a weight and a bias each for q, k and v. The graph rewrites join those that share an input."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        weights = None
        if need_weights:  # the default, so they are mostly unused, and then drop out of the graph
            weights = super().forward(
                query, key, value, key_padding_mask, True, attn_mask, average_attn_weights, is_causal
            )[1]

        is_batched = query.ndim == 3
        q, k, v = (
            F.linear(
                x if is_batched else x[None],
                getattr(self, f"{name}_proj_weight"),
                getattr(self, f"{name}_proj_bias"),
            ).unflatten(2, (self.num_heads, -1))
            for name, x in zip("qkv", (query, key, value), strict=True)
        )
        biases = []
        if key_padding_mask is not None:
            bias = _as_bias(key_padding_mask, q.dtype)
            biases.append(bias[:, None, None] if is_batched else bias)
        # torch takes the hint for the mask only if no other work needs it, and not on its fast path.
        may_be_fast = self.batch_first and query is key and attn_mask is not None
        is_causal = is_causal and key_padding_mask is None and not need_weights and not may_be_fast
        if attn_mask is not None and not is_causal:
            bias = _as_bias(attn_mask, q.dtype)
            biases.append(bias.unflatten(0, (-1, self.num_heads)) if bias.ndim == 3 else bias)
        y = attention(
            q,
            k,
            v,
            bias=sum(biases[1:], biases[0]) if biases else None,
            causal=is_causal,
            row_offset=0 if is_causal and query is not key else None,
            batch_first=self.batch_first or not is_batched,
        )
        y = F.linear(y.flatten(2), self.out_proj.weight, self.out_proj.bias)
        return y if is_batched else y[0], weights


def advice_for(module: nn.Module) -> str:
    """For a failed check, which runs torch's slow path."""
    return (
        "if an nn.MultiheadAttention gets is_causal=True beside a mask that is not the causal one, torch's "
        "fast path applies the mask and its slow path does not, so drop that hint"
    ) * any(isinstance(part, nn.MultiheadAttention) for part in module.modules())


def _multihead_attention(module: Any) -> Any:
    has_extra_keys = module.bias_k is not None or module.add_zero_attn
    if has_extra_keys or not takes_heads(module.head_dim, module.out_proj.weight.dtype):
        return module
    module.__class__ = MultiheadAttention
    for index, operand in enumerate("qkv"):
        setattr(module, f"{operand}_proj_bias", None)
        for kind, joined in (("weight", module.in_proj_weight), ("bias", module.in_proj_bias)):
            if joined is not None:  # with other widths for k and v, the weights are apart already
                setattr(module, f"{operand}_proj_{kind}", nn.Parameter(joined.detach().chunk(3)[index]))
    return module


class TransformerEncoder(nn.TransformerEncoder):
    """Without a hint, torch looks at the mask's values to see if it is causal, which an export cannot."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return super().forward(src, mask, src_key_padding_mask, bool(is_causal))


class TransformerDecoder(nn.TransformerDecoder):
    """As TransformerEncoder."""

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return super().forward(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


def _stack(module: nn.Module) -> nn.Module:
    module.__class__ = TransformerEncoder if isinstance(module, nn.TransformerEncoder) else TransformerDecoder
    return module


ADAPTERS = {
    "torch.nn.modules.activation.MultiheadAttention": _multihead_attention,
    "torch.nn.modules.transformer.TransformerEncoder": _stack,
    "torch.nn.modules.transformer.TransformerDecoder": _stack,
}
