"""RoPE and QK-norm as people spell them, and near misses."""

import torch
from torch import nn
from torch.nn import functional as F

HEADS, KV_HEADS, SIZE = 4, 2, 16


class Rotary(nn.Module):
    """`turn(m, x, norm, cos, sin)` gets heads [B,H,S,D]. The tables are random, so no two columns agree."""

    def __init__(self, turn, turn_keys=None, norm=nn.RMSNorm):
        super().__init__()
        self.turns = turn, turn_keys or turn
        self.q, self.k, self.v = (nn.Linear(32, count * SIZE) for count in (HEADS, KV_HEADS, KV_HEADS))
        self.norms = nn.ModuleList(norm(SIZE) for _ in range(2))
        self.cos, self.sin = (nn.Parameter(torch.empty(300, SIZE)) for _ in range(2))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (-1, SIZE)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        tables = self.cos[: x.shape[1]], self.sin[: x.shape[1]]
        q, k = (turn(x, norm, *tables) for turn, x, norm in zip(self.turns, (q, k), self.norms, strict=True))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


def halves(x, _norm, cos, sin, signs=(-1, 1)):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([signs[0] * high, signs[1] * low], -1) * sin


def narrow_tables(x, _norm, cos, sin):
    (low, high), cos, sin = x.chunk(2, -1), cos[:, :8], sin[:, :8]
    return torch.cat([low * cos - high * sin, sin * low + cos * high], -1)


def adjacent(x, _norm, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def in_pairs(x, _norm, cos, sin):
    pairs, both = x.reshape(*x.shape[:-1], -1, 2), torch.stack([cos[:, :8], sin[:, :8]], -1)
    first = pairs[..., 0] * both[..., 0] - pairs[..., 1] * both[..., 1]
    return torch.stack([first, pairs[..., 1] * both[..., 0] + pairs[..., 0] * both[..., 1]], -1).flatten(3)


def complex_numbers(x, _norm, cos, sin):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos[:, :8], sin[:, :8])).flatten(3)


def partial(turn, rest=1):
    return lambda x, _, cos, sin: torch.cat(
        [turn(x[..., :6], _, cos[:, :6], sin[:, :6]), rest * x[..., 6:]], -1
    )


def after_prefix(x, norm, cos, sin, first=1):
    return torch.cat([first * x[:, :, :2], halves(x[:, :, 2:], norm, cos[2:], sin[2:])], 2)


# The module's arguments, and the node's rotary_dim and interleaved.
SPELLINGS = {
    "halves": ([halves], 16, 0),
    "the other way round": ([lambda *given: halves(*given, signs=(1, -1))], 16, 0),
    "narrow tables": ([narrow_tables], 16, 0),
    "adjacent": ([adjacent], 16, 1),
    "complex numbers": ([complex_numbers], 16, 1),
    "partial halves": ([partial(halves)], 6, 0),
    "partial and adjacent": ([partial(adjacent)], 6, 1),
    "after a prefix": ([after_prefix], 16, 0),
    "scaled queries": ([lambda x, *rest: halves(0.5 * x, *rest) * 3, halves], 16, 0),
    "RMSNorm first": ([lambda x, norm, *tables: halves(norm(x), norm, *tables)], 16, 0),
    "LayerNorm first": (
        [lambda x, norm, *tables: adjacent(norm(x), norm, *tables), None, nn.LayerNorm],
        16,
        1,
    ),
    "a norm alone": ([lambda x, norm, *_: norm(x)], 0, 0),
}


def by_head(x, norm, cos, sin):
    return halves(x, norm, cos * torch.arange(1, x.shape[1] + 1)[:, None, None], sin)


# The module's arguments, and how many nodes it gets.
NEAR_MISSES = {
    "no minus": ([lambda *given: halves(*given, signs=(1, 1))], 0),
    "unequal factors": ([lambda *given: halves(*given, signs=(-1, 2))], 0),
    "a scaled rest": ([partial(halves, rest=2)], 0),
    "a table for each head": ([by_head], 0),
    "reversed partners": ([lambda x, _, cos, sin: x * cos + x.flip(-1) * sin], 0),
    "the next token's partners": ([lambda x, n, cos, sin: x * cos + halves(x.roll(1, 2), n, 0, sin)], 0),
    "a norm afterwards": ([lambda x, norm, *tables: norm(halves(x, norm, *tables))], 0),
    "other tables for keys": ([halves, lambda x, norm, cos, sin: halves(x, norm, sin, cos)], 2),
    "plain keys": ([halves, lambda x, *_: x], 1),
}
