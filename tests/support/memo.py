"""Shares slow results among tests."""

import functools
import hashlib

import torch
from torch.utils import _pytree as pytree

_MOST_BYTES, _MOST_RESULTS = 256 << 20, 500


def _fingerprint(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    content = value.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return value.dtype, value.shape, hashlib.sha1(content.numpy()).digest()


def seeded(function):
    """Neither the result nor the caller's next random numbers depend on which test asks first."""

    @functools.cache
    def remembered(*arguments, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return function(*arguments, **options)

    return remembered


def by_content(function):
    """For a float64 reference, as the backends of a test run in turn on the same seeded inputs.

    It gives a list of tensors, which no caller may write to. A GPU recomputes them.
    """
    results = {}

    @functools.wraps(function)
    def remembered(*arguments, **options):
        leaves, structure = pytree.tree_flatten((arguments, options))
        if any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in leaves):
            return function(*arguments, **options)
        key = repr(structure), *map(_fingerprint, leaves)
        if key not in results:
            size = sum(y.nbytes for result in results.values() for y in result)
            if size > _MOST_BYTES or len(results) > _MOST_RESULTS:
                results.clear()
            results[key] = function(*arguments, **options)
        return list(results[key])

    return remembered
