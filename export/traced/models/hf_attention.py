"""Puts Hugging Face encoders, encoder-decoders and gpt-oss onto Attention, through transformers' interfaces.

Their forward passes stay their own. Only the mask and the attention function change.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ortops.export.ops.attention import attention, takes_heads
from ortops.export.traced.models.huggingface import is_config

_IMPLEMENTATION = "ortops"
# Options of a config or of a call, and the values that the adapter handles.
_HANDLED: dict[str, tuple[Any, ...]] = {
    "output_attentions": (None, False),  # the weights never reach memory
    "position_embedding_type": (None, "absolute"),
    **dict.fromkeys(("softcap", "sliding_window", "head_mask"), (None,)),
}
# transformers passes on a mask of rank 4 as it is.
_NO_PADDING = torch.empty(0, 0, 0, 0)


class _Mask(NamedTuple):
    """What transformers would expand to [B,1,Sq,Sk]."""

    padding: Tensor | None  # [B,1,1,Sk]
    causal: bool
    expanded: Callable[[], Tensor | None]


def _refuse_unhandled(owner: str, options: dict[str, Any]) -> None:
    for name, handled in _HANDLED.items():
        given = options.get(name)
        if isinstance(given, Tensor) or given not in handled:
            raise ValueError(
                f"Attention: {owner} has {name}={given!r}, which its adapter does not handle; "
                "export it without that, or with fused=False"
            )


def _make_mask(**request: Any) -> Any:
    from transformers import masking_utils

    expanded = functools.partial(masking_utils.sdpa_mask, **request)
    causal = request["mask_function"] is masking_utils.causal_mask_function
    has_cache = any(not isinstance(request[name], int) or request[name] for name in ("q_offset", "kv_offset"))
    if has_cache or not (causal or request["mask_function"] is masking_utils.bidirectional_mask_function):
        return expanded()
    padding = request["attention_mask"]
    return _Mask(None if padding is None else padding[:, None, None], causal, expanded)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
    """Takes [B,H,S,D], and gives [B,S,H,D]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    sinks = None if options.get("s_aux") is None else options["s_aux"].float()
    # gpt-oss, which has the sinks, also has its window in its mask.
    _refuse_unhandled(type(module).__name__, options if sinks is None else options | {"sliding_window": None})
    if mask is _NO_PADDING:
        mask = None
    if sinks is None and not takes_heads(q.shape[-1], q.dtype):  # the graph rewrites then report it
        return sdpa_attention_forward(
            module, q, k, v, mask.expanded() if isinstance(mask, _Mask) else mask, **options
        )

    causal, bias = False, options.get("position_bias")
    if isinstance(mask, _Mask):
        mask, causal = mask.padding, mask.causal
    elif mask is None:
        causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    elif mask.is_floating_point():
        mask, bias = None, mask if bias is None else bias + mask
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scale = options.get("scaling")
    return attention(q, k, v, scale=scale, causal=causal, mask=mask, bias=bias, sinks=sinks), None


def _takes_our_masks(module: nn.Module) -> bool:
    """A user's own layer may do anything with a mask."""
    is_own = "forward" in vars(module) or not type(module).__module__.startswith(("transformers.", "torch."))
    return not (is_own and any("mask" in name for name in inspect.signature(module.forward).parameters))


def _has_own_attention(config: Any) -> bool:
    """A function that a user has registered with transformers may compute anything."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    function = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation, _attend)
    function = getattr(function, "func", function)  # a kernel from the hub is a partial of transformers' own
    return function is not _attend and not function.__module__.startswith("transformers.")


def _adapt(model: Any, handled: str = "") -> Any:
    import transformers

    settings = {name: getattr(model.config, name, None) for name in _HANDLED if name != handled}
    _refuse_unhandled(type(model).__name__, settings)
    if _has_own_attention(model.config) or not all(map(_takes_our_masks, model.modules())):
        return model
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _make_mask)
    for module in model.modules():
        if is_config(vars(module).get("config")):
            module.config = copy.copy(module.config)  # modules outside this model may share it
            module.config._attn_implementation = _IMPLEMENTATION
    return model


def _gpt_oss(model: Any) -> Any:
    """With heads that the op does not take, its attention stays written out: torch's has no sinks."""
    is_taken = takes_heads(model.config.head_dim, model.embed_tokens.weight.dtype)
    return _adapt(model, handled="sliding_window") if is_taken else model


def _whisper_decoder(decoder: Any) -> Any:
    """It makes up position ids, in which a traced mask would then look for packed sequences."""

    def without_padding(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) < 2 and kwargs.get("attention_mask") is None and kwargs.get("position_ids") is None:
            return args, {**kwargs, "attention_mask": _NO_PADDING}

    if _adapt(decoder).config._attn_implementation == _IMPLEMENTATION:
        decoder.register_forward_pre_hook(without_padding, with_kwargs=True)
    return decoder


def _t5_attention(module: Any) -> Any:
    """Looks the position bias up by distance, where T5 works out a bucket for each pair of tokens."""
    reach, buckets = module.relative_attention_max_distance, module.relative_attention_num_buckets
    # The table ends at the reach, where T5's last bucket starts unless there are more buckets than that.
    if not module.has_relative_attention_bias or reach < buckets:
        return module
    with torch.no_grad():
        table = module.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0]
    module.register_buffer("bias_by_distance", table.contiguous())  # [H, 2 * reach + 1]

    def compute_bias(queries: int, keys: int, device: Any = None, past_seen_tokens: int = 0) -> Tensor:
        positions = torch.arange(queries, device=device)[:, None] + past_seen_tokens
        places = (torch.arange(reach, reach + keys, device=device) - positions).clamp(0, 2 * reach)
        table: Tensor = module.bias_by_distance
        return table.index_select(1, places.flatten()).view(1, -1, queries, keys)

    module.compute_bias = compute_bias
    return module


ADAPTERS = {
    f"transformers.models.{family}.modeling_{family}.{name}": adapter
    for family, name, adapter in [
        ("bert", "BertModel", _adapt),
        ("roberta", "RobertaModel", _adapt),
        ("distilbert", "DistilBertModel", _adapt),
        ("vit", "ViTModel", _adapt),
        ("gpt_oss", "GptOssModel", _gpt_oss),
        ("t5", "T5Stack", _adapt),
        ("t5", "T5Attention", _t5_attention),
        ("whisper", "WhisperEncoder", _adapt),
        ("whisper", "WhisperDecoder", _whisper_decoder),
    ]
}
