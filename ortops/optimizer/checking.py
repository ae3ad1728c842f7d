"""Runs an optimised file and its source, for the checker."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ortops import _C
from ortops.optimizer.exact_source import open_source
from ortops.optimizer.examples import Examples, Feed
from ortops.optimizer.padding import Padding
from ortops.report import Report
from ortops.runtime.session import InferenceSession, quiet_options, set_weights_folder
from ortops.verify import parity
from ortops.verify.parity import Checker, Kind, Outputs, ParityError

_ROUNDING = "a model that rounds its activations magnifies the least change, so start from its float form"


class _Case(NamedTuple):
    feed: Feed
    expected: Outputs
    kind: Kind
    made_up: bool


def _results(session: InferenceSession, feed: Feed) -> Outputs:
    return dict(zip((entry.name for entry in session.get_outputs()), session.run(None, feed), strict=True))


def _has_nan(outputs: Outputs) -> bool:
    return any(isinstance(y, np.ndarray) and (y != y).any() for y in outputs.values())


def _of_source(
    session: InferenceSession, source: Path, examples: Examples, pads_left: bool, report: Report
) -> list[_Case]:
    """A made-up size may be past a limit of the source's own, and made-up values outside what it takes."""
    cases, failures = [_Case(feed, _results(session, feed), "usual", False) for feed in examples.given], []
    for kind, feeds in examples.for_check(report, pads_left):
        for feed in feeds:
            try:
                cases.append(_Case(feed, _results(session, feed), kind, True))
                break
            except Exception as failure:  # ORT's errors share no narrower base
                failures.append(failure)
    if not cases:
        raise ValueError(f"{source} runs on no input of the check, so give examples: {failures[0]}")
    return [case for case in cases if not (case.made_up and _has_nan(case.expected))] or cases


def _has_blind_query(written: Path, provider: str, feed: Feed) -> bool:
    """Our Attention gives zeros to a query that sees no key."""
    model = onnx.load(written, load_external_data=False)
    names = [x.output[0] for x in model.graph.node if (x.domain, x.op_type) == (_C.DOMAIN, "Attention")]
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(x) for x in names if x not in known)
    options = quiet_options()
    set_weights_folder(options, written.absolute().parent)
    session = InferenceSession(model.SerializeToString(), [provider], sess_options=options)
    return bool(names) and any((y == 0).all(-1).any() for y in session.run(names, feed))


def check_against(
    source: Path,
    written: Path,
    provider: str,
    examples: Examples,
    dtypes: Iterable[object],
    tolerance: float | None,
    padding: Padding | None,
    replaced: Collection[str],
    report: Report,
) -> None:
    """Results at `padding` count, unless the file packs its tokens, or some query sees no key.

    `replaced` is for `open_source`.
    """
    report.checked_on = provider
    advice = _ROUNDING * any("Quantize" in op for op in report.standard)
    checker = Checker(report, "the source", dtypes, tolerance, advice=advice)
    is_packed = "PackTokens" in report.fused
    pads_left = padding is not None and not is_packed  # which tries the proof that zeros go unread
    # One model is in memory at a time.
    cases = _of_source(open_source(source, provider, replaced), source, examples, pads_left, report)
    with checker.running("opening"):
        session = InferenceSession(written, [provider])

    def compare(feed: Feed, actual: Outputs, expected: Outputs, kind: Kind) -> None:
        inputs, length = parity.shapes_of(feed.values()), examples.longest_axis(feed)
        checker.compare(inputs, actual, expected, kind=kind, length=length)

    def cleared(feed: Feed, outputs: Outputs) -> Outputs:
        return padding.cleared(outputs, feed) if padding else outputs

    unspecified = []
    for feed, expected, kind, made_up in cases:
        with checker.running(parity.shapes_of(feed.values())):
            actual = _results(session, feed)
        if is_packed:
            actual, expected = cleared(feed, actual), cleared(feed, expected)
        try:
            compare(feed, actual, expected, kind)
        except ParityError as error:
            if not examples.has_masks or not _has_blind_query(written, provider, feed):
                raise
            if padding or not made_up:
                compare(feed, cleared(feed, actual), cleared(feed, expected), kind)
            else:
                unspecified.append(error)
    if not report.checked_examples:
        raise unspecified[0]
