"""A folder's draft head, and the tree ops around it, each as a session."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from ortops import _C
from ortops.arrays import Buffer
from ortops.bodies import attach_bodies
from ortops.generation.decoder import Model, require_ends
from ortops.generation.folder import DRAFT_FILE, DRAFT_TOKENS_FILE, NEW_PREFIX, damaged
from ortops.generation.work import Graph, Run

# The head's inputs with four bytes an entry.
HEAD_CONTROLS = ("input_ids", "positions", "cache_lengths", "hidden_rows", "logit_rows")


def _one_node(op: _C.Op, inputs: Mapping[str, int], outputs: Mapping[str, int], **attributes: int) -> bytes:
    """From the ONNX types of the inputs and outputs that it has."""
    ends = [
        [helper.make_tensor_value_info(name, kind, None) for name, kind in named.items()]
        for named in (inputs, outputs)
    ]
    given = [argument.name * (argument.name in inputs) for argument in op.inputs]
    node = helper.make_node(op.name, given, list(outputs), domain=_C.DOMAIN)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    graph = helper.make_graph([node], op.name, ends[0], ends[1])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return bytes(attach_bodies(model).SerializeToString())


class Drafter:
    def __init__(self, target: Model, folder: Path, max_length: int | None) -> None:
        self._device, self.max_length = target.device, max_length
        self.head = head = Graph(target.device, folder / DRAFT_FILE, target.kernels)
        require_ends(
            head, folder / DRAFT_FILE, [*HEAD_CONTROLS, "ancestors", "features"], ["hidden", "logits"]
        )
        require_ends(target, folder, ["ancestors"], ["features"])
        given, taken = target.outputs["features"], head.inputs["features"]
        if (given.axes[-1], given.onnx_type) != (taken.axes[-1], taken.onnx_type):
            raise damaged(folder, f"{DRAFT_FILE} is of another model")
        self.caches = [name for name in head.inputs if NEW_PREFIX + name in head.outputs]
        self.vocabulary = int(head.outputs["logits"].axes[1])
        self.token_map = self._read_token_map(folder, int(target.outputs["logits"].axes[1]))
        self._ops: dict[object, Graph] = {}

    def _read_token_map(self, folder: Path, target_vocabulary: int) -> dict[str, Buffer]:
        """As an input of the tree ops, if the head has a vocabulary of its own."""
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
            raise damaged(path, "it does not map the head's tokens to the model's")
        on_host = Buffer.of(tokens)
        self._device.copy(on_device := self._device.empty(on_host.shape, on_host.onnx_type), on_host)
        return {"token_map": on_device}

    def op(
        self,
        name: str,
        inputs: Mapping[str, Buffer],
        into: Mapping[str, Buffer] | None = None,
        **attributes: Any,
    ) -> Run:
        """The outputs that are not in `into` get new buffers."""
        op, into = _C.OPS[name], into or {}
        raw = [
            (x.address, x.onnx_type, x.shape) if (x := inputs.get(end.name)) else None for end in op.inputs
        ]
        planned = op.check(raw, [attributes.get(known.name, known.default) for known in op.attributes])
        outputs = {
            end.name: into.get(end.name) or self._device.empty(plan[1], plan[0])
            for end, plan in zip(op.outputs, planned, strict=True)
            if plan
        }
        types = [{key: buffer.onnx_type for key, buffer in named.items()} for named in (inputs, outputs)]
        if (key := repr((name, types, attributes))) not in self._ops:
            model = _one_node(op, types[0], types[1], **attributes)
            self._ops[key] = Graph(self._device, model, self.head.kernels)
        return Run(self._ops[key], inputs, outputs)
