"""Runs the same steps through a format 1 graph as it is stored, and through its migrated form."""

import numpy as np
import onnx

import ortops
from ortops.formats.generation import BLOCKS_PREFIX, CROSS, NEW_PREFIX, TABLE_PREFIX
from ortops.formats.migration import current_graph
from ortops.runtime import arrays
from ortops.runtime.session import quiet_options, set_weights_folder

BLOCK, WIDTH = 16, 2
SOURCE_LENGTHS = np.array([20, 3, 17], np.int32)
# Each step's tokens for three sequences. With a draft head, the last step is the tree of PARENTS.
STEPS = [(18, 1, 7), (1, 0, 11), (4, 4, 4)]
PARENTS = [-1, 0, 0, 1]


def open_current(path, provider, kernels=True):
    options = quiet_options()
    set_weights_folder(options, path.parent)
    return ortops.InferenceSession(current_graph(path), [provider], sess_options=options, kernels=kernels)


def _run(session, feed):
    """Keeps the new KV caches in `feed`, and gives the other results."""
    results = session.run(None, {arg.name: feed[arg.name] for arg in session.get_inputs()})
    found = dict(zip((arg.name for arg in session.get_outputs()), results, strict=True))
    feed |= {
        name.removeprefix(NEW_PREFIX): found.pop(name) for name in [*found] if name.startswith(NEW_PREFIX)
    }
    return {name: values.astype(np.float32) for name, values in found.items() if name != "tokens"}


def _lasting_inputs(new, random):
    """Dense and paged. Each group has its own shuffled blocks."""
    dense, paged, batch = {}, {}, len(SOURCE_LENGTHS)
    for arg in new.get_inputs():
        if arg.name.startswith(TABLE_PREFIX):
            paged[arg.name] = random.permutation(batch * WIDTH).astype(np.int32).reshape(batch, WIDTH)
    for arg in new.get_inputs():
        dtype = arrays.NUMPY_DTYPES[arrays.declared_onnx_type(arg.type)]
        if arg.name == "features":
            dense[arg.name] = paged[arg.name] = random.standard_normal((9, arg.shape[1])).astype(dtype)
        elif str(arg.shape[0]).startswith(BLOCKS_PREFIX):
            group = arg.shape[0].removeprefix(BLOCKS_PREFIX)
            paged[arg.name] = random.standard_normal((batch * WIDTH, BLOCK, *arg.shape[2:])).astype(dtype)
            slots = paged[arg.name][paged[TABLE_PREFIX + group]]
            dense[arg.name] = slots.reshape(
                batch, WIDTH * BLOCK, *([-1] if group == CROSS else arg.shape[2:])
            )
    return dense, paged


def results_of_both(path, provider, kernels=True):
    """For each step, the stored graph's results and the migrated one's, without padding."""
    old, new = ortops.InferenceSession(path, [provider]), open_current(path, provider, kernels)
    random, lengths = np.random.default_rng(0), np.zeros(len(SOURCE_LENGTHS), np.int32)
    dense, paged = _lasting_inputs(new, random)
    shapes = {arg.name: arg.shape for arg in old.get_inputs()}
    for counts in STEPS:
        is_real = np.arange(max(counts)) < np.array(counts)[:, None]
        depths, ancestors = np.arange(max(counts)), np.zeros((*is_real.shape, 0), bool)
        if counts is STEPS[-1] and "ancestors" in shapes:
            tree = np.eye(len(PARENTS), dtype=bool)
            for node, parent in enumerate(PARENTS[1:], 1):
                tree[node] |= tree[parent]
            depths, ancestors = tree.sum(1) - 1, np.stack([tree] * len(counts))
        per_token = {"positions": lengths[:, None] + depths}
        per_token |= {name: random.integers(9, size=is_real.shape) for name in ("input_ids", "hidden_rows")}
        dense |= {name: np.where(is_real, x, -1).astype(np.int32) for name, x in per_token.items()}
        paged |= {name: dense[name][is_real] for name in per_token}
        for feed in (dense, paged):
            feed |= {"cache_lengths": lengths, "source_lengths": SOURCE_LENGTHS}

        rows = np.flatnonzero(is_real).astype(np.int32)
        dense |= {"ancestors": ancestors, "logit_rows": rows, "top_k": np.zeros_like(rows)}
        dense |= {name: np.ones(len(rows), np.float32) / 2 for name in ("uniform", "temperature", "top_p")}
        dense["logit_bias"] = np.zeros(shapes.get("logit_bias", 0), np.float32)
        paged |= {"ancestors": ancestors[is_real], "logit_rows": np.arange(len(rows), dtype=np.int32)}
        paged |= {"query_starts": np.cumsum([0, *counts], dtype=np.int32)}
        paged |= {"max_queries": np.array([max(counts)]), "balance": np.array([1])}

        expected = {name: x[is_real] if x.ndim == 3 else x for name, x in _run(old, dense).items()}
        yield expected, _run(new, paged)
        lengths = lengths + np.array(counts, np.int32)


def interface_of(model):
    """The type and the axes of each input and output."""
    return [
        {
            value.name: onnx.helper.printable_type(value.type) + str(value.type.tensor_type.shape)
            for value in side
        }
        for side in (model.graph.input, model.graph.output)
    ]
