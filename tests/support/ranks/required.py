"""One rank of the required mesh cases: DEVICE FOLDER DPxTP,... CASE ...

Each rank exports its own graph, runs it, and holds its part of each result to the unsharded ops'.
The graphs stay in FOLDER, where the test counts their all-reduces.
"""

import functools
import gc
import math
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import distributed, nn

import ortops
from ortops.export import export_gradients, functional, sharding
from tests.support import gradient_cases, quick_exports

PARAMETERS = ("weight", "bias")


class Case(nn.Module):
    """The loss is the mean of y * weights. Ones give the plain mean, others a random upstream gradient."""

    def __init__(self, op, inputs, options):
        super().__init__()
        self.function, self.options = getattr(functional, op), options
        for name in PARAMETERS:
            self.register_parameter(name, nn.Parameter(inputs[name].clone()) if name in inputs else None)

    def forward(self, given):
        inputs = {name: x for name, x in given.items() if name != "weights"}
        y = self.function(**inputs, **dict(self.named_parameters()), **self.options)
        return (y.float() * given["weights"]).mean(), y


def split_axes(op, name, tensor, by_rows):
    """The axes that dp and tp split, for an input, or for y and its weights."""
    if name == "seed" or ("norm" in op and name in PARAMETERS):
        return {}
    if name == "bias":
        return {"tp": 1}
    if "norm" in op:
        return {"dp": 0}
    if name == "mask":
        return {"dp": 0, "tp": 2 if by_rows and tensor.shape[2] > 1 else None}
    return {"dp": 0, "tp": (2 if by_rows else 1) if op == "softmax" else -2}


def in_eager_mode(op, inputs, options, weights):
    module = Case(op, inputs, options)
    given = {
        n: x.detach().requires_grad_(x.is_floating_point()) for n, x in inputs.items() if n not in PARAMETERS
    }
    loss, y = module(given | {"weights": weights})
    loss.backward()
    sources = given | dict(module.named_parameters())
    return {"loss": loss.detach(), "output": y.detach()} | {
        f"{n}.grad": x.grad for n, x in sources.items() if x.requires_grad
    }


def assert_equal(name, actual, wanted, is_random, parts=0):
    """Results may differ by the kernels' choice of tiles. A sum over ranks also rounds its `parts`' sizes."""
    size = wanted.float().square().mean().sqrt().item()
    assert size > 1e-4 or not is_random, f"{name} is too small to show an error"
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), name
    if math.isfinite(size) and torch.equal(actual, wanted):  # as most are, and the rest is slow
        return
    # Under a plain mean, some gradients cancel, and leave the rounding of their terms.
    scale = 2 * wanted.float().abs() + 4 * (size if is_random else max(size, 1e-2)) + parts / 2
    excess = (actual.float() - wanted.float()).abs() / (torch.finfo(wanted.dtype).eps * scale)
    assert excess.max() <= 1, f"{name} is wrong by {excess.max():.3g} times what is allowed"


@functools.cache
def weights_of(shape, is_random, device):
    """Times the number of elements, or fp16 would lose the gradients."""
    weights = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0)) if is_random else torch.ones(shape)
    )
    return weights.to(device) * weights.numel()


def all_weights(name, op, inputs, device):
    shape = (32, 128, 16, 64) if op.endswith("attention") else inputs["x"].shape
    return [weights_of(shape, is_random, device) for is_random in (True, False)[: 1 + ("mean" in name)]]


def save_whole(name, path, device):
    """The unsharded case, and its results under each of its weights."""
    torch.manual_seed(len(name))
    name_only, _, variant = name.partition("+")
    op, inputs, options = gradient_cases.required(name_only, full_mask="full_mask" in variant)
    inputs = {key: x.to(device) for key, x in inputs.items()}
    results = [
        in_eager_mode(op, inputs, options, weights) for weights in all_weights(name, op, inputs, device)
    ]
    torch.save((op, inputs, options, results), path)


def run_case(mesh, name, folder):
    op, inputs, options, all_wanted = torch.load(folder / f"{name}.pt", mmap=True)
    by_rows = "+rows" in name

    def mine(key, tensor):
        return mesh.shard(tensor, **split_axes(op, key, tensor, by_rows))

    own, own_options = {key: mine(key, x).contiguous() for key, x in inputs.items()}, dict(options)
    own_weights = [mine("weights", x).contiguous() for x in all_weights(name, op, inputs, mesh.device)]
    own_shape = own_weights[0].shape
    if op.endswith("attention"):
        own_options["index_offset"] = mesh.index_offset(own_shape[0], own_shape[2])
    if by_rows and options["causal"]:
        own_options["row_offset"] = mesh.tp_rank * own_shape[2]
    feed = {key: x.requires_grad_(x.is_floating_point()) for key, x in own.items() if key not in PARAMETERS}
    feed["weights"] = own_weights[0]
    path = folder / f"{mesh.dp}x{mesh.tp}" / name / f"rank{mesh.rank}.onnx"
    loss_group = "dp" if "norm" in op else "all"
    export_gradients(
        Case(op, own, own_options),
        (feed,),
        path,
        None,
        list(feed),
        mesh=mesh,
        loss_group=loss_group,
        check=False,
        verbose=False,
    )
    session = ortops.InferenceSession(path, mesh.providers)

    for index, (weights, wanted) in enumerate(zip(own_weights, all_wanted, strict=True)):
        results = session.run(list(wanted), feed | {"weights": weights})
        assert len(results) == len(session.get_outputs())
        parts = {}
        if mesh.dp > 1 and op.endswith("attention") and "bias" in inputs:  # the one sum in fp16
            part = in_eager_mode(op, own, own_options, weights)["bias.grad"]
            parts["bias.grad"] = sharding.all_reduce(part.float().abs() / mesh.size, mesh, "dp")
        for (key, whole), actual in zip(wanted.items(), results, strict=True):
            if key == "loss":
                count = wanted["output"].numel()
                torch.testing.assert_close(actual / count, whole / count, rtol=1e-3, atol=1e-6)
            else:
                assert_equal(
                    key, actual, mine(key.removesuffix(".grad"), whole), index == 0, parts.get(key, 0)
                )


@contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{case}: {error!r}") from error


def main(device, folder, layouts, *names):
    torch.set_num_threads(1)
    quick_exports.install()
    gc.freeze()
    for layout in layouts.split(","):
        with ortops.Mesh(*map(int, layout.split("x"))).connect(device, timeout=240) as mesh:
            for name in names[mesh.rank :: mesh.size]:  # one rank works each out for all ranks and meshes
                if not (path := Path(folder, f"{name}.pt")).exists():
                    with naming(f"{name}, unsharded"):
                        save_whole(name, path, mesh.device)
            distributed.barrier()
            for name in names:
                with naming(f"{name} on {mesh}"):
                    run_case(mesh, name, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
