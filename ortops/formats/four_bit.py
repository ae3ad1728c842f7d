"""How WeightOnlyLinear and MoE store 4-bit codes: eight in an int32, in the order that their kernels read.

A row is padded to whole packs of 32 columns. Column 32p + 8i + 2t + h is in word 4p + t, at bit 4i + 16h.
"""

import numpy as np
from numpy.typing import NDArray

PACK_CODES = 32
PACK_WORDS = 4
GROUP_SIZES = (32, 64, 128)
MIDDLE_ZERO_POINT = 8  # of int4 codes without their own
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def words_for(columns: int) -> int:
    return -(-columns // PACK_CODES) * PACK_WORDS


def check_words(shape: tuple[int, ...], columns: int) -> None:
    if columns < 0 or shape[-1:] != (words_for(columns),):
        raise ValueError(
            f"words has shape {shape}, expected [..., {words_for(columns)}] for {columns} columns"
        )


def pack(codes: NDArray[np.uint8]) -> NDArray[np.int32]:
    """From [..., K] codes of 0 to 15, to [..., 4 * ceil(K / 32)] words."""
    if codes.dtype != np.uint8 or codes.ndim == 0 or codes.max(initial=0) > 15:
        raise ValueError(f"codes is {codes.dtype} {codes.shape}, expected uint8 [..., K] of 0 to 15")
    *rows, columns = codes.shape
    padded = np.pad(codes, [(0, 0)] * len(rows) + [(0, -columns % PACK_CODES)])
    nibbles = padded.reshape(-1, 2, 2, 4, 2)  # [p, i // 2, i % 2, t, h]
    pairs = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).transpose(0, 2, 3, 1)  # [p, t, h, i // 2]
    return pairs.reshape(-1).view("<i4").reshape(*rows, words_for(columns))


def unpack(words: NDArray[np.int32], columns: int) -> NDArray[np.uint8]:
    """The inverse of `pack`, where K is `columns`."""
    if words.dtype != np.int32:
        raise ValueError(f"words is {words.dtype}, expected int32")
    check_words(words.shape, columns)
    pairs = np.ascontiguousarray(words).reshape(-1).view(np.uint8).reshape(-1, 4, 2, 2).transpose(0, 3, 1, 2)
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=2)
    return nibbles.reshape(*words.shape[:-1], words.shape[-1] * 8)[..., :columns]
