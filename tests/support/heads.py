"""Random draft heads in the published layouts, and what they compute, written out without ortops."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

HEADS, KV_HEADS, COLUMNS, THETA = 2, 1, 40, 50.0
LAYOUTS = ["eagle", "eagle_deep", "eagle3", "speculators", "specforge"]
# Layouts with further settings.
VARIANTS = {
    "input_norm": ("eagle3", {"norm_before_fc": True, "norm_output": True}),
    "fc_norm": ("specforge", {"fc_norm": True, "norm_output": True, "sliding_window": 3}),
    "window": ("eagle_deep", {"sliding_window": 3}),
    "qk_norm": ("eagle3", {"model_type": "qwen3", "partial_rotary_factor": 0.25}),
    "partial": ("eagle_deep", {"partial_rotary_factor": 0.5}),
}


class Checkpoint:
    def __init__(self, model, layout):
        torch.manual_seed(3)
        layout, settings = VARIANTS.get(layout, (layout, {}))
        self.settings = settings
        self.model, self.layout, self.is_third = (
            model,
            layout,
            not layout.startswith("eagle_") and layout != "eagle",
        )
        (vocabulary, size), count = model.get_output_embeddings().weight.shape, model.config.num_hidden_layers
        self.size = 16
        layer = {
            "model_type": "llama",
            "hidden_size": size,
            "intermediate_size": COLUMNS,
            "head_dim": self.size,
        }
        layer |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "vocab_size": vocabulary}
        layer |= {
            "rms_norm_eps": 1e-5,
            "rope_theta": THETA,
            "max_position_embeddings": 300,
            "hidden_act": "silu",
        }
        self.config = layer | {"num_hidden_layers": 2 if layout == "eagle_deep" else 1}
        self.taps, self.prefixes = (
            [2, count // 2, count - 3],
            ["layers.0" if layout == "speculators" else "midlayer"],
        )
        shapes = {"fc.weight": (size, (3 if self.is_third else 2) * size)}
        if self.is_third:
            own = vocabulary if layout == "specforge" else vocabulary * 3 // 4
            shapes |= {"norm.weight": (size,), "lm_head.weight": (own, size)}
            shapes[f"{self.prefixes[0]}.hidden_norm.weight"] = (size,)
            self.config["draft_vocab_size"] = own
        else:
            self.prefixes = [f"layers.{index}" for index in range(self.config["num_hidden_layers"])]
        if layout in ("eagle", "speculators"):
            shapes["embed_tokens.weight"] = (vocabulary, size)
        if layout == "eagle":
            shapes["fc.bias"] = (size,)
        if layout == "speculators":
            self.taps = [1, 0, count - 1]
            self.config = {
                "transformer_layer_config": layer,
                "draft_vocab_size": own,
                "norm_before_residual": True,
            }
            self.config["eagle_aux_hidden_state_layer_ids"] = self.taps
        if layout == "specforge":
            self.taps, self.config["eagle_config"] = (
                [1, 1, 1],
                {"eagle_aux_hidden_state_layer_ids": [0, 0, 0]},
            )
        self.config |= settings
        if settings.get("norm_before_fc"):
            shapes["input_norm.weight"] = (3 * size,)
        if settings.get("fc_norm"):
            shapes |= {f"fc_norm.{index}.weight": (size,) for index in range(3)}
        for index, prefix in enumerate(self.prefixes):
            shapes |= {f"{prefix}.{name}": shape for name, shape in self._layer_shapes(index, size).items()}
        self.weights = {
            name: 1 + 0.3 * torch.randn(shape)
            if "norm" in name
            else 2 * torch.randn(shape) / shape[-1] ** 0.5
            for name, shape in shapes.items()
        }
        self.tokens = torch.arange(vocabulary)
        if self.is_third:
            self.tokens = torch.randperm(vocabulary)[:own].sort().values
            self.weights |= {
                "d2t": self.tokens - torch.arange(own),
                "t2d": torch.isin(torch.arange(vocabulary), self.tokens),
            }

    def _layer_shapes(self, index, size):
        shapes = {
            "self_attn.o_proj.weight": (size, HEADS * self.size),
            "post_attention_layernorm.weight": (size,),
        }
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            shapes[f"self_attn.{name}_proj.weight"] = (heads * self.size, size * (1 + self.is_third))
            shapes |= (
                {f"self_attn.{name}_proj.bias": (heads * self.size,)} if self.layout == "eagle_deep" else {}
            )
        if self.settings.get("model_type") == "qwen3":
            shapes |= {f"self_attn.{name}_norm.weight": (self.size,) for name in "qk"}
        shapes |= {f"mlp.{name}_proj.weight": (COLUMNS, size) for name in ("gate", "up")}
        shapes |= {"input_layernorm.weight": (size,)} if index or self.is_third else {}
        return shapes | {"mlp.down_proj.weight": (size, COLUMNS)}

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.layout in ("eagle", "eagle3"):
            stale = {f"{self.prefixes[0]}.self_attn.rotary_emb.inv_freq": torch.ones(self.size // 2)}
            torch.save(self.weights | stale, folder / "pytorch_model.bin")
        else:
            save_file(self.weights, folder / "model.safetensors")
        return folder

    def _linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-5)

    def _attention(self, prefix, x):
        q, k, v = (
            self._linear(f"{prefix}.self_attn.{n}_proj", x).view(len(x), -1, self.size).transpose(0, 1)
            for n in "qkv"
        )
        if f"{prefix}.self_attn.q_norm.weight" in self.weights:
            q, k = self._norm(f"{prefix}.self_attn.q_norm", q), self._norm(f"{prefix}.self_attn.k_norm", k)
        width = int(self.size * self.settings.get("partial_rotary_factor", 1))
        angles = torch.arange(len(x))[:, None] * THETA ** -(torch.arange(0, width, 2) / width)
        for part in (q[..., :width], k[..., :width]):
            turned = torch.complex(*part.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
            part.copy_(torch.cat([turned.real, turned.imag], -1))
        seen = torch.ones(len(x), len(x)).tril().triu(1 - self.settings.get("sliding_window", len(x)))
        y = F.scaled_dot_product_attention(q, k, v, seen.bool(), enable_gqa=True)
        return self._linear(f"{prefix}.self_attn.o_proj", y.transpose(0, 1).flatten(1))

    def features(self, ids):
        states = self.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        if not self.is_third:
            return states[-1][0]
        parts = [states[i][0] for i in self.taps]
        if self.settings.get("fc_norm"):
            parts = [self._norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)]
        x = torch.cat(parts, -1)
        return self._linear("fc", self._norm("input_norm", x) if self.settings.get("norm_before_fc") else x)

    def run(self, features, next_ids):
        """The state and the logits of each position."""
        embedded = self.weights.get("embed_tokens.weight", self.model.get_input_embeddings().weight)[next_ids]
        x = features if self.is_third else self._linear("fc", torch.cat([embedded, features], -1))
        for index, prefix in enumerate(self.prefixes):
            if self.is_third:
                normalised = self._norm(f"{prefix}.hidden_norm", x)
                read = torch.cat([self._norm(f"{prefix}.input_layernorm", embedded), normalised], -1)
                x = normalised if self.layout == "speculators" else x
            else:
                read = self._norm(f"{prefix}.input_layernorm", x) if index else x
            x = x + self._attention(prefix, read)
            read = self._norm(f"{prefix}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{prefix}.mlp.{name}_proj", read) for name in ("gate", "up"))
            x = x + self._linear(f"{prefix}.mlp.down_proj", F.silu(gate) * up)
        if self.is_third:
            y = self._norm("norm", x)
            return y if self.settings.get("norm_output") else x, self._linear("lm_head", y)
        return x, F.linear(x, self.model.get_output_embeddings().weight)

    def proposals(self, features, ids, drafts):
        """(log-probability, token), best first, after `ids` and then `drafts`. No cache is kept."""
        features = features[: len(ids) - 1]
        for count in range(len(drafts) + 1):
            states, logits = self.run(features, [*ids[1:], *drafts[:count]])
            features = torch.cat([features, states[-1:]])
        chances, order = logits[-1].log_softmax(0).sort(descending=True)
        return list(zip(chances.tolist(), self.tokens[order].tolist(), strict=True))

    def fixed_drafts(self, features, ids, paths):
        drafts = {0: ()}
        edges = {(path[i], path[i + 1]) for path in paths for i in range(len(path) - 1)}
        for parent in sorted({parent for parent, _ in edges}):
            children = sorted(child for above, child in edges if above == parent)
            for child, (_, token) in zip(
                children, self.proposals(features, ids, drafts[parent]), strict=False
            ):
                drafts[child] = (*drafts[parent], token)
        return set(drafts.values())

    def dynamic_drafts(self, features, ids, tree):
        """EAGLE-2: expand the best of each layer, and only then keep the best of all."""
        everything, layer = [], [(0.0, ())]
        for _ in range(tree.depth):
            layer = [
                (score + chance, (*drafts, token))
                for score, drafts in sorted(layer, reverse=True)[: tree.width]
                for chance, token in self.proposals(features, ids, drafts)[: tree.width]
            ]
            everything += layer
        return {drafts for _, drafts in sorted(everything, reverse=True)[: tree.nodes - 1]}

    def rounds(self, prompt, answer, tree):
        """How many rounds follow the answer's first token."""
        text = prompt + answer
        known, rounds, features = len(prompt) + 1, 0, self.features(text)
        while known < len(text):
            drafts = (self.fixed_drafts if isinstance(tree, list) else self.dynamic_drafts)(
                features, text[:known], tree
            )
            known += 1 + max(
                [0, *(len(path) for path in drafts if list(path) == text[known : known + len(path)])]
            )
            rounds += 1
        return rounds
