"""What a mesh and the parallel layers do in one process. tests/ops/test_sharding.py has real ranks."""

import numpy as np
import pytest
import torch
from torch import nn

from ortops import Mesh
from ortops.export.sharding import ColumnParallelLinear, RowParallelLinear


def test_places_and_shards():
    mesh = Mesh(dp=2, tp=3, rank=5)
    assert mesh.groups("tp") == [[0, 1, 2], [3, 4, 5]] and mesh.groups("dp") == [[0, 3], [1, 4], [2, 5]]
    assert [mesh.place(group) for group in ("dp", "tp", "all")] == [("dp", 2, 1), ("tp", 3, 2), ("all", 6, 5)]
    assert mesh.index_offset(batch=4, heads=2) == (4, 4)
    for whole in (np.arange(24).reshape(4, 6), torch.arange(24).view(4, 6)):
        assert mesh.shard(whole, dp=0, tp=-1).tolist() == [[16, 17], [22, 23]]


def test_a_joined_layer_gives_each_rank_its_heads_of_each_part():
    whole = nn.Linear(1, 16)
    whole.bias.data = torch.arange(16.0)
    layer = ColumnParallelLinear(whole, Mesh(tp=2, rank=1), heads=(4, 2, 2))
    assert layer.bias.tolist() == [4, 5, 6, 7, 10, 11, 14, 15]
    assert layer.bias.untyped_storage().nbytes() == layer.bias.nbytes  # so the whole layer can be freed


FOUR = Mesh(tp=4, rank=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ColumnParallelLinear(nn.Linear(8, 48), FOUR, heads=6), "tp=4 does not divide the 6 heads"),
        (lambda: ColumnParallelLinear(nn.Linear(8, 96), FOUR, heads=(8, 2, 2)), "divide the 2 heads"),
        (lambda: RowParallelLinear(nn.Linear(48, 8), FOUR, heads=6), "tp=4 does not divide the 6 heads"),
        (lambda: ColumnParallelLinear(nn.Linear(8, 44), FOUR, heads=8), "whose sum divides the 44 outputs"),
        (lambda: ColumnParallelLinear(nn.Linear(8, 12), FOUR, activation="swiglu"), "divide the 6 outputs"),
        (lambda: ColumnParallelLinear(nn.Linear(8, 9), FOUR, activation="geglu"), "expected an even number"),
        (lambda: RowParallelLinear(nn.Linear(6, 8), FOUR), "tp=4 does not divide the 6 inputs"),
        (lambda: FOUR.shard(torch.ones(2, 6), tp=1), r"divide the 6 entries on axis 1 of \[2, 6\]"),
        (lambda: FOUR.shard(torch.ones(2, 6), dp=2), "dp names axis 2"),
        (lambda: FOUR.place("pp"), "group is 'pp', expected one of dp, tp, all"),
        (lambda: Mesh(dp=0), "dp is 0, expected a positive integer"),
        (lambda: Mesh(tp=2.0), "tp is 2.0, expected a positive integer"),
        (lambda: Mesh(tp=2, rank=2), "rank is 2, expected 0 to 1"),
        (lambda: Mesh().connect("gpu"), "device is 'gpu', expected"),
        (lambda: Mesh().connect("cpu", timeout=0), "timeout is 0, expected a positive"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
    assert Mesh.connected is None


def test_the_wrong_world_size_or_rank(monkeypatch):
    with pytest.raises(ValueError, match=r"needs 2 ranks, and the world size is 1.*--nproc-per-node 2"):
        Mesh(tp=2)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match="dp=2 x tp=2 needs 4 ranks, and the world size is 3"):
        Mesh(2, 2)
    with pytest.raises(ValueError, match="needs 4 ranks, and the world size is 3"):
        FOUR.connect("cpu")
    with pytest.raises(ValueError, match="cannot connect in the process of rank 1"):
        Mesh(dp=3, rank=0).connect("cpu")


def test_one_rank_needs_no_launcher():
    whole, x = nn.Linear(8, 8), torch.randn(3, 8)
    with Mesh().connect("cpu") as mesh:
        assert (mesh.device, mesh.providers) == ("cpu", [("CPUExecutionProvider", {})])
        for kind in (ColumnParallelLinear, RowParallelLinear):
            torch.testing.assert_close(kind(whole, mesh)(x), whole(x))
    assert not torch.distributed.is_initialized()
    with pytest.raises(RuntimeError, match="has no device until it is connected"):
        _ = mesh.device
