"""Seeded hand-built nodes of every op: valid, or with wrong ranks, dtypes, attributes and values."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support.harness import both_gpu_paths, each_device, has_sm90_kernels, kernels_of
from tests.support.nodes import faults
from tests.support.nodes.comparison import assert_close
from tests.support.nodes.examples import OPS, example, swept_seeds
from tests.support.nodes.node import open_node, register_lone_group, run_in, run_raw, runnable
from tests.support.nodes.properties import check_raw, is_tame, output_bytes, refusal

ROUNDS = int(os.environ.get("ROUNDS", 1))  # multiplies the seeds
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in matmul")
each_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(autouse=True)
def lone_group(request):
    given = getattr(getattr(request.node, "callspec", None), "params", {})
    if given.get("op") == "AllReduce":
        register_lone_group(given.get("device", "cpu"))


@both_gpu_paths
@each_device
@each_op
def test_valid_nodes(op, device):
    for seed in range(12 * ROUNDS):
        assert check_raw(runnable(example(op, seed), device), device, unaligned=seed % 4 == 3) is not None


@both_gpu_paths
@each_device
@each_op
def test_wrong_calls(op, device):
    nodes = (runnable(faults.spoilt(op, seed), device) for seed in range(200 * ROUNDS))
    outcomes = {check_raw(node, device) is None for node in nodes}
    assert outcomes == {False, True}


def kernel_names():
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "ortops_src").rglob("*.cu*"))
    names = re.findall(r"__global__[^;{]*?(\w+_kernel)\(", sources)
    assert len(names) == sources.count("__global__")
    return names


def test_each_kernel_has_its_own_name():
    """Profiles and the next test tell them apart by it."""
    assert not [name for name, count in Counter(kernel_names()).items() if count > 1]


@pytest.mark.gpu
def test_the_sanitizers_examples_launch_every_kernel(monkeypatch):
    if not has_sm90_kernels():
        pytest.skip("needs the Hopper kernels")
    register_lone_group("cuda")

    def run_all():
        for op, seed in [(name, seed) for name in OPS for seed in range(swept_seeds(name))]:
            node = example(op, seed)
            for generic in "01":
                monkeypatch.setenv("ORTOPS_GENERIC_KERNELS", generic)
                run_raw(node, "cuda", None, unaligned=seed % 4 == 3)

    launched = set(re.findall(r"\w+_kernel", " ".join(set(kernels_of(run_all)))))
    assert set(kernel_names()) - launched == {"code_probe_kernel"}  # which is only queried


def _is_well_formed(node):
    known = node.signature.attributes
    required = [e.name for e in node.signature.outputs if not e.optional]
    return not set(required) & set(node.omitted_outputs) and all(
        type(node.attributes[e.name]) is type(e.default) if e.name in node.attributes else not e.required
        for e in known
    )


@each_device
@each_op
def test_wrong_nodes_in_a_session(op, device):
    """A session refuses what the kernel's checks do, and else gives the kernel's result."""
    for seed in range((60 if device == "cpu" else 20) * ROUNDS):
        node = runnable(faults.spoilt(op, seed, faults.OF_A_GRAPH), device)
        is_planned = _is_well_formed(node) and not refusal(node, node.plan)[1]
        if is_planned and 2**28 < output_bytes(node) < 2**44:
            continue  # which this machine might try to fill
        expected = check_raw(node, device) if is_planned else None
        try:
            found = run_in(open_node(node, device), node)
        except Exception as error:  # ORT's errors share no narrower base
            assert not isinstance(error, AssertionError), node
            assert expected is None or "is missing" in str(error), f"{error} for {node}"
            assert op in str(error), f"{error} for {node}"
        else:
            assert expected is not None, f"{node} was not refused"
            if is_tame(node):
                assert_close(node, found, expected)


@each_op
def test_bodies_agree_wherever_the_cpu_kernel_accepts(op):
    compared = 0
    for seed in range(60 * ROUNDS):
        node = faults.spoilt(op, seed) if seed % 4 else example(op, seed, small=True)
        expected = check_raw(node, "cpu")
        if expected is None or not is_tame(node):
            continue
        compared += 1
        is_random = node.attributes.get("dropout") or node.attributes.get("top_k_sampling") is False
        if is_random or op.endswith(("Grad", "AllReduce")):
            with pytest.raises(ValueError, match="not a registered function"):
                open_node(node, "cpu", kernels=False)
            continue
        try:
            found = run_in(open_node(node, "cpu", kernels=False), node)
        except Exception as error:  # stock ops refuse some empty tensors, and any id outside its table
            is_corner = "sources" in node.inputs or not all(x.size for x in node.inputs.values())
            assert is_corner and "while running" in str(error), f"{error} for {node}"
        else:
            assert_close(node, found, expected)
    assert compared >= 10
