"""Meshes of real processes. On a GPU, two NCCL ranks share one card, which is good for correctness only."""

import itertools
import re
import shutil
import socket

import onnx
import pytest

from tests.support import gradient_cases
from tests.support.harness import both_gpu_paths, each_device
from tests.support.ranks.launch import RANK_DEVICES, run_ranks, started, torchrun


def mesh_cases():
    """The required cases in parts, and one of each kind, which every rank exports, on 4 x 1 and 1 x 4 too.

    After a +: a mask with a query axis, tp on rows, the plain mean too.
    """
    norms = [f"{name}+mean" for name in gradient_cases.required_norms()]
    softmax = gradient_cases.required_softmax()
    softmax = [f"{name}+{variant}" for name in softmax for variant in ("mean", "rows,full_mask")]
    attention = [
        f"{name}+{['full_mask', 'mean', '', '', 'full_mask'][i % 5]}"
        for i, name in enumerate(gradient_cases.required_attention())
    ]

    def with_(*traits):
        return [name for name in attention if all(trait in name for trait in traits)]

    parts = {
        "norms_and_softmax": norms + softmax,
        "self_attention": with_("self", "dropout_0+"),
        "self_attention_with_dropout": with_("self", "dropout_0.1+"),
        "cross_attention": with_("cross"),
    }
    assert sum(map(len, parts.values())) == len(norms + softmax + attention)
    return parts, [names[-1] for names in (norms, softmax, with_("bias_before"), with_("cross"))]


PARTS, ONE_OF_EACH_KIND = mesh_cases()


def all_reduces_in_the_table(name, dp, tp):
    if "norm" in name:
        return 2 if dp > 1 else 0
    return 2 if dp > 1 and re.search("bias_(before|after)", name) else 1


def run_mesh_cases(folder, device, layouts, names):
    meshes = [tuple(map(int, layout.split("x"))) for layout in layouts.split(",")]
    ranks = meshes[0][0] * meshes[0][1]
    run_ranks(ranks, "required", device, folder, layouts, " ".join(names), " ".join(ONE_OF_EACH_KIND))
    for (dp, tp), name, rank in itertools.product(meshes, names, range(ranks)):
        nodes = onnx.load(folder / f"{dp}x{tp}" / name / f"rank{rank}.onnx").graph.node
        sums = [node for node in nodes if node.op_type == "AllReduce"]
        case = f"{name} on {dp} x {tp}, rank {rank}"
        assert len(sums) == all_reduces_in_the_table(name, dp, tp), case
        assert all(later.input[1] == earlier.output[0] for earlier, later in itertools.pairwise(sums)), case
        assert {node.domain for node in nodes} == {"", "ai.ortops"}, case  # and ONNX itself has no collective


@each_device
@both_gpu_paths
@pytest.mark.parametrize("part", PARTS)
def test_required(tmp_path, device, part):
    """A part's meshes share its unsharded results, through the folder."""
    try:
        run_mesh_cases(tmp_path, device, "2x1,1x2", PARTS[part])
        if device == "cpu":
            run_mesh_cases(tmp_path, device, "2x2", PARTS[part])
            if names := [name for name in PARTS[part] if name in ONE_OF_EACH_KIND]:
                run_mesh_cases(tmp_path, device, "4x1,1x4", names)
    finally:
        shutil.rmtree(tmp_path)  # hundreds of megabytes


@each_device
def test_layers_and_mistakes(tmp_path, device):
    run_ranks(2, "layers", device, tmp_path)


@pytest.mark.parametrize(("device", "dp"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_the_example(device, dp):
    done = torchrun(2 * dp, "examples.sharded_block", "--dp", dp, "--tp", 2, "--device", RANK_DEVICES[device])
    losses = [
        [float(x) for x in re.findall(r"\d+\.\d+", line)]
        for line in done.stdout.splitlines()
        if line.startswith("step")
    ]
    assert len(losses) == 5 and losses[-1][0] < 0.95 * losses[0][0]
    assert all(ours == pytest.approx(plain, rel=1e-4) for ours, plain in losses)
    assert f"{4 + 2 * (dp > 1)} AllReduce" in done.stderr


def errors_of_rank(scenario, device, present=(0, 1), watched=0, timeout=4):
    """The other rank is left alone when one fails. Gives each error with its delay."""
    with socket.socket() as holder:  # keeps the port from other tests, and lets rank 0 listen on it
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        with started(present, 2, holder.getsockname()[1], "faults", device, scenario, timeout) as ranks:
            output = ranks[watched].output(timeout=120)
    return [(float(delay), text) for delay, text in re.findall(r"^after (\S+) s: (.*)", output, re.MULTILINE)]


@pytest.mark.parametrize("present", [0, 1])
def test_a_rank_that_never_starts(present):
    ((delay, error),) = errors_of_rank("absent", "cpu", present=[present], watched=present)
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
