"""A round of speculative decoding, for one shape of batch and tree.

A request's root is its latest token, which no KV cache holds yet. The draft head's position i reads the
model's features at i, and the token at i + 1.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import TensorProto

from ortops.engine.model import Model
from ortops.engine.request import Entry
from ortops.engine.runs import Layout, PackedTensors, Queued, Run, RunSequence
from ortops.engine.sampler import Rows, draw_layouts, fill_draws, needs_adjusting, new_tokens_before
from ortops.engine.sampling import Draw
from ortops.engine.shapes import StepShape, fill_tables
from ortops.engine.speculative.trees import Shape, Tree
from ortops.engine.step import Workspace
from ortops.formats.generation import TABLE_PREFIX
from ortops.runtime.arrays import Buffer, transfers

_INT, _FLOAT = TensorProto.INT32, TensorProto.FLOAT

Buffers = Mapping[str, Buffer]


def _pick(buffers: Buffers, *names: str) -> dict[str, Buffer]:
    return {name: buffers[name] for name in names}


def _flat(buffer: Buffer) -> Buffer:
    """With its first two axes as one."""
    return buffer.part(0, [buffer.shape[0] * buffer.shape[1], *buffer.shape[2:]])


class Round:
    """Two run sequences: one verifies the trees, and one drafts the next. The trees stay on the device."""

    def __init__(self, workspace: Workspace, batch: StepShape, shape: Shape) -> None:
        assert workspace.drafter
        self._workspace, self._drafter, self._device = workspace, workspace.drafter, workspace.model.device
        self._batch, self.shape, self._ops = batch, shape, workspace.ops
        self.rows = rows = batch.sequences
        columns = shape.depth + 1
        layouts: dict[str, Layout] = {
            "roots": ([rows], _INT),
            "lengths": ([rows], _INT),
            "uniform": ([rows, columns], _FLOAT),
        }
        layouts |= draw_layouts(rows * shape.nodes) | batch.table_layouts(workspace.cache)
        self._controls = PackedTensors(self._device, layouts)
        self._draws: list[Draw] = []
        self._tree = self._new_tree()
        self._device.write(self._tree["draft_ids"], np.full(self._tree["draft_ids"].shape, -1))

        model, replays = workspace.model, workspace.model.cuda_graph
        self.results = {
            name: workspace.result(model, name, rows=rows * shape.nodes, tokens=rows * shape.nodes)
            for name in ("logits", "features")
        }
        self.tokens = self._device.empty([rows * shape.nodes], _INT)  # the model's, at each node
        self.verdict = self._device.empty([2, rows, columns], _INT)  # the new tokens, and their nodes
        self._verify = RunSequence(self._device, list(self._verifying_runs()), replays)
        self.draft = RunSequence(self._device, list(self._drafting_runs()), replays)

    def _new_tree(self) -> dict[str, Buffer]:
        batch, nodes = self._batch.sequences, self.shape.nodes
        layouts = {
            "paths": ([batch, nodes, self.shape.depth + 1], _INT),
            "draft_ids": ([batch, nodes - 1], _INT),
        }
        layouts |= {"scores": ([batch, nodes - 1], _FLOAT), "draft_lens": ([batch], _INT)}
        return {name: self._device.empty(*layout) for name, layout in layouts.items()}

    def _constant(self, values: Sequence[int]) -> Buffer:
        buffer = self._device.empty([len(values)], _INT)
        self._device.write(buffer, values)
        return buffer

    def _bound(self, model: Model, given: Buffers, results: Buffers) -> Run:
        """`given` has the inputs of the tokens as [batch, tokens of each], as the tree ops make them."""
        rows, each = given["positions"].shape
        flat = {
            name: _flat(given[name])
            for name in ("input_ids", "positions", "hidden_rows", "ancestors")
            if name in given
        }
        inputs = {**self._controls.buffers, **given, **flat, **self._workspace.cache.buffers(model)}
        inputs["query_starts"] = self._constant(range(0, (rows + 1) * each, each))
        return model.bound(inputs, results, each, self._batch.balance)

    def _verifying_runs(self) -> Iterator[Queued]:
        drafter, given = self._drafter, self._controls.buffers
        requests = {"paths": self._tree["paths"], "lengths": given["lengths"]}
        drafts = {
            "draft_ids": self._tree["draft_ids"],
            **_pick(given, "roots", "uniform"),
            **drafter.token_map,
        }
        yield (flatten := self._ops("EagleFlatten", requests | drafts, max_length=drafter.max_length or 0))
        self._nodes = _pick(flatten.outputs, "input_ids", "ancestors")
        rows = {"cache_lengths": given["lengths"], "logit_rows": self._constant(range(self.tokens.shape[0]))}
        yield self._bound(self._workspace.model, {**flatten.outputs, **rows}, self.results)
        self._draw_inputs = given | {"uniform": flatten.outputs["node_uniform"]}
        yield self._workspace.sampler.draw(self.results["logits"], self._draw_inputs, self.tokens)
        ids = {
            "input_ids": self._nodes["input_ids"],
            "target_ids": self.tokens.part(0, self._nodes["input_ids"].shape),
        }
        _, *shape = self.verdict.shape
        into = {"tokens": self.verdict.part(0, shape), "nodes": self.verdict.part(shape[0] * shape[1], shape)}
        self._accept = self._ops("EagleAccept", requests | ids, into)
        yield self._accept

    def _head_run(self, inputs: Buffers, features: Buffer) -> Run:
        head, rows = self._drafter.head, inputs["logit_rows"].shape[0]
        hidden = self._device.empty(*head.outputs["hidden"].layout({"rows": rows}))  # the next layer reads it
        results = {"hidden": hidden, "logits": self._workspace.result(head, "logits", rows=rows)}
        return self._bound(head, {**inputs, "features": features}, results)

    def _drafting_runs(self) -> Iterator[Queued]:
        drafter, accepted, given = self._drafter, self._accept.outputs, self._controls.buffers
        for storage in self._workspace.cache.storages[self._workspace.model]:
            cache, table = storage.as_floats(), given[TABLE_PREFIX + storage.group]
            moved = {"cache": cache, "lengths": given["lengths"], "nodes": accepted["nodes"]}
            yield self._ops("EagleMove", moved | {"block_table": table}, {"new_cache": cache})
        path = _pick(accepted, "positions", "hidden_rows", "logit_rows")
        inputs = path | {"input_ids": accepted["tokens"], "cache_lengths": given["lengths"]}
        yield (head := self._head_run(inputs, self.results["features"]))

        _, depth, width, is_dynamic = self.shape
        fixed = {} if is_dynamic else _pick(self._tree, "paths")
        tree = self._new_tree() | fixed  # layer 0 ignores the rest
        for layer in range(depth):
            if layer:
                inputs = _pick(tree, "paths", "draft_ids", *["scores"] * is_dynamic) | drafter.token_map
                inputs["lengths"] = accepted["new_lengths"]
                yield (prepare := self._ops("EaglePrepare", inputs, layer=layer, width=width))
                yield (head := self._head_run(prepare.outputs, head.outputs["hidden"]))
            grown = self._tree if layer == depth - 1 else self._new_tree() | fixed
            yield self._growing_run(layer, head.outputs["logits"], tree, grown)
            tree = grown

    def _growing_run(self, layer: int, logits: Buffer, tree: Buffers, grown: Buffers) -> Queued:
        into = {f"new_{name}": buffer for name, buffer in grown.items()}
        inputs = {"logits": logits, **_pick(tree, "paths", "draft_ids")}
        if self.shape.is_dynamic:
            inputs |= _pick(tree, "scores")
            return self._ops("EagleExpand", inputs, into, layer=layer, width=self.shape.width)
        return self._ops("EagleDraft", inputs | _pick(tree, "draft_lens"), into, layer=layer)

    def begin(self, entries: Sequence[Entry], features: Sequence[Buffer], usual: Tree) -> None:
        """Drafts the first trees, as the end of a round would whose roots were the tokens before these.

        `features` are those tokens'. A request whose own tree has another shape gets `usual`.
        """
        device, nodes, idle = self._device, self.shape.nodes, self._batch.sequences - len(entries)
        all_features = self.results["features"]
        size = all_features.shape[1]
        held = device.scratch(
            "root features", [len(entries), size], all_features.onnx_type
        )  # they may be ours
        steps = [held.part(row * size, [size]) for row in range(len(entries))]
        roots = [all_features.part(row * nodes * size, [size]) for row in range(len(entries))]
        trees = [
            tree if (tree := entry.request.tree) and tree.shape == self.shape else usual for entry in entries
        ]
        values = (
            np.array([tree.paths for tree in trees + [usual] * idle], np.int32),
            np.full(self.tokens.shape, -1, np.int32),
            np.repeat(
                np.array([entry.request.tokens[-1] for entry in entries] + [0] * idle, np.int32), nodes
            ),
        )
        uploads = transfers(
            [self._tree["paths"], self._nodes["input_ids"], self.tokens], [Buffer.of(x) for x in values]
        )
        self._controls.arrays["lengths"][:] = [entry.start - 1 for entry in entries] + [-1] * idle
        fill_tables(self._controls.arrays, self._workspace.cache, entries)
        device.start_copies(
            [*transfers(steps, features), *transfers(roots, steps), *uploads, *self._controls.upload]
        )
        self._accept.queue()
        self.draft.start()

    def verify(self, rows: Rows) -> None:
        """Each request must have the row that it had in `begin`."""
        controls, columns = self._controls.arrays, self.shape.depth + 1
        controls["roots"][:] = [row.request.tokens[-1] if row else -1 for row in rows]
        controls["lengths"][:] = [row.start if row else -1 for row in rows]
        fill_tables(controls, self._workspace.cache, rows)
        if (draws := [row.request.sampling.draw if row else Draw() for row in rows]) != self._draws:
            fill_draws(controls, draws)
            self._draws = draws
        for index, row in enumerate(rows):
            if row and draws[index].temperature:
                controls["uniform"][index] = row.request.sampling.uniform(new_tokens_before(row), columns)
        self._verify.start(self._controls.upload)
        if any(row and needs_adjusting(row) for row in rows):
            self._workspace.sampler.draw_adjusted(
                rows, self.results["logits"], self._nodes, self._draw_inputs, self.tokens
            )
            self._accept.queue()
