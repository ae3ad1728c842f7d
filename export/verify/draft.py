"""Runs a draft head's file and eager torch, for the checker. The decoder's features count too."""

import copy
from pathlib import Path
from typing import Any

import torch

from ortops.export.built.heads import EagleHead
from ortops.export.traced.tracing import Example
from ortops.export.verify import parity
from ortops.generation.batch_state import BatchState, Model
from ortops.generation.runs import Graph
from ortops.runtime import arrays

_TOKENS = 24


class DraftCase:
    """Keeps eager torch's results, and not the model."""

    def __init__(self, head: EagleHead, model: Any, prompt: list[int], file: Path) -> None:
        self._prompt, self._file = prompt[: _TOKENS + max(x or 0 for x in head.windows)], file
        self.description = f"a prompt of {len(self._prompt)} tokens"
        ids = torch.tensor([self._prompt], device=model.device)
        states = parity.run_eager(model, Example((ids,), {"output_hidden_states": True})).hidden_states
        twin = copy.deepcopy(head).to(model.device, model.dtype).eval()
        with torch.no_grad():
            features = twin.features(model, states)
            hidden, logits = twin(model, features, ids.roll(-1, 1))
        self.expected = self._named(features[0], hidden[0], logits[0])

    @staticmethod
    def _named(*results: torch.Tensor) -> dict[str, Any]:
        return dict(
            zip(("features", "draft states", "draft logits"), map(parity.as_array, results), strict=True)
        )

    def run(self, model: Model) -> dict[str, Any]:
        count, head = len(self._prompt), Graph(model.device, self._file, kernels=True)
        sizes = {"batch": 1, "slots": count, "tokens": count, "rows": count, "features": count, "tree": 0}
        (features,) = BatchState(model, sizes).of_every_token("features", [self._prompt], count)

        feed = {}
        for name, declared in head.inputs.items():
            shape, kind = declared.layout(sizes)
            feed[name] = torch.zeros(tuple(shape), dtype=getattr(torch, arrays.NUMPY_DTYPES[kind].name))
        feed["features"][:], feed["input_ids"][:] = (
            torch.from_numpy(self.expected["features"]),
            torch.tensor(self._prompt).roll(-1),
        )
        for name in ("positions", "hidden_rows", "logit_rows"):
            feed[name][:] = torch.arange(count)
        hidden, logits = head.session.run(["hidden", "logits"], feed)
        return self._named(torch.from_numpy(features), hidden, logits)
