"""How long the check's longest inputs are."""

from collections.abc import Callable, Iterable, Iterator

from ortops.report import Report

USUAL = 300  # past T5's 128 distances, and past two tiles of any kernel
LONGEST = 10_240  # past a window of 8192
MOST_ELEMENTS = 2**30  # of one tensor

_NEAR_LIMIT = 512  # a model that ends by here is run to its end

# Multiply-adds. To pass a threshold is worth ten times these.
_WORK = {"cpu": 5e10, "gpu": 1e14, "gpu, with the source on a cpu": 1e12}


def work_limit(report: Report, source_on_gpu: bool) -> float:
    if "CUDA" not in str(report.checked_on):
        return _WORK["cpu"]
    return _WORK["gpu" if source_on_gpu else "gpu, with the source on a cpu"]


def _past(threshold: int) -> int:
    """Far enough that a good part of a row's keys lie beyond it."""
    return threshold + max(threshold // 4, 8)


def long_length(
    thresholds: Iterable[int],
    limit: int | None,
    cost: Callable[[int], tuple[float, float]],
    most_work: float,
    report: Report,
) -> int:
    """Past each size at which a model may behave differently, and within its own `limit`.

    `cost` gives the multiply-adds for a length, and the elements of the largest tensor. The report is told of
    a threshold that is out of reach.
    """

    def fits(length: int, work: float) -> bool:
        needed, elements = cost(length)
        return length <= LONGEST and needed <= work and elements <= MOST_ELEMENTS

    length = limit if limit and limit <= _NEAR_LIMIT else USUAL
    while length > 1 and not fits(length, most_work):
        length = length * 3 // 4
    for threshold in sorted(x for x in set(thresholds) if limit is None or x < limit):
        tried = [min(x, limit or x) for x in (_past(threshold), threshold + 8)]
        length = max(length, next((x for x in tried if fits(x, 10 * most_work)), 0))
        if length <= threshold:
            note = f"sizes past {threshold}, where the model may behave differently: they cost too much here"
            report.unchecked += [note] * (note not in report.unchecked)
            break
    return length


def shorter(length: int) -> Iterator[int]:
    """It, and then what to try if the source cannot run that: tables of positions end at powers of two."""
    yield length
    yield from (2**power for power in reversed(range(4, (length - 1).bit_length())))
