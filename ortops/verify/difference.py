"""How far an output is from its source's, in the ways that one norm over all of it would hide."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

ROW_ROOM = 4  # one row may be this many times as far off as a whole output
HIDING = -9984.0  # -10000 in bf16. A score or a logit up to this only hides its key or token.

_BLOCK = 2**20  # elements at a time
_FEW_COLUMNS = 16
_SPARED = 0.1  # of the rows


class Difference(NamedTuple):
    error: float
    where: str = ""


def relative_error(actual: Any, expected: Any, floor: float = 0.0) -> float:
    """|actual - expected| / |expected| in the 2-norm. Infinities and NaNs must agree.

    `expected` counts as at least as large as an array that is filled with `floor`.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return math.inf
    least = max(floor * math.sqrt(expected.size), 1e-30)
    error = np.linalg.norm(actual[finite] - expected[finite]) / max(
        float(np.linalg.norm(expected[finite])), least
    )
    return math.inf if math.isnan(error) else float(error)


def _blocks(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """Of [rows, columns], in fp64."""
    step = max(_BLOCK // expected.shape[1], 1)
    for first in range(0, len(expected), step):
        ours, theirs = (x[first : first + step].astype(np.float64) for x in (actual, expected))
        if theirs.min() < -1e38:  # a fill with the lowest number, which depends on the dtype
            ours = np.where((theirs < -1e38) & np.isfinite(theirs) & (ours <= -65504), theirs, ours)
        yield ours, theirs


def _norms(rows: Any) -> Any:
    return np.sqrt(np.einsum("rc,rc->r", rows, rows))


def _rms(values: Any) -> float:
    return math.sqrt(np.mean(np.square(values)))


def _damping(expected: Any) -> Any:
    """For each column, a factor that brings the few outlier channels down to the others."""
    sample = expected[:: max(expected.size // _BLOCK, 1)].astype(np.float64)
    sample[~np.isfinite(sample) | (sample <= HIDING)] = 0
    # Of probabilities, the few large ones are all that counts.
    if sample.shape[1] < _FEW_COLUMNS or sample.min() >= 0:
        return 1.0
    sizes = _norms(sample.T) + 1e-300
    return np.clip(4 * np.quantile(sizes, 63 / 64, method="lower") / sizes, 1 / 64, 1)


class _Rows(NamedTuple):
    """Norms, one for each row."""

    error: Any
    size: Any
    centred_error: Any  # these three are without outlier channels and fills
    centred_size: Any
    uncentred_size: Any


def _measured(actual: Any, expected: Any) -> _Rows | None:
    """None if the infinities and NaNs disagree."""
    damping, parts = _damping(expected), []
    for ours, theirs in _blocks(actual, expected):
        finite = np.isfinite(theirs)
        if not (finite.all() and np.isfinite(ours).all()):
            odd = ~(finite & np.isfinite(ours))
            if not np.array_equal(ours[odd], theirs[odd], equal_nan=True):
                return None
            ours[odd] = theirs[odd] = 0
        error, counts = ours - theirs, finite & (theirs > HIDING)
        pair = [x * damping * counts for x in (error, theirs)]
        axis = 1 if theirs.shape[1] > 1 else 0  # a lone column's offset is common to its rows
        count = np.maximum(counts.sum(axis, keepdims=True), 1)
        centred = [(x - x.sum(axis, keepdims=True) / count) * counts for x in pair]
        parts.append([_norms(x) for x in (error, theirs, *centred, pair[1])])
    return _Rows(*map(np.concatenate, zip(*parts, strict=True)))


def _by_row(errors: Any, sizes: Any) -> Any:
    """A small row is held to a usual one's size, even where most rows are small."""
    usual = max(np.median(sizes), np.quantile(sizes, 0.9, method="lower") / 8, _rms(sizes) / 64)
    return errors / np.maximum(sizes, usual)


def difference(
    actual: Any, expected: Any, offset_share: float, floor: float = 0.0, jumps: bool = False
) -> tuple[Difference, Difference]:
    """The relative error of the whole, and the worst of the finer ones. A row is along the last axis.

    The finer ones are of each row, and of the rows without their means and without outlier channels. Rounding
    grows with what is taken off, so `offset_share` of a row's size always counts. `floor` is as in
    `relative_error`. If rounding can make a row jump, as a top-k does, the worst rows are not among them.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return (Difference(math.inf, f"its shape is {list(actual.shape)}, not {list(expected.shape)}"),) * 2
    if not expected.size:
        return (Difference(0.0),) * 2
    is_float = "float" in expected.dtype.name
    *leading, columns = expected.shape if expected.ndim > 1 and is_float else (*expected.shape, 1)
    rows = _measured(actual.reshape(-1, columns), expected.reshape(-1, columns))
    if rows is None:
        return (Difference(math.inf, "NaN or infinity, as after an overflow"),) * 2

    least = max(floor * math.sqrt(columns), 1e-30)
    whole = Difference(_rms(rows.error) / max(_rms(rows.size), least))
    row_share = offset_share / 2  # over many columns, that rounding is much the same in every row
    if columns < _FEW_COLUMNS:  # which may be close by chance. A logit's own unit is 1.
        offset_share = row_share = max(offset_share, 1 / 8)
        least = max(least, min(_rms(rows.uncentred_size), math.sqrt(columns)))
    spread, row_spread = (
        np.maximum(np.maximum(rows.centred_size, share * rows.uncentred_size), least)
        for share in (offset_share, row_share)
    )
    size = np.maximum(rows.size, least)
    # A row's offset is less stable than the rest of it, and means nothing in logits.
    by_row = np.maximum(_by_row(rows.error, size) / 2, _by_row(rows.centred_error, row_spread))
    kept = np.argsort(by_row)[: len(by_row) - math.ceil(_SPARED * (len(by_row) - 1)) * jumps]
    index = [int(i) for i in np.unravel_index(kept[-1], leading)]
    finer = [
        Difference(_rms(rows.error[kept]) / _rms(size)),
        Difference(
            _rms(rows.centred_error[kept]) / _rms(spread), "without its common offset and outlier channels"
        ),
        Difference(float(by_row[kept[-1]]) / ROW_ROOM, f"most of all in row {index}"),
    ]
    return whole, max(finer if is_float else finer[:1], key=lambda found: found.error)
