"""EagleDraft: one layer of a tree of draft tokens."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.philox import philox
from ortops.export.ops.torch_op import Output, TorchOp


def _outputs(draft_ids: Tensor, draft_lens: Tensor, **_: Any) -> list[Output]:
    return [(torch.int32, draft_ids.shape), (torch.int32, draft_lens.shape)]


EAGLE_DRAFT = TorchOp("eagle_draft", "EagleDraft", _outputs)


def eagle_draft(
    logits: Tensor,
    paths: Tensor,
    draft_ids: Tensor,
    draft_lens: Tensor,
    layer: int,
    *,
    rand_sample: Tensor | None = None,
    top_k_sampling: bool = True,
) -> tuple[Tensor, Tensor]:
    """Appends a token for each child of the nodes in column `layer` of `paths`: gives (ids, lengths).

    `logits` has a row for each such node with children, by request and then by id. Its tokens are the best
    ones, or with `top_k_sampling=False` a draw from its softmax that `rand_sample[row]` seeds.
    """
    ids, lens = EAGLE_DRAFT.overload(logits, paths, draft_ids, draft_lens, rand_sample, layer, top_k_sampling)
    return ids, lens


def _gumbel_noise(seed: Tensor, count: int) -> Tensor:
    key = seed.float().view(torch.int32).long() & 0xFFFFFFFF
    words = philox(key, [torch.arange((count + 3) // 4, device=seed.device), 0, 0, 0])
    uniform = ((torch.stack(words, -1).flatten()[:count].float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -(-(-uniform.double()).log1p()).log()


def best_first(scores: Tensor) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    is_nan = scores[order].isnan()
    return torch.cat([order[~is_nan], order[is_nan]])


def eagle_draft_reference(
    logits: Tensor,
    paths: Tensor,
    draft_ids: Tensor,
    draft_lens: Tensor,
    layer: int,
    *,
    rand_sample: Tensor | None = None,
    top_k_sampling: bool = True,
) -> tuple[Tensor, Tensor]:
    ids, lens, row = torch.full_like(draft_ids, -1), torch.zeros_like(draft_lens), 0
    for request, tree in enumerate(paths.tolist()):
        length = int(draft_lens[request]) if layer else 0
        ids[request, :length] = draft_ids[request, :length]
        edges = {(path[layer], child) for path in tree for child in path[layer + 1 : layer + 2] if child >= 0}
        parents = [parent for parent, _ in edges]
        for node in sorted(set(parents)):
            scores, count = widen(logits[row]), parents.count(node)
            if not top_k_sampling:
                if rand_sample is None:
                    raise ValueError("EagleDraft: rand_sample is missing, and top_k_sampling=False needs it")
                scores = scores + _gumbel_noise(rand_sample[row], len(scores))
            ids[request, length : length + count] = best_first(scores)[:count]
            length, row = length + count, row + 1
        lens[request] = length
    return ids, lens
