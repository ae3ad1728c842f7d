"""Files that each format version wrote still give the results that they gave then."""

import json

import numpy as np
import onnx
import pytest

from ortops import _C, Generator
from ortops.verify.difference import relative_error
from tests.support.harness import PROVIDERS, each_device, has_fp8_gemms
from tests.support.nodes.node import register_lone_group
from tests.support.ranks.launch import run_ranks
from tests.support.released import DATA, PROMPTS, STORED, kept_for, results_of

SHARDED = [name for name in STORED if "tp2" in name]
NEED_THE_LIBRARY = ["format1/nodes-without-bodies.onnx", "format1/gradients.onnx"]
RUNS = [(name, kernels) for kernels in (True, False) for name in STORED if name not in SHARDED]
RUNS = [(name, kernels) for name, kernels in RUNS if kernels or name not in NEED_THE_LIBRARY]


@pytest.fixture(autouse=True)
def nothing_changes_on_disk():
    def state():
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in DATA.glob("format*/**/*")}

    before = state()
    yield
    assert state() == before


def assert_as_kept(name, found, left_out=()):
    _, expected = kept_for(name)
    assert found.keys() == expected.keys()
    for output, wanted in expected.items():
        if output in left_out:
            continue
        assert found[output].dtype == wanted.dtype
        if wanted.dtype.kind == "f" or wanted.dtype == np.int8:
            # There a near tie may flip a rounded value.
            is_rounded = any(kind in name for kind in ("int8", "fp8", "fp16")) or "Quant" in output
            assert relative_error(found[output], wanted, 1e-4) < (1e-2 if is_rounded else 1e-4), output
        else:
            np.testing.assert_array_equal(found[output], wanted, output)


@each_device
@pytest.mark.parametrize(("name", "kernels"), RUNS)
def test_results(name, kernels, device):
    if name.endswith("nodes-without-bodies.onnx"):
        register_lone_group(device)
    feed, _ = kept_for(name)
    if "fp8" in name and device == "cuda" and kernels and not has_fp8_gemms():
        with pytest.raises(RuntimeError, match=r"cannot run here.*fp8 GEMMs"):
            Generator(DATA / name, [PROVIDERS[device]])
        return
    # The kept logits are a CPU's. Over a long prompt, fp8's roundings take a GPU's 1.3% away from them, in
    # the format 1 loop too. Its tokens still count, and test_migration.py compares on one device.
    left_out = ["long logits"] if "fp8" in name and device == "cuda" and kernels else []
    assert_as_kept(name, results_of(DATA / name, PROVIDERS[device], feed or None, kernels), left_out)


@each_device
@pytest.mark.parametrize("name", SHARDED)
def test_results_on_two_ranks(name, device):
    for printed in run_ranks(2, "released", device, DATA / name):
        (found,) = (json.loads(line) for line in printed.splitlines() if line.startswith("{"))
        assert_as_kept(name, {output: np.array(values, dtype) for output, (dtype, values) in found.items()})


def ops_in(pattern):
    models = (onnx.load(path, load_external_data=False) for path in DATA.glob(f"{pattern}/**/*.onnx"))
    return {node.op_type for model in models for node in model.graph.node if node.domain == _C.DOMAIN}


def test_the_files_hold_the_31_ops_of_version_1():
    held = ops_in("format1")
    assert len(held) >= 31 and held <= _C.OPS.keys()


def test_the_files_hold_the_ops_that_version_2_added():
    assert {"PagedAttention", "AdjustLogits", "TokenLogProbs"} <= ops_in("format2") <= _C.OPS.keys()


def test_a_seed_gives_the_tokens_that_it_gave_in_the_first_release():
    generator = Generator(DATA / "format1/llama-draft", [PROVIDERS["cpu"]])
    assert generator.generate(PROMPTS, 10, 1.5, top_k=40, top_p=0.9, seed=7, eos_token_ids=[]) == [
        [95, 62, 72, 88, 66, 80, 90, 31, 13, 31],
        [71, 67, 78, 15, 31, 28, 21, 18, 52, 50],
    ]
