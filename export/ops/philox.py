"""Philox4x32-10 in plain torch, for the references. 32-bit words are held in int64."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(key: Tensor, counter: Sequence[Any]) -> list[Tensor]:
    """Four random words for a 64-bit key and four words of a counter, which all broadcast."""
    a, b, c, d = (word + 0 * key for word in counter)
    for step in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # an overflow leaves the bits right
        a = ((second >> 32) ^ b ^ (key + step * 0x9E3779B9)) & _WORD
        c = ((first >> 32) ^ d ^ ((key >> 32) + step * 0xBB67AE85)) & _WORD
        b, d = second & _WORD, first & _WORD
    return [a, b, c, d]
