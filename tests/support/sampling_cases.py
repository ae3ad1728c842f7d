"""SampleTokens' inputs and check, for the tests and the benchmarks alike."""

import torch

from ortops.export.ops.sampling import sampling_probabilities


def draw_inputs(logits, settings):
    temperature, top_k, top_p = zip(*settings, strict=True)
    inputs = {"logits": logits, "uniform": torch.rand(len(logits)), "top_k": torch.tensor(top_k).int()}
    return inputs | {"temperature": torch.tensor(temperature).float(), "top_p": torch.tensor(top_p).float()}


def assert_drawn(inputs, tokens):
    """Each token can be drawn, and its share of 0 to 1 holds the row's number, but for fp32's rounding."""
    columns = (inputs[name].tolist() for name in ("uniform", "temperature", "top_k", "top_p"))
    floors = inputs.get("min_p", torch.zeros(len(tokens))).tolist()
    for logits, token, uniform, temperature, top_k, top_p, min_p in zip(
        inputs["logits"], tokens, *columns, floors, strict=True
    ):
        assert token >= 0
        fits = []
        for nucleus in {top_p} if top_p == 1 else {top_p - 1e-6, top_p + 1e-6}:
            chances = sampling_probabilities(logits, temperature, top_k, nucleus, min_p)
            before = chances[:token].sum()
            fits.append(chances[token] > 0 and before - 2e-6 <= uniform <= before + chances[token] + 2e-6)
        assert any(fits), (temperature, top_k, top_p, min_p)
