"""Inputs and float64 checks for PagedAttention, for the tests and the benchmarks alike."""

import itertools
from typing import NamedTuple

import torch

from ortops.export import reference
from tests.support import memo
from tests.support.cache_cases import assert_caches, beyond_rounding
from tests.support.cases import as_list
from tests.support.harness import has_cuda_kernels
from tests.support.runners import OpRunner

_reference = memo.by_content(lambda **given: as_list(reference.paged_attention(**given)))


class Sequence(NamedTuple):
    """Its slots in use, its tokens, and the padding around those."""

    used: int
    count: int
    before: int = 0
    after: int = 0

    @property
    def span(self):
        return self.before + self.count + self.after


def paged_inputs(
    sequences,
    dtype,
    *,
    heads=4,
    kv_heads=2,
    size=16,
    block_size=16,
    tail=0,
    shared=0,
    window=None,
    cross=False,
    device="cpu",
):
    """Blocks are shuffled. All that no token sees holds NaN, and the entries that none needs hold -1.

    `tail` tokens follow the last sequence. The first `shared` blocks are common to all that have filled them.
    With a `window`, the blocks behind it are gone, which is right only for chains.
    """
    sequences = [Sequence(*entry) for entry in sequences]
    ends = [s.used + s.count * (not cross) if s.count else 0 for s in sequences]
    needed = [-(-end // block_size) for end in ends]
    free = torch.randperm(sum(needed) + shared + 2).int()
    cache_shape = len(free), block_size, kv_heads * (1 + cross), size
    common, *owned, _ = free.split([shared, *needed, 2])

    table = torch.full((len(sequences), max(needed, default=0) + 1), -1, dtype=torch.int32)
    in_use, positions = torch.zeros(cache_shape[:2], dtype=torch.bool), []
    for row, s, blocks in zip(table, sequences, owned, strict=True):
        positions += [-1] * s.before + list(range(s.used, s.used + s.count)) + [-1] * s.after
        if not s.count:
            continue
        oldest, filled = max(s.used - window + 1, 0) if window else 0, min(shared, s.used // block_size)
        row[: len(blocks)] = torch.cat([common[:filled], blocks[filled:]])
        row[: oldest // block_size] = -1
        slots = torch.arange(oldest, s.used)
        in_use[row[slots // block_size], slots % block_size] = True

    def random(is_used, *shape):
        return torch.randn(shape, device=device).to(dtype).where(is_used.to(device), torch.nan)

    is_live = torch.tensor([position >= 0 for position in positions] + [False] * tail, dtype=torch.bool)
    integers = {
        "positions": positions + [0] * tail,  # the tail is ignored whatever its positions are
        "query_starts": torch.tensor([0] + [s.span for s in sequences]).cumsum(0),
        "cache_lengths": [s.used if s.count else -1 for s in sequences],
        "block_table": table,
    }
    inputs = {"qkv": random(is_live[:, None], len(is_live), (heads + 2 * kv_heads * (not cross)) * size)}
    inputs |= {name: torch.as_tensor(x, dtype=torch.int32, device=device) for name, x in integers.items()}
    names = ["key_cache"] if cross else ["key_cache", "value_cache"]
    return inputs | {name: random(in_use[..., None, None], *cache_shape) for name in names}


def random_tree(nodes):
    """Each node's ancestors, itself included."""
    mask = torch.eye(nodes, dtype=torch.bool)
    for child in range(1, nodes):
        mask[child] |= mask[torch.randint(child, ())]
    return mask


def with_trees(inputs, width):
    """Each span of up to `width` tokens is the end of a tree. The other rows of the mask are all False."""
    ancestors, positions = (
        torch.zeros(len(inputs["qkv"]), width, dtype=torch.bool),
        inputs["positions"].clone(),
    )
    starts = inputs["query_starts"].tolist()
    for first, last in itertools.pairwise(starts):
        if 0 < last - first <= width:
            ancestors[first:last] = random_tree(width)[first - last :]
            own = positions[first:last]
            own[own >= 0] = torch.randint_like(own[own >= 0], int(own.max()) + 2) // 2  # not their slots
    return inputs | {"positions": positions, "ancestors": ancestors.to(positions.device)}


def assert_paged_attention(inputs, outputs, slack=1, **options):
    """With CachedAttention's tolerances. The options that only choose a kernel do not reach the reference."""
    options = {name: value for name, value in options.items() if name not in ("max_queries", "balance")}
    qkv, cache, (y, *caches) = inputs["qkv"].double(), inputs["key_cache"], outputs
    wanted, *wanted_caches = _reference(**inputs | {"qkv": qkv}, **options)
    assert len(caches) == len(wanted_caches)
    if caches:
        assert_caches(caches, wanted_caches, inputs)
        first_value = qkv.shape[1] - cache.shape[2] * cache.shape[3]
        magnitudes = {"qkv": torch.cat([qkv[:, :first_value], qkv[:, first_value:].abs()], 1)}
        magnitudes["value_cache"] = inputs["value_cache"].abs()
    else:
        keys, values = cache.chunk(2, 2)
        magnitudes = {"qkv": qkv, "key_cache": torch.cat([keys, values.abs()], 2)}
    terms = _reference(**inputs | magnitudes, **options)[0]
    wrong = beyond_rounding(y, wanted, terms, inputs, slack)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} are wrong, in tokens {wrong.any(1).nonzero()[:20, 0].tolist()}, "
        f"with the query_starts {inputs['query_starts'][:20].tolist()}"
    )


def check_with_hints(backend, inputs, **options):
    """On CUDA also with each of the hints, which choose the kernels."""
    hints = [{}]
    if has_cuda_kernels(backend):
        longest = max([1, *inputs["query_starts"].diff().tolist()])
        hints += [{"balance": 0}, *({"max_queries": longest, "balance": balance} for balance in (0, 1))]
    for hint in hints:
        op = OpRunner(backend, "paged_attention", **options, **hint)
        try:
            assert_paged_attention(inputs, op(inputs), op.slack, **op.options)
        except AssertionError as error:
            error.add_note(f"with {op.options} and { {name: list(x.shape) for name, x in inputs.items()} }")
            raise
