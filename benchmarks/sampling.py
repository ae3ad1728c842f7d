"""Choosing one token of 128256, against the same in torch."""

from collections.abc import Iterator

import torch
import transformers as hf
from torch import Tensor

from benchmarks.driver import Row, bound_node
from tests.support.sampling_cases import assert_drawn, draw_inputs

# Temperature, top-k and top-p.
SETTINGS = {
    "greedy": (0, 0, 1),
    "temperature": (0.8, 0, 1),
    "top-k 50, top-p 0.9": (0.8, 50, 0.9),
    "top-p 0.9": (0.8, 0, 0.9),
}


def _in_torch(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(1)
    filters = [hf.TopKLogitsWarper(top_k)] if top_k else []
    filters += [hf.TopPLogitsWarper(top_p)] if top_p < 1 else []
    return hf.LogitsProcessorList(filters)(None, logits / temperature).softmax(1).multinomial(1)


def rows() -> Iterator[Row]:
    logits = (3 * torch.randn(1, 128256, device="cuda")).half()
    for name, settings in SETTINGS.items():
        inputs = {key: tensor.cuda() for key, tensor in draw_inputs(logits, [settings]).items()}
        tokens = torch.zeros(1, dtype=torch.int32, device="cuda")
        ours = bound_node("SampleTokens", inputs, {"tokens": tokens}, {})
        assert_drawn(inputs, tokens.tolist())
        yield Row(name, ours, {"torch": lambda settings=settings: _in_torch(logits, *settings)})
