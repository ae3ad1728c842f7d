"""PackTokens and TakeRows, which leave an encoder's padding out, and EmbedLayerNorm."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.export.ops.norm import layer_norm_reference
from ortops.export.ops.torch_op import Output, TorchOp


class Packing(NamedTuple):
    """Where a batch [B,S] lies in B * S rows without its padding. All are int32."""

    places: Tensor  # [B,S]: each token's row, or -1
    sources: Tensor  # [B*S]: each row's token, or -1
    cu_seqlens: Tensor  # [B+1]
    key_lengths: Tensor  # [B]
    row_count: Tensor  # [1]


def _pack_outputs(mask: Tensor) -> list[Output]:
    batch, length = mask.shape
    return [(torch.int32, shape) for shape in (mask.shape, [batch * length], [batch + 1], [batch], [1])]


def _take_outputs(x: Tensor, indices: Tensor) -> list[Output]:
    return [(x.dtype, [*indices.shape, x.shape[-1]])]


def _embed_outputs(table: Tensor, ids: Tensor, sources: Tensor | None, **_: Any) -> list[Output]:
    return _take_outputs(table, ids if sources is None else sources)


PACK_TOKENS = TorchOp("pack_tokens", "PackTokens", _pack_outputs)
TAKE_ROWS = TorchOp("take_rows", "TakeRows", _take_outputs)
EMBED_LAYER_NORM = TorchOp("embed_layer_norm", "EmbedLayerNorm", _embed_outputs)


def pack_tokens(mask: Tensor) -> Packing:
    """Lays the tokens that mask [B,S] keeps end to end.

    A sequence's first token always gets a row, for poolers. If the mask hides it, it follows the keys.
    """
    return Packing(*PACK_TOKENS.overload(mask))


def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    """The rows of x, which are counted over all axes but the last, at int32 `indices`. -1 gives zeros."""
    y: Tensor = TAKE_ROWS.overload(x, indices)
    return y


def embed_layer_norm(
    table: Tensor,
    ids: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    table2: Tensor | None = None,
    ids2: Tensor | None = None,
    table3: Tensor | None = None,
    ids3: Tensor | None = None,
    sources: Tensor | None = None,
) -> Tensor:
    """layer_norm(table[ids] + table2[ids2] + table3[ids3]), or `take_rows` of that at `sources`."""
    y: Tensor = EMBED_LAYER_NORM.overload(table, ids, weight, bias, table2, ids2, table3, ids3, sources, eps)
    return y


def pack_tokens_reference(mask: Tensor) -> Packing:
    sources: list[int] = []
    starts, key_lengths = [0], []
    for sequence, row in enumerate(mask.tolist()):
        kept = [position for position, keeps in enumerate(row) if keeps]
        key_lengths.append(len(kept))
        sources += [sequence * len(row) + position for position in kept + [0] * bool(row and not row[0])]
        starts.append(len(sources))
    places = [-1] * mask.numel()
    for place, token in enumerate(sources):
        places[token] = place
    lists = (places, sources + [-1] * (mask.numel() - len(sources)), starts, key_lengths, [len(sources)])
    flat, *others = (torch.tensor(values, dtype=torch.int32, device=mask.device) for values in lists)
    return Packing(flat.view(mask.shape), *others)


def take_rows_reference(x: Tensor, indices: Tensor) -> Tensor:
    return F.pad(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), (0, 0, 0, 1))[indices]


def embed_layer_norm_reference(
    table: Tensor,
    ids: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    table2: Tensor | None = None,
    ids2: Tensor | None = None,
    table3: Tensor | None = None,
    ids3: Tensor | None = None,
    sources: Tensor | None = None,
) -> Tensor:
    x = table[ids]
    for other_table, other_ids in ((table2, ids2), (table3, ids3)):
        x = x if other_table is None else x + other_table[other_ids]
    y: Tensor = layer_norm_reference(x, weight, bias, eps)
    return y if sources is None else take_rows_reference(y, sources)
