"""`ortops.formats.four_bit` for torch tensors, on any device."""

import torch
from torch import Tensor

from ortops.formats.four_bit import PACK_CODES, check_words, words_for


def pack_4bit(codes: Tensor) -> Tensor:
    """From uint8 [..., K] codes of 0 to 15, to the int32 [..., 4 * ceil(K / 32)] words of a 4-bit weight."""
    if codes.dtype != torch.uint8 or codes.ndim == 0:
        raise ValueError(f"codes is {codes.dtype} {tuple(codes.shape)}, expected uint8 [..., K]")
    if codes.numel() and not codes.is_meta and codes.max() > 15:
        raise ValueError(f"codes holds {codes.max()}, expected 0 to 15")
    *rows, columns = codes.shape
    nibbles = torch.nn.functional.pad(codes, (0, -columns % PACK_CODES)).reshape(-1, 2, 2, 4, 2)
    pairs = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).permute(0, 2, 3, 1)  # [p, t, h, i // 2]
    return pairs.reshape(-1).view(torch.int32).reshape(*rows, words_for(columns))


def unpack_4bit(words: Tensor, columns: int) -> Tensor:
    """The inverse of `pack_4bit`, where K is `columns`."""
    if words.dtype != torch.int32:
        raise ValueError(f"words is {words.dtype}, expected torch.int32")
    check_words(tuple(words.shape), columns)
    pairs = words.contiguous().reshape(-1).view(torch.uint8).reshape(-1, 4, 2, 2).permute(0, 3, 1, 2)
    nibbles = torch.stack([pairs & 15, pairs >> 4], dim=2)  # [p, i // 2, i % 2, t, h]
    return nibbles.reshape(*words.shape[:-1], words.shape[-1] * 8)[..., :columns]
