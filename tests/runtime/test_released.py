"""Files that format version 1 wrote still give the results that they gave then."""

import numpy as np
import onnx
import pytest

from ortops import _C
from ortops.verify import parity
from tests.support.harness import PROVIDERS, each_device
from tests.support.nodes.node import register_lone_group
from tests.support.released import FOLDER, NAMES, results_of

NEED_THE_LIBRARY = ["nodes-without-bodies.onnx", "gradients.onnx"]
RUNS = [(name, True) for name in NAMES] + [(name, False) for name in NAMES if name not in NEED_THE_LIBRARY]


@each_device
@pytest.mark.parametrize(("name", "kernels"), RUNS)
def test_results(name, kernels, device):
    if name == "nodes-without-bodies.onnx":
        register_lone_group(device)
    with np.load((FOLDER / name).with_suffix(".npz")) as kept:
        feed, expected = (
            {n.removeprefix(side): kept[n] for n in kept if n.startswith(side)} for side in ("in:", "out:")
        )
    found = results_of(FOLDER / name, PROVIDERS[device], feed or None, kernels)
    assert found.keys() == expected.keys()
    for output, wanted in expected.items():
        assert found[output].dtype == wanted.dtype
        if wanted.dtype.kind == "f" or wanted.dtype == np.int8:
            is_rounded = "int8" in name or "Quant" in output  # where a near tie may flip a quantised value
            assert parity.relative_error(found[output], wanted, 1e-4) < (1e-2 if is_rounded else 1e-4), output
        else:
            np.testing.assert_array_equal(found[output], wanted, output)


def test_the_files_hold_the_31_ops_of_the_version():
    models = (onnx.load(path, load_external_data=False) for path in FOLDER.rglob("*.onnx"))
    held = {node.op_type for model in models for node in model.graph.node if node.domain == _C.DOMAIN}
    assert len(held) >= 31 and held <= _C.OPS.keys()
