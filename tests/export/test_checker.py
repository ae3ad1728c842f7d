"""The checker's measure, and the lengths that it asks for."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from ortops import ParityError
from ortops.export.verify.validity import CheckedIndices
from ortops.report import Report
from ortops.verify import lengths
from ortops.verify.difference import relative_error
from ortops.verify.parity import Checker

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.standard_normal(shape)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def compare(actual, expected, dtype="bfloat16", ops=(), kind="usual", **options):
    report = Report(Path())
    report.standard.update(ops)
    Checker(report, "the source", [dtype], **options).compare("x", {"y": actual}, {"y": expected}, kind=kind)
    return report.errors["y"]


def changed(x, index, value):
    x = x.copy()
    x[index] = value
    return x


LOGITS, STATES, PAIRS = 4 * noise(2, 40, 500) - 100, noise(2, 300, 64), 3 * noise(50, 2) + 100
OUTLIER, SINK = changed(STATES, (..., 7), 500), changed(STATES, (..., 0, slice(None)), 900 * noise(64))
FILLED = changed(STATES, (..., slice(8)), -1e9)
# An output and a wrong form of it, which one norm over all of it lets through in bf16.
HIDDEN = {
    "shuffled under an offset": (LOGITS, RNG.permuted(LOGITS, axis=-1)),
    "two columns swapped": (PAIRS, PAIRS[:, ::-1]),
    "one column, in another order": (PAIRS[:, :1], PAIRS[::-1, :1]),
    "one axis, in another order": (PAIRS[:, 0], PAIRS[::-1, 0]),
    "one wrong row": (STATES, changed(STATES, (1, 299), noise(64))),
    "one wrong row under an offset": (LOGITS, changed(LOGITS, (1, 39), -100)),
    "one row of zeros": (STATES, changed(STATES, (0, 7), 0)),
    "one shifted row": (STATES, changed(STATES, (0, 7), STATES[0, 7] + 1)),
    "beside an outlier channel": (OUTLIER, changed(noise(2, 300, 64), (..., 7), 500)),
    "beside an outlier row": (SINK, changed(SINK, (..., slice(200, None), slice(None)), 0)),
    "beside masked logits": (FILLED, changed(noise(2, 300, 64), (..., slice(8)), -1e9)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_what_one_norm_hides(name):
    right, wrong = HIDDEN[name]
    assert relative_error(wrong, right) < 8e-2
    with pytest.raises(ParityError, match="the export's y differs from the source's by"):
        compare(wrong, right)
    assert compare(rounded(right), right) < 2e-2


def test_a_quantised_export_is_centred_too():
    with pytest.raises(ParityError, match="without its common offset"):
        compare(*HIDDEN["shuffled under an offset"], dtype="float16", quantised=True)


def test_the_error_names_the_row():
    with pytest.raises(ParityError, match=r"most of all in row \[1, 299\]"):
        compare(*HIDDEN["one wrong row"][::-1])


def softmax(x):
    return torch.from_numpy(x).softmax(-1).numpy()


ROUNDED = {
    "two logits that are nearly equal": (np.array([[0.50, 0.52]]), np.array([[0.52, 0.50]])),
    "a flat distribution": (softmax(STATES / 500), rounded(softmax(STATES / 500))),
    "a peaked distribution": (softmax(9 * STATES), softmax(9 * STATES + 0.05 * noise(2, 300, 64))),
    "rows that are zero in theory": (changed(STATES, 0, 1e-9), changed(STATES, 0, 1e-3)),
    "the lowest number of each dtype": (changed(STATES, 0, -3.4e38), changed(STATES, 0, -65504)),
    "infinities": (changed(STATES, 0, -np.inf),) * 2,
    "nothing": (noise(0, 4),) * 2,
    "a number": (np.float32(3), np.float32(3.01)),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_passes(name):
    assert compare(*ROUNDED[name][::-1]) < 4e-2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_number_that_is_not_finite(value):
    for pair in ((changed(STATES, (1, 2, 3), value), STATES), (STATES, changed(STATES, (1, 2, 3), value))):
        with pytest.raises(ParityError, match="NaN or infinity"):
            compare(*pair, ops=["TopK"], kind="long", tolerance=10)


def test_a_near_tie_may_fall_the_other_way_only_in_16_bits():
    flipped = changed(STATES, (0, slice(12)), noise(12, 64))
    assert compare(flipped, STATES, ops=["TopK"], kind="long") == 0
    for wrong, options in [
        (flipped, {"ops": ["TopK"], "kind": "usual"}),
        (flipped, {"ops": ["TopK"], "kind": "long", "dtype": "float32"}),
        (changed(STATES, (0, slice(200, None)), 0), {"ops": ["TopK"], "kind": "long"}),
    ]:
        with pytest.raises(ParityError):
            compare(wrong, STATES, **options)


def test_a_tight_tolerance_holds_at_the_users_own_sizes():
    assert compare(STATES * 1.0001, STATES, "float32", kind="long", tolerance=1e-5) < 1.1e-4
    for factor, kind in ((1.0001, "usual"), (1.002, "long")):
        with pytest.raises(ParityError):
            compare(STATES * factor, STATES, "float32", kind=kind, tolerance=1e-5)


def test_other_outputs_than_tensors_of_numbers():
    assert compare([{"a": 0.25, "b": 0.75}], [{"b": 0.75, "a": 0.25}]) == 0
    for actual, expected in [([{"a": 1.0}], [{"b": 1.0}]), (np.array(["a"]), np.array(["b"])), ([], [PAIRS])]:
        with pytest.raises(ParityError):
            compare(actual, expected)
    with pytest.raises(ParityError, match=r"its shape is \[2, 50\], not \[50, 2\]"):
        compare(PAIRS.T, PAIRS)


@pytest.mark.parametrize(
    ("thresholds", "limit", "work", "length", "missed"),
    [
        ([], None, 1e9, 300, None),
        ([128], 512, 1e9, 512, None),
        ([9, 4096], 32768, 1e9, 5120, None),
        ([4096], 4096, 1e9, 300, None),
        ([4096], None, 420, 4104, None),
        ([1000, 4096], None, 300, 1250, 4096),
        ([50_000], None, 1e9, 300, 50_000),
    ],
)
def test_the_long_length(thresholds, limit, work, length, missed):
    report = Report(Path())
    assert lengths.long_length(thresholds, limit, lambda size: (size, size), work, report) == length
    assert (f"unchecked sizes past {missed}," in str(report)) if missed else not report.unchecked


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: torch.nn.functional.embedding(ids, table),
        lambda table, ids: table[ids],
        lambda table, ids: table.T[:, ids],
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: table.gather(0, ids[:, None]),
        lambda table, ids: table.index_put((ids,), table[0]),
    ],
)
def test_an_index_is_checked_before_a_kernel_reads_it(look_up):
    table = torch.randn(5, 3)
    expected = look_up(table, torch.arange(5))
    with CheckedIndices():
        assert torch.equal(look_up(table, torch.arange(5)), expected)
        with pytest.raises(IndexError, match="has an index outside its axis of 5"):
            look_up(table, torch.arange(6))
