"""All the cases."""

import contextlib
import os

from ortops import _C
from tests.plans.cards import CARDS
from tests.plans.cases import attention, decoding, gemms, rows
from tests.plans.cases.case import Case, Draw, Tensor
from tests.support.limits import LIMITS
from tests.support.nodes.examples import example, swept_seeds

_MAKERS = rows.MAKERS | gemms.MAKERS | attention.MAKERS | decoding.MAKERS
_LARGEST_MEMORY = max(card.memory_gib for card in CARDS) << 30
_ROUNDS = int(os.environ.get("ROUNDS", "1"))


def _count(op):
    """More where the plan has more choices."""
    has_many = op in gemms.MAKERS or any(family in op for family in ("Attention", "Norm", "Softmax"))
    return _ROUNDS * (3000 if has_many else 400)


def _fits_a_card(case):
    inputs = sum(x.nbytes for x in case.tensors)
    return inputs <= _LARGEST_MEMORY and inputs + sum(y.nbytes for y in case.outputs) <= _LARGEST_MEMORY


def _seeded(op):
    for d in map(Draw, range(_count(op))):
        yield Case(op, _MAKERS[op](d), unaligned=d.flip(0.1))


def _with_empty_axes(cases):
    """They could give a grid of no blocks."""
    for case in cases:
        for emptied in map(case.emptied, {size for x in case.tensors for size in x.shape}):
            with contextlib.suppress(ValueError):  # most ops take only some axes empty
                if _fits_a_card(emptied):
                    yield emptied


def _at_stated_limits():
    for limit, _, node_of in LIMITS.values():
        op, given = node_of(limit)
        yield Case(
            op, {name: Tensor(x[0], x[1:]) if isinstance(x, tuple) else x for name, x in given.items()}
        )


def all_cases():
    cases = list(_at_stated_limits())
    for op in _C.OPS:
        small = [Case.of_node(example(op, seed, small=True)) for seed in range(swept_seeds(op))]
        seeded = list(filter(_fits_a_card, _seeded(op)))
        cases += [*small, *seeded, *_with_empty_axes(small + seeded[: len(seeded) // 20])]
    return cases
