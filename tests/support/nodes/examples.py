"""A valid node of each op, by seed. The sizes lie on both sides of the kernels' choices."""

import functools

import numpy as np

from ortops import _C
from tests.support.nodes import attention, moe, rows, trees, weight_only
from tests.support.nodes.draw import Draw
from tests.support.nodes.node import Node

_MAKERS = rows.MAKERS | attention.MAKERS | trees.MAKERS | moe.MAKERS | weight_only.MAKERS
OPS = list(_C.OPS)


def swept_seeds(op):
    """How many of an op's examples run under a sanitizer."""
    return 3 * len(moe.LAYOUTS) if op == "MoE" else 24


def example(op, seed, small=False):
    """A maker gives inputs and attributes together, with None for those that are left out."""
    given = {name: value for name, value in _MAKERS[op](Draw(seed, small)).items() if value is not None}
    inputs = {e.name: np.array(given.pop(e.name), order="C") for e in _C.OPS[op].inputs if e.name in given}
    assert given.keys() <= {known.name for known in _C.OPS[op].attributes}
    return Node(op, inputs, given)


@functools.cache
def middling_example(op):
    """In fp16, and large enough for its kernels to overlap another run's."""

    def size(node):
        tensors = node.inputs.values()
        total = sum(x.nbytes for x in tensors)
        return total * (total < 2**20 and all(x.shape[-1:] <= (1100,) for x in tensors))

    return max((example(op, seed, small=seed == 1) for seed in range(1, 40, 3)), key=size)
