"""One of two ranks, for the parallel layers and for mistakes: DEVICE FOLDER."""

import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import ortops
from ortops.export import export_gradients, reference, sharding, to_onnx
from tests.support import cases
from tests.support.harness import node_model
from tests.support.ranks.faults import all_reduce_model


def gated_mlp(mesh, folder):
    """In eager torch, under torch.compile's tracing, and as a graph for inference."""
    up, down, x = nn.Linear(16, 48), nn.Linear(24, 16), torch.randn(3, 5, 16)
    up, down, x = up.to(mesh.device), down.to(mesh.device), x.to(mesh.device).requires_grad_()
    mlp = nn.Sequential(
        sharding.ColumnParallelLinear(up, mesh, activation="swiglu"), sharding.RowParallelLinear(down, mesh)
    )

    def whole(x):
        return down(reference.linear(x, up.weight, up.bias, activation="swiglu"))

    dx, dup, ddown, dbias = torch.autograd.grad(
        whole(x).square().sum(), [x, up.weight, down.weight, down.bias]
    )
    wanted = [
        dx,
        torch.cat([mesh.shard(half, tp=0) for half in dup.chunk(2)]),
        mesh.shard(ddown, tp=1),
        dbias,
    ]
    for run in (mlp, torch.compile(mlp, backend="aot_eager", fullgraph=True)):
        found = torch.autograd.grad(run(x).square().sum(), [x, mlp[0].weight, mlp[1].weight, mlp[1].bias])
        torch.testing.assert_close(list(found), wanted)

    path = folder / f"mlp{mesh.rank}.onnx"
    assert to_onnx(mlp, x, path, ({1: "sequence"},), verbose=False).fused["AllReduce"] == 1
    for cuda_graph in {False, mesh.device != "cpu"}:
        session = ortops.InferenceSession(path, mesh.providers, cuda_graph)
        for _ in range(3):
            other = torch.randn(3, 9, 16).to(mesh.device)
            torch.testing.assert_close(session.run(None, {"input": other}), [whole(other)])
    return session, {"input": other}


def sums_of_each_dtype(mesh):
    for dtype in cases.FLOATS:
        model = node_model("AllReduce", {"x": dtype}, {"y": dtype}, **mesh.place("all")._asdict())
        session = ortops.InferenceSession(model.SerializeToString(), mesh.providers)
        for shape in [(), (0, 3), (7,), (1025, 1031)]:
            parts = torch.randn(2, *shape).to(mesh.device, dtype)
            for total in (
                session.run(None, {"x": parts[mesh.rank]})[0],
                sharding.all_reduce(parts[mesh.rank], mesh, "all"),
            ):
                torch.testing.assert_close(total, parts[0] + parts[1], rtol=0, atol=0)


def mistakes(mesh, folder):
    model = all_reduce_model(group="tp", size=2, rank=1 - mesh.rank)
    with pytest.raises(
        Exception,
        match=f"for rank {1 - mesh.rank} of 2 in the group 'tp', and this process is rank {mesh.rank}",
    ):
        ortops.InferenceSession(model, mesh.providers).run(None, {"x": torch.ones(2)})
    with pytest.raises(RuntimeError, match="is connected already"):
        ortops.Mesh(dp=2).connect()

    layer, path = sharding.ColumnParallelLinear(nn.Linear(8, 8), mesh), folder / f"layer{mesh.rank}.onnx"
    arguments = {
        "module": layer,
        "args": torch.randn(3, 8),
        "path": path,
        "loss": torch.mean,
        "mesh": mesh,
        "verbose": False,
    }
    with pytest.raises(ValueError, match=r'ranks have different losses.*loss_group="all"'):
        export_gradients(**arguments)
    assert not path.exists()
    export_gradients(**arguments, loss_group="all")
    assert [node.op_type for node in onnx.load(path).graph.node].count("AllReduce") == 1


def main(device, folder):
    torch.manual_seed(0)
    with ortops.Mesh(tp=2).connect(device, timeout=120) as mesh:
        session, feed = gated_mlp(mesh, Path(folder))
        before = session.run(None, feed)
        sums_of_each_dtype(mesh)
        mistakes(mesh, Path(folder))
    with pytest.raises(Exception, match="no group 'tp' is registered"):
        session.run(None, feed)
    with mesh.connect(device, timeout=120):
        torch.testing.assert_close(session.run(None, feed), before)


if __name__ == "__main__":
    main(*sys.argv[1:])
