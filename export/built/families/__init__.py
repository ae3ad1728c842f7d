"""Adapters from Hugging Face's models to the decoder description."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ortops import formats
from ortops.export.built.description import CrossAttention, Decoder, Layer, Linear, SelfAttention
from ortops.export.built.families.configs import require_known_settings, windows_of
from ortops.export.built.families.modules import activation_name, joined_qkv, linear, norm
from ortops.export.built.families.rotary import rotary_tables
from ortops.export.ops.alibi import alibi_slopes
from ortops.export.traced.models.huggingface import kept_in_fp32, left_in_fp32


def llama_layer(block: Any, window: int | None) -> Layer:
    own, mlp = block.self_attn, block.mlp
    attention = SelfAttention(
        linear(own.q_proj, own.k_proj, own.v_proj),
        linear(own.o_proj),
        own.q_proj.weight.shape[0] // own.head_dim,
        own.k_proj.weight.shape[0] // own.head_dim,
        own.head_dim,
        own.scaling,
        window=window,
        softcap=getattr(own, "attn_logit_softcapping", None),
        qk_norms=(norm(own.q_norm), norm(own.k_norm)) if hasattr(own, "q_norm") else None,
    )
    up = linear(mlp.gate_proj, mlp.up_proj, activation=activation_name(mlp.act_fn))
    first = None if isinstance(block.input_layernorm, torch.nn.Identity) else norm(block.input_layernorm)
    return Layer(first, attention, norm(block.post_attention_layernorm), up, linear(mlp.down_proj))


def _llama(model: Any) -> Decoder:
    """Also Mistral, Qwen2 and Qwen3."""
    body, config = model.model, model.config
    layers = list(map(llama_layer, body.layers, windows_of(config, len(body.layers))))
    rotary = rotary_tables(body.rotary_emb, config)
    head = linear(model.lm_head)
    return Decoder(body.embed_tokens.weight, layers, norm(body.norm), head, len(rotary[0]), rotary=rotary)


def _gemma2(model: Any) -> Decoder:
    config = model.config
    plain = _llama(model)
    layers = [
        replace(
            layer,
            mlp_norm=norm(block.pre_feedforward_layernorm),
            output_norms=(norm(block.post_attention_layernorm), norm(block.post_feedforward_layernorm)),
        )
        for layer, block in zip(plain.layers, model.model.layers, strict=True)
    ]
    scale, softcap = config.hidden_size**0.5, config.final_logit_softcapping
    return replace(plain, layers=layers, embedding_scale=scale, logit_softcap=softcap)


def _gpt2(model: Any) -> Decoder:
    body, layers = model.transformer, []
    for block in body.h:
        own, mlp = block.attn, block.mlp
        qkv, out = joined_qkv(own.c_attn, 1), linear(own.c_proj)
        up, down = linear(mlp.c_fc, activation=activation_name(mlp.act)), linear(mlp.c_proj)
        attention = SelfAttention(qkv, out, own.num_heads, own.num_heads, own.head_dim, own.scaling)
        layers.append(Layer(norm(block.ln_1), attention, norm(block.ln_2), up, down))
    head, table = linear(model.lm_head), body.wpe.weight
    return Decoder(body.wte.weight, layers, norm(body.ln_f), head, len(table), position_table=table)


def _bloom_output(owner: Any, layer: Any) -> Linear:
    """transformers leaves the bias out where it multiplies slice by slice."""
    return (
        replace(linear(layer), biases=None)
        if owner.slow_but_exact and owner.pretraining_tp > 1
        else linear(layer)
    )


def _bloom(model: Any) -> Decoder:
    body, heads = model.transformer, model.config.n_head
    layers = []
    for block in body.h:
        own, mlp = block.self_attention, block.mlp
        qkv, size = joined_qkv(own.query_key_value, heads), own.head_dim
        attention = SelfAttention(qkv, _bloom_output(own, own.dense), heads, heads, size, size**-0.5)
        up, down = linear(mlp.dense_h_to_4h, activation="gelu_new"), _bloom_output(mlp, mlp.dense_4h_to_h)
        layers.append(
            Layer(norm(block.input_layernorm), attention, norm(block.post_attention_layernorm), up, down)
        )
    return Decoder(
        body.word_embeddings.weight,
        layers,
        norm(body.ln_f),
        linear(model.lm_head),
        max_length=None,
        embedding_norm=norm(body.word_embeddings_layernorm),
        residual_is_normalised=body.h[0].apply_residual_connection_post_layernorm,
        alibi_slopes=alibi_slopes(heads),
    )


def _t5_distance_bias(attention: Any) -> torch.Tensor:
    """[heads, distances]. All further distances fall into the last bucket."""
    reach, buckets = attention.relative_attention_max_distance, attention.relative_attention_num_buckets
    if reach <= buckets // 2:
        raise ValueError(
            f"the model's relative_attention_max_distance is {reach}, which leaves long distances without a "
            f"bucket: it must be above half of relative_attention_num_buckets, {buckets}"
        )
    reach = max(reach, buckets)
    with torch.no_grad():
        bias: torch.Tensor = attention.compute_bias(1, reach + 1, past_seen_tokens=reach)
    return bias[0, :, 0].flip(1)


def _t5(model: Any) -> Decoder:
    body, config = model.decoder, model.config
    heads, layers = config.num_heads, []
    for first, second, third in (block.layer for block in body.block):
        own, other, mlp = first.SelfAttention, second.EncDecAttention, third.DenseReluDense
        attention = SelfAttention(linear(own.q, own.k, own.v), linear(own.o), heads, heads, config.d_kv, 1.0)
        cross = CrossAttention(
            norm(second.layer_norm), linear(other.q), linear(other.k, other.v), linear(other.o)
        )
        parts = (mlp.wi,) if hasattr(mlp, "wi") else (mlp.wi_0, mlp.wi_1)
        up = linear(*parts, activation=activation_name(mlp.act))
        layers.append(
            Layer(norm(first.layer_norm), attention, norm(third.layer_norm), up, linear(mlp.wo), cross)
        )

    bias = _t5_distance_bias(body.block[0].layer[0].SelfAttention)
    final = norm(body.final_layer_norm, config.d_model**-0.5 if config.scale_decoder_outputs else 1.0)
    head = linear(model.lm_head)
    return Decoder(body.embed_tokens.weight, layers, final, head, None, distance_bias=bias)


def _whisper(model: Any) -> Decoder:
    body, heads, layers = model.model.decoder, model.config.decoder_attention_heads, []
    for block in body.layers:
        own, other = block.self_attn, block.encoder_attn
        qkv, kv = linear(own.q_proj, own.k_proj, own.v_proj), linear(other.k_proj, other.v_proj)
        attention = SelfAttention(qkv, linear(own.out_proj), heads, heads, own.head_dim, own.scaling)
        cross = CrossAttention(
            norm(block.encoder_attn_layer_norm), linear(other.q_proj), kv, linear(other.out_proj)
        )
        up, down = linear(block.fc1, activation=activation_name(block.activation_fn)), linear(block.fc2)
        layers.append(
            Layer(norm(block.self_attn_layer_norm), attention, norm(block.final_layer_norm), up, down, cross)
        )
    head, table = linear(model.proj_out), body.embed_positions.weight
    return Decoder(
        body.embed_tokens.weight, layers, norm(body.layer_norm), head, len(table), position_table=table
    )


_ADAPTERS: dict[str, Callable[[Any], Decoder]] = {
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _llama,
    "Qwen2ForCausalLM": _llama,
    "Qwen3ForCausalLM": _llama,
    "Gemma2ForCausalLM": _gemma2,
    "GPT2LMHeadModel": _gpt2,
    "BloomForCausalLM": _bloom,
    "T5ForConditionalGeneration": _t5,
    "WhisperForConditionalGeneration": _whisper,
}


def _describe(model: Any) -> Decoder:
    require_known_settings(model)
    left = left_in_fp32(model).values()
    fp32_weights = {
        dtype: {weight.data_ptr() for weight in (*kept_in_fp32(model, dtype), *left)}
        for dtype in (torch.float16, torch.bfloat16)
    }
    return replace(_ADAPTERS[type(model).__name__](model), fp32_weights=fp32_weights)


def adapter_for(kind: type) -> Callable[[Any], Decoder]:
    """By exact class, as a subclass may compute anything."""
    if kind.__name__ not in _ADAPTERS or not kind.__module__.startswith("transformers.models."):
        raise ValueError(
            f"{kind.__name__} cannot be exported for generation; these of transformers' classes can: "
            f"{', '.join(formats.GENERATING_ARCHITECTURES)}. "
            "cache=False (--no-cache) exports a plain forward pass"
        )
    return _describe
