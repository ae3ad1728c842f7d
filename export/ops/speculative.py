"""The steps of speculative decoding around EagleDraft. docs/ops/speculative.md defines their results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortops.export.ops.torch_op import Output, Size, TorchOp, outputs_like


class DraftLayer(NamedTuple):
    """What the draft model takes for one layer of the trees, W nodes of each."""

    input_ids: Tensor  # [B,W]
    positions: Tensor  # [B,W]
    cache_lengths: Tensor  # [B]
    ancestors: Tensor  # [B,W,layer*W]
    hidden_rows: Tensor  # [B,W]: each parent's row among the results of the layer before
    logit_rows: Tensor  # [B*W]


class Grown(NamedTuple):
    paths: Tensor  # [B,T,L]
    draft_ids: Tensor  # [B,T-1]
    scores: Tensor  # [B,T-1]


class FlatTree(NamedTuple):
    """What the target model takes to verify the trees."""

    input_ids: Tensor  # [B,T]
    positions: Tensor  # [B,T]
    ancestors: Tensor  # [B,T,T]
    node_uniform: Tensor  # [B*T]; empty without `uniform`


class Accepted(NamedTuple):
    """The accepted paths. With `tokens`, the three after `nodes` are the draft model's next inputs."""

    tokens: Tensor  # [B,L]
    nodes: Tensor  # [B,L]
    positions: Tensor  # [B,L]
    hidden_rows: Tensor  # [B,L]
    logit_rows: Tensor  # [B]
    new_lengths: Tensor  # [B]


def _int32(*shapes: Size) -> list[Output]:
    return [(torch.int32, shape) for shape in shapes]


def _prepare_outputs(paths: Tensor, layer: int, width: int, **_: Any) -> list[Output]:
    batch = paths.shape[0]
    tokens, ancestors = [batch, width], (torch.bool, [batch, width, layer * width])
    return [*_int32(tokens, tokens, [batch]), ancestors, *_int32(tokens, [batch * width])]


def _expand_outputs(paths: Tensor, draft_ids: Tensor, **_: Any) -> list[Output]:
    return [*_int32(paths.shape, draft_ids.shape), (torch.float32, draft_ids.shape)]


def _flatten_outputs(paths: Tensor, uniform: Tensor | None, **_: Any) -> list[Output]:
    batch, nodes = tokens = paths.shape[:2]
    numbers = (torch.float32, None if uniform is None else [batch * nodes])
    return [*_int32(tokens, tokens), (torch.bool, [batch, nodes, nodes]), numbers]


def _accept_outputs(paths: Tensor, **_: Any) -> list[Output]:
    batch, _nodes, depth = paths.shape
    return _int32(*[[batch, depth]] * 4, [batch], [batch])


EAGLE_PREPARE = TorchOp("eagle_prepare", "EaglePrepare", _prepare_outputs)
EAGLE_EXPAND = TorchOp("eagle_expand", "EagleExpand", _expand_outputs)
EAGLE_FLATTEN = TorchOp("eagle_flatten", "EagleFlatten", _flatten_outputs)
EAGLE_ACCEPT = TorchOp("eagle_accept", "EagleAccept", _accept_outputs)
EAGLE_MOVE = TorchOp("eagle_move", "EagleMove", outputs_like("cache"))


def eagle_prepare(
    paths: Tensor,
    draft_ids: Tensor,
    lengths: Tensor,
    layer: int,
    width: int,
    *,
    scores: Tensor | None = None,
    token_map: Tensor | None = None,
) -> DraftLayer:
    """For the nodes in column `layer` of `paths` that have children, or with `scores` for the best `width`.

    `lengths` counts the tokens before each root, and is -1 for an idle request.
    """
    return DraftLayer(*EAGLE_PREPARE.overload(paths, draft_ids, lengths, scores, token_map, layer, width))


def eagle_expand(
    logits: Tensor, paths: Tensor, draft_ids: Tensor, scores: Tensor, layer: int, width: int
) -> Grown:
    """Gives the best `width` nodes of a layer their best `width` tokens, and keeps the best nodes of all.

    A node's score is its parent's plus its token's log-probability. Layer 0 starts from the root alone.
    """
    return Grown(*EAGLE_EXPAND.overload(logits, paths, draft_ids, scores, layer, width))


def eagle_flatten(
    paths: Tensor,
    draft_ids: Tensor,
    roots: Tensor,
    lengths: Tensor,
    *,
    uniform: Tensor | None = None,
    token_map: Tensor | None = None,
    max_length: int = 0,
) -> FlatTree:
    """A token for each node. Those from the position `max_length` on are padding."""
    return FlatTree(*EAGLE_FLATTEN.overload(paths, draft_ids, roots, lengths, uniform, token_map, max_length))


def eagle_accept(paths: Tensor, input_ids: Tensor, target_ids: Tensor, lengths: Tensor) -> Accepted:
    """The longest path on which each draft is the target's token at its parent, and one more token."""
    return Accepted(*EAGLE_ACCEPT.overload(paths, input_ids, target_ids, lengths))


def eagle_move(cache: Tensor, lengths: Tensor, nodes: Tensor, block_table: Tensor | None = None) -> Tensor:
    """The KV cache [...,B,slots,Hkv,D] with the slot lengths[b] + nodes[b, i] moved to lengths[b] + i.

    With a `block_table` [B,W], the cache is paged: [...,blocks,block size,Hkv,D].
    """
    new_cache: Tensor = EAGLE_MOVE.overload(cache, lengths, nodes, block_table)
    return new_cache
