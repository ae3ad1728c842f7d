"""Holds an optimised file to its source."""

from pathlib import Path
from typing import Any

import numpy as np

from ortops.optimizer.examples import Examples, Feed
from ortops.optimizer.padding import Padding
from ortops.optimizer.probing import as_written
from ortops.parity import ParityError, relative_error
from ortops.report import Report
from ortops.session import InferenceSession

_ROUNDING = ". A model that rounds its activations magnifies the least change: start from its float form"


def _results(session: InferenceSession, feed: Feed) -> dict[str, Any]:
    return dict(zip((entry.name for entry in session.get_outputs()), session.run(None, feed), strict=True))


def _error(actual: Any, expected: Any) -> float:
    """An output may also be a sequence, a map or strings."""
    if isinstance(expected, dict):
        return _error([actual.get(key, np.nan) for key in expected], list(expected.values()))
    if isinstance(expected, list):
        return max(map(_error, actual, expected), default=0.0) if len(actual) == len(expected) else np.inf
    if np.asarray(expected).dtype.kind in "OUS":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    return relative_error(actual, expected)


def _of_source(
    source: Path, session: InferenceSession, examples: Examples
) -> list[tuple[Feed, dict[str, Any]]]:
    """A made-up size may be past a limit of the source's own."""
    cases, failures = [], []
    for feed in examples.for_check():
        try:
            cases.append((feed, _results(session, feed)))
        except Exception as failure:  # ORT's errors share no narrower base
            failures.append(failure)
    if not cases:
        raise ValueError(f"{source} runs on no input of the check, so give examples: {failures[0]}")
    return cases


def check_against(
    source: Path,
    written: Path,
    provider: str,
    examples: Examples,
    tolerance: float,
    padding: Padding | None,
    report: Report,
) -> None:
    report.checked_on = provider
    session = InferenceSession(source, [provider], sess_options=as_written())
    cases = _of_source(source, session, examples)
    del session  # one model in memory at a time
    try:
        session = InferenceSession(written, [provider])
        all_actual = [_results(session, feed) for feed, _ in cases]
    except Exception as failure:
        raise ParityError(f"the optimised model fails, and nothing was written: {failure}") from failure

    advice = _ROUNDING * any("Quantize" in op for op in report.standard)
    for (feed, expected), actual in zip(cases, all_actual, strict=True):
        report.checked_examples += 1
        for name in expected:
            error = _error(
                *(padding.cleared(name, x[name], feed) if padding else x[name] for x in (actual, expected))
            )
            if error > tolerance:
                raise ParityError(
                    f"the optimised model's {name} differs from the source's by {error:.2g} (relative) on "
                    f"inputs of the shapes {[list(x.shape) for x in feed.values()]}, and the tolerance is "
                    f"{tolerance:g}; nothing was written{advice}"
                )
            report.errors[name] = max(error, report.errors.get(name, 0.0))
