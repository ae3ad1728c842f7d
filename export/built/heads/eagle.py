"""An EAGLE or EAGLE-3 draft head in eager torch, to be trained, checked and exported."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ortops.export.built.description import Rotary
from ortops.export.built.heads import checkpoint
from ortops.export.built.heads.settings import (
    LLAMA_SETTINGS,
    ROTARY_SETTINGS,
    SIZES,
    require_known,
    rotated_share_of,
    windows_of,
)

_TAPS = 3  # the model's layers that EAGLE-3 reads
_POSITIONS = -1  # in a cache, beside the layers' keys and values


def _usual_layers(count: int) -> list[int]:
    return [2, count // 2, count - 3]


class EagleHead(nn.Module):
    """At each position it reads the model's features and the next token, and guesses the token after that.

    Make one with `for_model` or `from_pretrained`. The model is an argument of its methods, and not a part.
    """

    def __init__(self, settings: Mapping[str, Any], version: int) -> None:
        """`settings` are those of the config.json of an EAGLE (1) or EAGLE-3 (3) head."""
        from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding
        from transformers.models.llama import modeling_llama as llama

        super().__init__()
        if version not in (1, 3):
            raise ValueError(f"version is {version!r}, expected 1 (EAGLE and EAGLE-2) or 3")
        if missing := [name for name in SIZES if not isinstance(settings.get(name), int)]:
            raise ValueError(f"the draft head's config lacks the integer {missing[0]}")
        require_known(settings, version)
        self.settings, self.version = dict(settings), version
        known = {name: settings.get(name) for name in (*LLAMA_SETTINGS, *ROTARY_SETTINGS)}
        known = {name: value for name, value in known.items() if value is not None}
        rotated_share = rotated_share_of(settings)
        try:
            self.config: Any = llama.LlamaConfig(**known)
            self.config.rope_parameters |= {"partial_rotary_factor": rotated_share}
            with torch.device("cpu"):
                rotary = GPTNeoXRotaryEmbedding(self.config)  # Llama's always rotates a whole head
        except Exception as error:  # transformers' checks share no narrower base
            raise ValueError(f"the draft head's config is not that of a Llama layer: {error}") from error
        size, count = self.config.hidden_size, 1 if version == 3 else settings.get("num_hidden_layers", 1)
        self.rotary = Rotary(rotary.inv_freq, rotary.attention_scaling)  # never cast
        self.windows = windows_of(settings, count)

        self.layers: Any = nn.ModuleList(
            llama.LlamaDecoderLayer(self.config, index) for index in range(count)
        )
        self.embed_tokens: nn.Embedding | None = None  # the model's serves
        self.d2t: Tensor | None
        self.register_buffer("d2t", None)  # a token's id in the model, less its id here
        self.fc_norm = nn.ModuleList()  # of each of the model's states that EAGLE-3 reads
        self.input_norm: nn.Module | None = None  # of all of them, side by side
        first = self.layers[0]
        if version == 1:
            self.fc = nn.Linear(2 * size, size, bias=settings.get("bias", True))
            first.input_layernorm = nn.Identity()
            return
        taps = len(settings.get(checkpoint.LAYERS_KEY) or range(_TAPS))
        width, eps = settings.get("target_hidden_size") or size, self.config.rms_norm_eps
        self.fc = nn.Linear(taps * width, size, bias=False)
        if settings.get("fc_norm"):
            self.fc_norm.extend(llama.LlamaRMSNorm(width, eps) for _ in range(taps))
        if settings.get("norm_before_fc"):
            self.input_norm = llama.LlamaRMSNorm(taps * width, eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, nn.Linear(2 * size, outputs, bias=False))
        first.hidden_norm, self.norm = (llama.LlamaRMSNorm(size, eps) for _ in range(2))
        self.lm_head = nn.Linear(size, settings.get("draft_vocab_size") or self.config.vocab_size, bias=False)

    @classmethod
    def for_model(cls, model: Any, version: int = 3) -> Self:
        """A head to train, with random weights. EAGLE-3's output layer starts as a copy of the model's."""
        config, size = model.config, model.config.hidden_size
        settings = {"intermediate_size": 4 * size} | {
            name: value
            for name in (*LLAMA_SETTINGS, "max_position_embeddings")
            if (value := getattr(config, name, None)) is not None
        }
        settings |= {"model_type": "llama", "num_hidden_layers": 1, "hidden_act": "silu"}
        if version == 3:
            last = config.num_hidden_layers - 1
            settings[checkpoint.LAYERS_KEY] = [min(max(layer, 0), last) for layer in _usual_layers(last + 1)]
        head = cls(settings, version).to(model.device)
        if version == 3:
            head.lm_head.weight.data.copy_(model.get_output_embeddings().weight)
        return head

    @classmethod
    def from_pretrained(cls, folder_or_name: str | os.PathLike[str]) -> Self:
        """From a folder or the hub, in the layout of EAGLE or of EAGLE-3."""
        source = os.fspath(folder_or_name)
        settings, weights = checkpoint.read(source)
        if "fc.weight" not in weights:
            raise ValueError(f"{source} is not an EAGLE or EAGLE-3 head: it has no fc.weight")
        weights.pop("t2d", None)  # which says no more than d2t
        with torch.device("meta"):
            head = cls(settings, 3 if "layers.0.hidden_norm.weight" in weights else 1)
            head._make_room_for(weights)
        expected = head.state_dict()
        if unknown := sorted(weights.keys() - expected.keys()):
            raise ValueError(
                f"the draft head {source} has {unknown[0]}, which is in no layout that ortops knows"
            )
        for name, place in expected.items():
            if name not in weights:
                raise ValueError(f"the draft head {source} lacks {name}")
            if weights[name].shape != place.shape:
                raise ValueError(
                    f"{name} of the draft head {source} has shape {list(weights[name].shape)}, "
                    f"and its config asks for {list(place.shape)}"
                )
        head.load_state_dict(weights, assign=True)
        return head.eval()

    def _make_room_for(self, weights: Mapping[str, Tensor]) -> None:
        """The parts that a checkpoint may have, whatever its config says."""
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                has_bias = f"{name}.bias" in weights
                module.register_parameter(
                    "bias", nn.Parameter(torch.empty(module.out_features)) if has_bias else None
                )
        for index, own in enumerate(layer.self_attn for layer in self.layers):
            if any(f"layers.{index}.self_attn.{kind}_norm.weight" in weights for kind in "qk"):
                own.q_norm, own.k_norm = (LlamaRMSNorm(own.head_dim, self.config.rms_norm_eps) for _ in "qk")
        if "embed_tokens.weight" in weights:
            self.embed_tokens = nn.Embedding(len(weights["embed_tokens.weight"]), self.config.hidden_size)
        if "d2t" in weights and self.version == 3:
            self.d2t = torch.empty(self.lm_head.out_features, dtype=torch.int64)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        weights = self.state_dict()
        if (tokens := self.token_map()) is not None:
            weights["t2d"] = torch.isin(torch.arange(self.config.vocab_size), tokens.cpu())
        checkpoint.write(Path(folder), self.settings, weights, self.version)

    def feature_layers(self, model: Any) -> list[int]:
        """The model's layers whose inputs EAGLE-3 reads. EAGLE reads the result of its final norm."""
        given = self.settings.get(checkpoint.LAYERS_KEY) or _usual_layers(model.config.num_hidden_layers)
        return list(given) if self.version == 3 else []

    def token_map(self) -> Tensor | None:
        """The model's id of each of the head's tokens, if they differ."""
        return None if self.d2t is None else self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def embedding(self, model: Any) -> Tensor:
        return (self.embed_tokens or model.get_input_embeddings()).weight

    def features(self, model: Any, hidden_states: Sequence[Tensor]) -> Tensor:
        """From what the model gives with `output_hidden_states=True`."""
        if self.version == 1:
            return hidden_states[-1]
        parts = [hidden_states[layer] for layer in self.feature_layers(model)]
        for index, norm in enumerate(self.fc_norm):
            parts[index] = norm(parts[index])
        joined = torch.cat(parts, -1)
        features: Tensor = self.fc(self.input_norm(joined) if self.input_norm else joined)
        return features

    def forward(
        self,
        model: Any,
        features: Tensor,
        next_ids: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: dict[int, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Its stand-in for the next position's features [B,S,H], and its logits.

        Attention is causal, or follows the boolean `mask` [S,keys], within any window. A `cache`, which
        starts as an empty dict, puts the keys of earlier calls before this one's.
        """
        if positions is None:
            positions = torch.arange(next_ids.shape[1], device=next_ids.device)
        cache = {} if cache is None else cache
        cache[_POSITIONS] = torch.cat([cache.get(_POSITIONS, positions[..., :0]), positions], -1)
        embedded = F.embedding(next_ids, self.embedding(model)).to(features.dtype)
        hidden = features if self.version == 3 else self.fc(torch.cat([embedded, features], -1))
        for layer in self.layers:
            if self.version == 3:
                normalised = layer.hidden_norm(hidden)
                x = torch.cat([layer.input_layernorm(embedded), normalised], -1)
                hidden = normalised if self.settings.get("norm_before_residual") else hidden
            else:
                x = layer.input_layernorm(hidden)
            hidden = hidden + self._attend(layer.self_attn, x, positions, mask, cache)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        if self.version == 3:
            normalised = self.norm(hidden)
            return normalised if self.settings.get("norm_output") else hidden, self.lm_head(normalised)
        return hidden, F.linear(hidden, model.get_output_embeddings().weight)

    def _attend(
        self, own: Any, x: Tensor, positions: Tensor, mask: Tensor | None, cache: dict[int, Tensor]
    ) -> Any:
        q, k, v = (
            projection(x).unflatten(-1, (-1, own.head_dim)).transpose(1, 2)
            for projection in (own.q_proj, own.k_proj, own.v_proj)
        )
        if hasattr(own, "q_norm"):
            q, k = own.q_norm(q), own.k_norm(k)
        pairs = len(self.rotary.frequencies)
        cos, sin = self.rotary.tables(positions, 2 * pairs)
        q, k = (
            torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(v.dtype)
            for low, high, rest in (part.tensor_split([pairs, 2 * pairs], -1) for part in (q, k))
        )
        earlier = [cache[own.layer_idx]] if own.layer_idx in cache else []
        k, v = cache[own.layer_idx] = torch.cat([*earlier, torch.stack([k, v])], -2)
        if window := self.windows[own.layer_idx]:
            distances = positions[..., None] - cache[_POSITIONS][..., None, :]
            mask = (distances >= 0 if mask is None else mask) & (distances < window)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return own.o_proj(y.transpose(1, 2).flatten(2))

    def require_fit(self, model: Any) -> None:
        """Raises a ValueError that names what differs."""

        def require(holds: object, fault: str) -> None:
            if not holds:
                raise ValueError(f"the draft head does not fit {type(model).__name__}: {fault}")

        require(
            not model.config.is_encoder_decoder, "the model has an encoder, and heads are for plain decoders"
        )
        (vocabulary, size), layers = model.get_output_embeddings().weight.shape, self.feature_layers(model)
        require(
            layers or getattr(model.config, "tie_last_hidden_states", None) is not False,
            "it reads the result of the final norm, and the model has tie_last_hidden_states=False",
        )
        read = self.fc.in_features // (len(layers) or 2)
        require(read == size, f"it reads a hidden size of {read}, and the model's is {size}")
        rows, columns = self.embedding(model).shape
        require(
            columns == self.config.hidden_size, "it has a hidden size of its own, and no embedding for that"
        )
        for count in (self.config.vocab_size, rows):
            require(
                count == vocabulary, f"it is for a vocabulary of {count}, and the model's is {vocabulary}"
            )
        count = model.config.num_hidden_layers
        require(
            all(isinstance(layer, int) and 0 <= layer < count for layer in layers),
            f"it reads the inputs of the layers {layers}, and the model has 0 to {count - 1}",
        )
        if (tokens := self.token_map()) is not None:
            require(
                0 <= tokens.min() <= tokens.max() < vocabulary, "its d2t leads outside the model's vocabulary"
            )
        elif self.version == 3:
            own = self.lm_head.out_features
            require(own == vocabulary, f"it has {own} tokens and no d2t, and the model has {vocabulary}")
