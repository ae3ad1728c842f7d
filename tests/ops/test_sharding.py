"""Meshes of real processes. On a GPU, two NCCL ranks share one card, which is good for correctness only."""

import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.support import gradient_cases
from tests.support.harness import each_device

ROOT = Path(__file__).parents[2]
RANK_DEVICES = {"cpu": "cpu", "cuda": "cuda:0"}
LOCAL = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "OMP_NUM_THREADS": "1",
}


def torchrun(ranks, script, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command += ["-m", f"tests.support.ranks.{script}", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | LOCAL, capture_output=True, text=True, timeout=900
    )
    if done.returncode:  # the ranks' own errors first, as a summary shows only the start
        errors = re.findall(r"^\[rank\d+\]: [\w.]*(?:Error|Exception)\b.*", done.stderr, re.MULTILINE)
        pytest.fail("\n".join([*errors, done.stderr[-9000:]]), pytrace=False)
    return done


def mesh_cases():
    """The required cases in parts. After a +: a mask with a query axis, tp on rows, the plain mean too."""
    yield "norms", [f"{name}+mean" for name in gradient_cases.required_norms()]
    softmax = gradient_cases.required_softmax()
    yield "softmax", [f"{name}+{variant}" for name in softmax for variant in ("mean", "rows,full_mask")]
    attention = [
        f"{name}+{['full_mask', 'mean', '', '', 'full_mask'][i % 5]}"
        for i, name in enumerate(gradient_cases.required_attention())
    ]
    for kind in ("bias_none", "bias_before", "bias_after", "cross"):
        yield kind, [name for name in attention if kind in name]


def all_reduces_in_the_table(name, dp, tp):
    if "norm" in name:
        return 2 if dp > 1 else 0
    return 2 if dp > 1 and re.search("bias_(before|after)", name) else 1


def run_mesh_cases(folder, device, layouts, names):
    meshes = [tuple(map(int, layout.split("x"))) for layout in layouts.split(",")]
    ranks = meshes[0][0] * meshes[0][1]
    torchrun(ranks, "required", RANK_DEVICES[device], folder, layouts, *names)
    for (dp, tp), name, rank in itertools.product(meshes, names, range(ranks)):
        nodes = onnx.load(folder / f"{dp}x{tp}" / name / f"rank{rank}.onnx").graph.node
        sums = [node for node in nodes if node.op_type == "AllReduce"]
        assert len(sums) == all_reduces_in_the_table(name, dp, tp), (name, dp, tp)
        assert all(later.input[1] == earlier.output[0] for earlier, later in itertools.pairwise(sums))
        assert {node.domain for node in nodes} == {"", "ai.ortops"}  # and ONNX itself has no collective
    shutil.rmtree(folder)  # hundreds of megabytes


MESH_CASES = dict(mesh_cases())


@each_device
@pytest.mark.parametrize("part", MESH_CASES)
def test_required_on_two_ranks(tmp_path, device, part):
    run_mesh_cases(tmp_path, device, "2x1,1x2", MESH_CASES[part])


def test_required_on_two_by_two_ranks(tmp_path):
    run_mesh_cases(tmp_path, "cpu", "2x2", [name for names in MESH_CASES.values() for name in names])


def test_groups_of_four_ranks(tmp_path):
    run_mesh_cases(
        tmp_path,
        "cpu",
        "4x1,1x4",
        [MESH_CASES[part][-1] for part in ("norms", "softmax", "bias_before", "cross")],
    )


@each_device
def test_layers_and_mistakes(tmp_path, device):
    torchrun(2, "layers", RANK_DEVICES[device], tmp_path)


@pytest.mark.parametrize(("device", "dp"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_the_example(device, dp):
    done = torchrun(2 * dp, "example", "--dp", dp, "--tp", 2, "--device", RANK_DEVICES[device])
    losses = [
        [float(x) for x in re.findall(r"\d+\.\d+", line)]
        for line in done.stdout.splitlines()
        if line.startswith("step")
    ]
    assert len(losses) == 5 and losses[-1][0] < 0.95 * losses[0][0]
    assert all(ours == pytest.approx(plain, rel=1e-4) for ours, plain in losses)
    assert f"{4 + 2 * (dp > 1)} AllReduce" in done.stderr


def errors_of_rank(scenario, device, started=(0, 1), watched=0, timeout=4):
    """Without torchrun, which would end the other rank itself. Gives each error with its delay."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = os.environ | LOCAL | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    command = [
        sys.executable,
        "-m",
        "tests.support.ranks.faults",
        scenario,
        RANK_DEVICES[device],
        str(timeout),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = {
        rank: subprocess.Popen(command, cwd=ROOT, env=shared | {"RANK": str(rank)}, **pipes)
        for rank in started
    }
    try:
        output, log = ranks[watched].communicate(timeout=120)
    finally:
        for process in ranks.values():
            process.kill()
            process.communicate()
    assert ranks[watched].returncode == 0, log
    return [(float(delay), text) for delay, text in re.findall(r"^after (\S+) s: (.*)", output, re.MULTILINE)]


@pytest.mark.parametrize("present", [0, 1])
def test_a_rank_that_never_starts(present):
    ((delay, error),) = errors_of_rank("absent", "cpu", started=[present], watched=present)
    assert "another rank died, or did not join within 4 s" in error
    assert 3.5 < delay < 7


@pytest.mark.parametrize(
    ("device", "scenario"),
    [
        ("cpu", "dies+stock"),
        ("cpu", "hangs"),
        *(
            pytest.param("cuda", s, marks=pytest.mark.gpu)
            for s in ("dies", "hangs", "hangs+stock", "dies+graph", "hangs+graph")
        ),
    ],
)
def test_a_rank_that_dies_or_hangs(device, scenario):
    (delay, error), (later_delay, later_error) = errors_of_rank(
        scenario, device, timeout=(limit := 4 if device == "cpu" else 10)
    )
    assert "AllReduce: rank 0 of 2 lost its group 'tp'" in error and "lost its group" in later_error
    assert delay < limit + 3 and later_delay < 1
    if "hangs" in scenario:
        assert delay > limit - 0.5 and f"within {limit} s" in error


def test_ranks_with_different_meshes():
    ((_, error),) = errors_of_rank("disagrees", "cpu", timeout=60)
    assert "the ranks disagree, and have dp=1 x tp=2 on the CPU, dp=2 x tp=1 on the CPU" in error
