"""A folder's draft head: its session, and its vocabulary."""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from ortops.engine.model import Model
from ortops.formats.generation import DRAFT_FILE, DRAFT_TOKENS_FILE, damaged
from ortops.runtime.arrays import Buffer


class Drafter:
    def __init__(self, target: Model, folder: Path, max_length: int | None) -> None:
        self._device, self.max_length = target.device, max_length
        self.head = head = Model(
            target.device, folder / DRAFT_FILE, target.cuda_graph, target.kernels, target.has_fp8_cache
        )
        head.require(["hidden_rows", "ancestors", "features"], ["hidden"])
        target.require(["ancestors"], ["features"])
        given, taken = target.outputs["features"], head.inputs["features"]
        if (given.axes[-1], given.onnx_type) != (taken.axes[-1], taken.onnx_type):
            raise damaged(folder, f"{DRAFT_FILE} is of another model")
        self.vocabulary = int(head.outputs["logits"].axes[1])
        self.token_map = self._read_token_map(folder, int(target.outputs["logits"].axes[1]))

    def _read_token_map(self, folder: Path, target_vocabulary: int) -> dict[str, Buffer]:
        """As an input of the tree ops, if the draft head has a vocabulary of its own."""
        if not (path := folder / DRAFT_TOKENS_FILE).exists():
            if self.vocabulary != target_vocabulary:
                raise damaged(folder, f"{DRAFT_FILE} is of another model")
            return {}
        try:
            tokens = np.load(path)
        except (ValueError, EOFError) as error:
            raise damaged(path, error) from error
        is_map = tokens.dtype == np.int32 and tokens.shape == (self.vocabulary,)
        if not is_map or tokens.min() < 0 or tokens.max() >= target_vocabulary:
            raise damaged(path, "it does not map the draft head's tokens to the model's")
        on_device = self._device.empty(tokens.shape, TensorProto.INT32)
        self._device.write(on_device, tokens)
        return {"token_map": on_device}
