import itertools
import math

import pytest
import torch
import transformers as hf

from ortops.export import functional, reference
from tests.support.harness import each_backend, each_eager, each_float, each_kernel
from tests.support.runners import OpRunner
from tests.support.sampling_cases import assert_drawn, draw_inputs

SETTINGS = list(itertools.product([0, 0.7, 3], [0, 1, 40, 1500], [1, 0.9, 0.05]))  # temperature, top_k, top_p


def node(backend):
    return OpRunner(backend, "sample_tokens")


@each_backend
@each_float
def test_the_best_token_and_ties(backend, dtype):
    op = node(backend)
    for vocabulary in (1, 7, 1000, 50257, 262144):
        logits = torch.randn(5, vocabulary).to(dtype)
        logits[1], logits[2, -1], logits[3, vocabulary // 2 :] = -3, 9, 8
        assert op({"logits": logits})[0].tolist() == logits.argmax(1).tolist()


@each_backend
@each_float
def test_draws(backend, dtype):
    op = node(backend)
    for vocabulary in (1, 50, 2999, 9001 if op.form == "body" else 50257):
        inputs = draw_inputs((4 * torch.randn(len(SETTINGS), vocabulary) - 3).to(dtype), SETTINGS)
        inputs["logits"][::2, 1::3] = -math.inf
        assert_drawn(inputs, op(inputs)[0])


@each_backend
@each_float
def test_min_p(backend, dtype):
    op = node(backend)
    inputs = draw_inputs((4 * torch.randn(len(SETTINGS), 2999) - 3).to(dtype), SETTINGS)
    inputs["logits"][::2, 1::3] = -math.inf
    assert torch.equal(op(inputs | {"min_p": torch.zeros(1)})[0], op(inputs)[0])
    inputs["min_p"] = torch.tensor([0.3, 1, 0.02, 0, 1e-30]).repeat(8)[: len(SETTINGS)]
    assert_drawn(inputs, op(inputs)[0])


@each_eager
def test_the_ends_of_the_ranges(backend):
    logits = torch.randn(6, 128256).half()
    logits[:, :9] = logits[:, -9:] = -math.inf
    inputs = draw_inputs(
        logits, [(1, 0, 1), (1, 0, 1), (1e-40, 0, 1), (1e38, 2**31 - 1, 1), (1, 0, 1e-30), (1, 128250, 0.999)]
    )
    inputs["uniform"][:2] = torch.tensor([0, 1 - 2**-24])
    inputs["logits"][2:5, 77] = 12
    (tokens,) = node(backend)(inputs)
    assert tokens[[0, 1, 2, 4]].tolist() == [9, 128246, 77, 77]
    assert_drawn(inputs, tokens)


@each_backend
@pytest.mark.parametrize("min_p", [0, 0.4])
def test_draws_follow_the_distribution_of_hugging_faces_filters(backend, min_p):
    logits, count = 2 * torch.randn(1, 30), 4000
    filters = [hf.TemperatureLogitsWarper(1.3), hf.TopKLogitsWarper(12), hf.TopPLogitsWarper(0.8)]
    expected = hf.LogitsProcessorList([*filters, hf.MinPLogitsWarper(min_p)])(None, logits).softmax(1)[0]
    inputs = draw_inputs(logits.repeat(count, 1), [(1.3, 12, 0.8)])
    inputs["uniform"] = (torch.arange(count) + 0.5) / count
    (tokens,) = node(backend)(inputs | {"min_p": torch.tensor(min_p).float()})
    assert ((tokens.bincount(minlength=30) - count * expected).abs() <= 1).all()


@each_backend
def test_logits_that_are_not_finite_give_minus_one(backend):
    logits = torch.randn(4, 3000)
    logits[0, 2999], logits[1, 5], logits[2], logits[3, 1:] = math.nan, math.inf, -math.inf, -math.inf
    for inputs in ({"logits": logits}, draw_inputs(logits, [(1, 5, 0.5)])):
        assert (
            node(backend)(inputs)[0].tolist() == reference.sample_tokens(**inputs).tolist() == [-1, -1, -1, 0]
        )


@each_kernel
def test_no_rows(backend):
    assert node(backend)({"logits": torch.ones(0, 9)})[0].shape == (0,)


@each_eager
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("uniform", 1),
        ("uniform", math.nan),
        ("temperature", -1),
        ("top_k", -1),
        ("top_p", 0),
        ("top_p", 2),
        ("min_p", -0.1),
        ("min_p", 1.5),
    ],
)
def test_wrong_settings(backend, name, value):
    inputs = draw_inputs(torch.eye(2, 9), [(1, 1, 1)] * 2) | {"min_p": torch.zeros(2)}
    inputs[name][1] = value
    if backend == "eager-cpu":
        with pytest.raises(ValueError, match=rf"SampleTokens: {name} is .* \(in row 1\)"):
            node(backend)(inputs)
    else:
        assert node(backend)(inputs)[0].tolist() == [0, -1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.ones(9)}, r"logits has shape \[9\], expected \[rows, vocabulary\]"),
        ({"logits": torch.ones(2, 0)}, "expected a vocabulary of 1 to"),
        ({"temperature": 1.0}, "temperature needs uniform"),
        ({"min_p": 0.1}, "min_p needs uniform"),
        ({"uniform": torch.zeros(1)}, r"uniform has shape \[1\], expected \[2\]"),
        ({"uniform": torch.zeros(2), "top_p": torch.ones(3)}, "top_p has shape"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        functional.sample_tokens(**{"logits": torch.ones(2, 9)} | arguments)
