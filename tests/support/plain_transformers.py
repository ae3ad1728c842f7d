"""Transformers as people write them in plain torch. The benchmarks time them too."""

import torch
from torch import nn
from torch.nn import functional as F


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


def rotated(x, cos, sin):
    """Adjacent columns of x [B,S,H,D], by tables [S,1,D/2]."""
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3).type_as(x)


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, kv_heads, inner):
        super().__init__()
        self.size, self.group = width // heads, heads // kv_heads
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.q, self.k, self.v, self.out = (
            nn.Linear(width, count * self.size, bias=False) for count in (heads, kv_heads, kv_heads, heads)
        )
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x, cos, sin, visible):
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(2, (-1, self.size)) for layer in (self.q, self.k, self.v))
        q, k, v = (part.transpose(1, 2) for part in (rotated(q, cos, sin), rotated(k, cos, sin), v))
        k, v = (part.repeat_interleave(self.group, 1) for part in (k, v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, layers, width, heads, kv_heads, inner, vocabulary, positions=2048):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocabulary, width), RMSNorm(width)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, kv_heads, inner) for _ in range(layers))
        size = width // heads
        angles = torch.outer(torch.arange(positions), 10000 ** -(torch.arange(0, size, 2) / size))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, input_ids, attention_mask):
        length = input_ids.shape[1]
        causal = torch.ones(length, length, dtype=torch.bool, device=input_ids.device).tril()
        visible = causal & attention_mask.bool()[:, None, None]
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, self.cos[:length, None], self.sin[:length, None], visible)
        return self.norm(x)


def modulated(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


class DiTBlock(nn.Module):
    """A diffusion transformer's block: a condition [B,C] gives each branch a shift, a scale and a gate."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(F.silu(condition)).chunk(6, 1)
        q, k, v = (
            self.qkv(modulated(x, shift, scale)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        x = x + gate[:, None] * self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(modulated(x, mlp_shift, mlp_scale)), approximate="tanh")
        return x + mlp_gate[:, None] * self.down(hidden)


class DiT(nn.Module):
    def __init__(self, layers, width, heads):
        super().__init__()
        self.blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(layers))

    def forward(self, x, condition):
        for block in self.blocks:
            x = block(x, condition)
        return x
