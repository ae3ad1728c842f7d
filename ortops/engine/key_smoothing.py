"""The offset and the scale of each channel of an 8-bit KV cache's keys.

Some channels of a model's keys are far larger than the rest, or far from zero, whatever the text. They are
found by reading a fixed prompt of random tokens, so they depend on the model alone, and on no request.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortops.engine.model import Model
from ortops.engine.scoring import Scorer
from ortops.formats.fp8_cache import CACHE_SCALES, KEY_CACHE, KEY_OFFSET, KEY_SCALE
from ortops.formats.generation import CROSS, Settings

_TOKENS = 128  # one block
_PASSES = 2  # the first reads keys that are not smoothed yet, and so loses their small channels
_LEAST_SCALE, _MOST_SCALE = 2.0**-2, 2.0**6  # so that neither keys nor queries come near fp16's end


def smoothing_of(keys: Any, steps: Any, has_offset: bool) -> tuple[Any, Any]:
    """The offsets and the scales [heads, size] for keys [tokens, heads, size] that were rounded to `steps`.

    A scale is about the root of its channel's spread. The whole spread would suit queries that are small
    where keys are large, and none at all those that are large there too. It is a power of two, so that
    queries take it without rounding.
    """
    offset = keys.mean(0) * has_offset
    spread = np.sqrt(((keys - offset) ** 2 + steps**2 / 12).mean(0))
    exponent = np.log2(spread / np.median(spread, 1, keepdims=True)) / 2
    return offset, np.clip(2 ** np.round(exponent), _LEAST_SCALE, _MOST_SCALE)


def _fit(model: Model, scorer: Scorer, tokens: int) -> None:
    """To the keys that the scorer's first block holds."""
    device, smoothing = model.device, model.key_smoothing
    for layer in (name.removeprefix(KEY_SCALE) for name in smoothing if name.startswith(KEY_SCALE)):
        codes, scales = (
            device.read(scorer.caches[name + layer])[0, :tokens].astype(np.float64)
            for name in (KEY_CACHE, CACHE_SCALES)
        )
        kept = np.isfinite(scales[..., 0]).all(1)
        kept[0] = False  # the first token draws idle attention, and its keys are unlike the others
        if kept.sum() < 2:
            continue
        offsets = smoothing.get(KEY_OFFSET + layer)
        steps = scales[kept, :, :1] * device.read(smoothing[KEY_SCALE + layer])
        keys = codes[kept] * steps + (device.read(offsets) if offsets else 0)
        offset, scale = smoothing_of(keys, steps, bool(offsets))
        device.write(smoothing[KEY_SCALE + layer], scale)
        if offsets:
            device.write(offsets, offset)


def _read(model: Model, prompt: Sequence[int], outputs: Sequence[str], **inputs: Any) -> list[Any]:
    """Fits the model to the prompt, and gives the outputs of the last pass."""
    scorer = Scorer(model, [prompt], [1] if CROSS in model.caches else ())
    for name in model.caches.get(CROSS, ()):
        model.device.write(scorer.caches[name], np.zeros(scorer.caches[name].shape))
    for _ in range(_PASSES):
        results = scorer.step(0, len(prompt), [[]], outputs, **inputs)
        _fit(model, scorer, len(prompt))
    return results


def smooth_keys(model: Model, head: Model | None, settings: Settings) -> None:
    """Of a model and its draft head. The tokens lie all over the positions, as RoPE turns an offset."""
    draw, limit = random.Random(0).random, settings.max_length or _TOKENS
    count = min(_TOKENS, limit)
    prompt = [int(draw() * settings.vocab_size) for _ in range(count)]
    positions = [0, *(int((index + draw()) * limit / count) for index in range(1, count))]
    results = _read(model, prompt, ["logits", *["features"] * bool(head)], positions=positions)
    if head:
        inputs = {"positions": positions, "features": results[1], "hidden_rows": range(count)}
        _read(head, prompt[1:] + prompt[:1], ["hidden", "logits"], **inputs)
