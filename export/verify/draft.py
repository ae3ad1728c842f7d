"""Runs a draft head's file and eager torch, for the checker. The decoder's features count too."""

import copy
from pathlib import Path
from typing import Any

import torch

from ortops.engine.model import Model
from ortops.engine.scoring import Scorer
from ortops.export.built.heads import EagleHead
from ortops.export.traced.tracing import Example
from ortops.export.verify import parity
from ortops.export.verify.routing import Routing

_TOKENS = 24


class DraftCase:
    """Keeps eager torch's results, and not the model."""

    def __init__(self, head: EagleHead, model: Any, prompt: list[int], file: Path) -> None:
        self._prompt, self._file = prompt[: _TOKENS + max(x or 0 for x in head.windows)], file
        self.description = f"a prompt of {len(self._prompt)} tokens"
        ids = torch.tensor([self._prompt], device=model.device)
        self._routing = Routing()
        with self._routing.recording(model):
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
        prompt, everything = self._prompt, range(len(self._prompt))
        scorer = Scorer(model, [prompt])
        _, features = self._routing.step(model, scorer, (0, len(prompt)), [[]], ["logits", "features"])
        head = Scorer(Model(model.device, self._file, False, True), [prompt[1:] + prompt[:1]])
        inputs = {"features": self.expected["features"], "hidden_rows": everything}
        hidden, logits = head.step(0, len(prompt), [everything], ["hidden", "logits"], **inputs)
        return self._named(*map(torch.from_numpy, (features, hidden, logits)))
