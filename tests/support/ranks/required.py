"""One rank of the required mesh cases: DEVICE FOLDER DPxTP,... CASES CASES.

Each rank runs its own graph, and holds its part of each result to the unsharded ops'. Every rank exports the
second list's cases. For the others one rank does, and the rest adapt its graph: exports are slow.
The graphs stay in FOLDER, where the test counts their all-reduces.
"""

import functools
import gc
import math
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import distributed, nn

import ortops
from ortops import _C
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


class Shard:
    """This rank's part of a case that `save_whole` has left in the folder."""

    def __init__(self, mesh, name, folder):
        self.mesh, self.by_rows = mesh, "+rows" in name
        self.op, inputs, self.options, self.all_wanted = torch.load(folder / f"{name}.pt", mmap=True)
        self.path = folder / f"{mesh.dp}x{mesh.tp}" / name / f"rank{mesh.rank}.onnx"
        self.inputs = {key: self.mine(key, x).contiguous() for key, x in inputs.items()}
        self.feed = {
            key: x.requires_grad_(x.is_floating_point())
            for key, x in self.inputs.items()
            if key not in PARAMETERS
        }
        whole_weights = all_weights(name, self.op, inputs, mesh.device)
        self.all_weights = [self.mine("weights", x).contiguous() for x in whole_weights]
        shape = self.all_weights[0].shape
        if self.op.endswith("attention"):
            self.options["index_offset"] = mesh.index_offset(shape[0], shape[2])
        if self.by_rows and self.options["causal"]:
            self.options["row_offset"] = mesh.tp_rank * shape[2]

    def mine(self, key, tensor):
        return self.mesh.shard(tensor, **split_axes(self.op, key, tensor, self.by_rows))

    def export(self):
        feed = self.feed | {"weights": self.all_weights[0]}
        export_gradients(
            Case(self.op, self.inputs, self.options),
            (feed,),
            self.path,
            None,
            list(feed),
            mesh=self.mesh,
            loss_group="dp" if "norm" in self.op else "all",
            check=False,
            verbose=False,
        )

    def adapt_export_of(self, rank):
        """Another rank's graph differs in its parameters, its offsets and its places in the groups."""
        model = onnx.load(self.path.with_name(f"rank{rank}.onnx"))
        for stored in (x for x in model.graph.initializer if x.name in PARAMETERS):
            stored.CopyFrom(numpy_helper.from_array(self.inputs[stored.name].numpy(force=True), stored.name))
        offsets = dict(
            zip(("batch_offset", "head_offset"), self.options.get("index_offset", ()), strict=False)
        )
        offsets |= {"row_offset": self.options["row_offset"]} if "row_offset" in self.options else {}
        model.graph.initializer.extend(
            numpy_helper.from_array(np.array(x), key) for key, x in offsets.items()
        )
        for node in (node for node in model.graph.node if node.domain == _C.DOMAIN):
            for index, argument in enumerate(_C.OPS[node.op_type].inputs):
                if argument.name in offsets:
                    node.input.extend([""] * (index + 1 - len(node.input)))
                    node.input[index] = argument.name
            if node.op_type == "AllReduce":
                attributes = {attribute.name: attribute for attribute in node.attribute}
                attributes["rank"].i = self.mesh.place(attributes["group"].s.decode()).rank
        onnx.save(model, self.path)

    def check(self):
        mesh, session = self.mesh, ortops.InferenceSession(self.path, self.mesh.providers)
        for index, (weights, wanted) in enumerate(zip(self.all_weights, self.all_wanted, strict=True)):
            results = session.run(list(wanted), self.feed | {"weights": weights})
            assert len(results) == len(session.get_outputs())
            parts = {}
            if mesh.dp > 1 and self.op.endswith("attention") and "bias" in self.inputs:  # the one sum in fp16
                part = in_eager_mode(self.op, self.inputs, self.options, weights)["bias.grad"]
                parts["bias.grad"] = sharding.all_reduce(part.float().abs() / mesh.size, mesh, "dp")
            for (key, whole), actual in zip(wanted.items(), results, strict=True):
                if key == "loss":
                    count = wanted["output"].numel()
                    torch.testing.assert_close(actual / count, whole / count, rtol=1e-3, atol=1e-6)
                else:
                    own = self.mine(key.removesuffix(".grad"), whole)
                    assert_equal(key, actual, own, index == 0, parts.get(key, 0))


@contextmanager
def naming(name, mesh):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{name} on {mesh}: {error!r}").with_traceback(error.__traceback__) from None


def run_cases(mesh, folder, names, exported_by_all):
    """The ranks take turns at the work that one of them does for all."""
    turns = {name: index % mesh.size for index, name in enumerate(names)}
    for name in names:
        if turns[name] == mesh.rank and not (path := folder / f"{name}.pt").exists():  # from an earlier mesh
            with naming(name, mesh):
                save_whole(name, path, mesh.device)
    distributed.barrier()
    exported = [name for name in names if turns[name] == mesh.rank or name in exported_by_all]
    for name in exported:
        with naming(name, mesh):
            Shard(mesh, name, folder).export()
    distributed.barrier()
    for name in names:
        with naming(name, mesh):
            shard = Shard(mesh, name, folder)
            if name not in exported:
                shard.adapt_export_of(turns[name])
            shard.check()


def main(device, folder, layouts, names, exported_by_all):
    torch.set_num_threads(1)
    quick_exports.install()
    gc.freeze()
    for layout in layouts.split(","):
        with ortops.Mesh(*map(int, layout.split("x"))).connect(device, timeout=240) as mesh:
            run_cases(mesh, Path(folder), names.split(), exported_by_all.split())


if __name__ == "__main__":
    quick_exports.on_one_stack_chunk(main)(*sys.argv[1:])
