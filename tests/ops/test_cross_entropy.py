import math
import re

import pytest
import torch

from ortops.export import functional, reference
from tests.support import gradient_cases
from tests.support.harness import each_backend, each_device, each_eager, each_float, unaligned
from tests.support.runners import GradientRunner, OpRunner

SHAPES = [(5, 2), (3, 7, 33), (9, 1), (6, 1000), (3, 50257), (8,), (0, 4)]


def inputs_of(shape, dtype, ignore_index=-100):
    labels = torch.randint(shape[-1], shape[:-1])
    ignored = torch.arange(labels.numel()).view(labels.shape) % 4 == 2
    return {"logits": (5 * torch.randn(shape)).to(dtype), "labels": labels.masked_fill(ignored, ignore_index)}


def exact(inputs, **options):
    return reference.cross_entropy(inputs["logits"].double(), inputs["labels"], **options)


def assert_gradient(found, inputs, upstream, **options):
    wide = inputs | {"logits": inputs["logits"].double()}
    wanted = gradient_cases.gradients_of(reference.cross_entropy, wide, upstream, **options)["logits"]
    assert found.dtype == inputs["logits"].dtype
    rounding = torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.cpu().double(), wanted, rtol=rounding + 4e-6, atol=1e-6)


@each_backend
@each_float
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "ignore_index": 1}], ids=["plain", "smooth"]
)
def test_losses(backend, dtype, options):
    runner = OpRunner(backend, "cross_entropy", reduction="none", **options)
    for shape in SHAPES:
        inputs = inputs_of(shape, dtype, options.get("ignore_index", -100))
        (found,) = runner(inputs)
        assert found.dtype == torch.float32
        wanted = exact(inputs, reduction="none", **options)
        torch.testing.assert_close(found.double(), wanted, rtol=runner.slack * 2e-6, atol=runner.slack * 1e-6)


@each_eager
@each_float
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_gradients(backend, dtype, reduction, label_smoothing):
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    for shape in SHAPES[:-1]:
        inputs = inputs_of(shape, dtype)
        runner = GradientRunner(backend, "cross_entropy", inputs, **options)
        upstream = runner.upstream_for(inputs)
        assert_gradient(runner(inputs, upstream)["logits"], inputs, upstream, **options)
        (loss,) = OpRunner(backend, "cross_entropy", **options)(inputs)
        torch.testing.assert_close(loss.double(), exact(inputs, **options), rtol=2e-6, atol=1e-6)


@each_eager
def test_huge_hidden_and_ignored_logits(backend):
    inputs = inputs_of((4, 300), torch.float32) | {"labels": torch.tensor([3, 299, -100, 0])}
    inputs["logits"][0] += 1e6
    inputs["logits"][1, :290] = -math.inf
    inputs["logits"][3, 0] = 60  # a loss near 0
    spoilt = inputs | {"logits": inputs["logits"].index_fill(0, torch.tensor(2), math.nan)}
    (found,) = OpRunner(backend, "cross_entropy", reduction="none")(spoilt)
    torch.testing.assert_close(found.double(), exact(inputs, reduction="none"), rtol=2e-6, atol=1e-7)
    gradient = GradientRunner(backend, "cross_entropy", spoilt, reduction="none")(spoilt, [torch.ones(4)])
    assert_gradient(gradient["logits"], inputs, [torch.ones(4)], reduction="none")


@each_device
def test_an_unaligned_view(device):
    inputs = inputs_of((5, 77), torch.float16)
    moved = {"logits": unaligned(inputs["logits"].to(device)), "labels": inputs["labels"].to(device)}
    found = gradient_cases.gradients_of(functional.cross_entropy, moved, [torch.tensor(1.0)])
    assert_gradient(found["logits"], inputs, [torch.tensor(1.0)])


@each_device
@pytest.mark.parametrize("label", [-1, 4, 2**40])
def test_a_label_that_is_no_class(device, label):
    logits, labels = (
        torch.randn(2, 4, device=device, requires_grad=True),
        torch.tensor([1, label], device=device),
    )
    if device == "cpu":
        with pytest.raises(ValueError, match=f"CrossEntropy: labels holds {label}, expected 0 to 3 or the"):
            functional.cross_entropy(logits, labels)
        return
    losses = functional.cross_entropy(logits, labels, reduction="none")
    losses.sum().backward()
    assert losses.isnan().tolist() == logits.grad.isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.zeros(3).long()}, "labels has shape [3], expected [2]"),
        ({"labels": torch.zeros(2)}, "labels has dtype float32, expected int64"),
        ({"logits": torch.zeros(2, 0)}, "logits has shape [2, 0], expected at least one class"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5, expected 0 to 1"),
        ({"reduction": "max"}, "reduction is 'max', expected one of"),
    ],
)
def test_wrong_calls(changes, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(f"CrossEntropy: {message}")):
        functional.cross_entropy(**inputs_of((2, 4), torch.float32) | changes)
