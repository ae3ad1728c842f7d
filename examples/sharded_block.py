"""Exports each rank's forward and backward pass of a transformer block, and trains it in ONNX Runtime.

    torchrun --standalone --nproc-per-node 4 examples/sharded_block.py --dp 2 --tp 2

Each rank also trains the whole block in plain torch, and compares the losses.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ortops
from ortops.export import export_gradients, functional, reference
from ortops.export.sharding import ColumnParallelLinear, RowParallelLinear

WIDTH, HEADS, HIDDEN, BATCH, LENGTH = 256, 8, 512, 8, 64
DROPOUT, LEARNING_RATE = 0.1, 2.0


class Block(nn.Module):
    """The whole block, in plain torch."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor, target: Tensor, seed: Tensor) -> Tensor:
        qkv = self.qkv(self.first_norm(x))
        x = x + self.out(
            reference.self_attention(qkv, num_heads=HEADS, causal=True, dropout=DROPOUT, seed=seed)
        )
        return F.mse_loss(x + self.down(F.gelu(self.up(self.second_norm(x)))), target)


class ShardedBlock(nn.Module):
    """One rank's heads and hidden columns of that block. Every rank has all of the norms."""

    def __init__(self, whole: Block, mesh: ortops.Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.first_norm, self.second_norm = copy.deepcopy((whole.first_norm, whole.second_norm))
        self.qkv = ColumnParallelLinear(whole.qkv, mesh, heads=(HEADS, HEADS, HEADS))
        self.out = RowParallelLinear(whole.out, mesh, heads=HEADS)
        self.up = ColumnParallelLinear(whole.up, mesh, activation="gelu")
        self.down = RowParallelLinear(whole.down, mesh)

    def forward(self, x: Tensor, target: Tensor, seed: Tensor) -> Tensor:
        heads = HEADS // self.mesh.tp
        mixed = functional.self_attention(
            self.qkv(self.first_norm(x)),
            num_heads=heads,
            causal=True,
            dropout=DROPOUT,
            seed=seed,
            index_offset=self.mesh.index_offset(x.shape[0], heads),  # so that it drops what the whole would
        )
        x = x + self.out(mixed)
        return F.mse_loss(x + self.down(self.up(self.second_norm(x))), target)


def train(mesh: ortops.Mesh, path: Path, steps: int) -> float:
    """Returns the largest relative difference between the two losses."""
    torch.manual_seed(0)  # every rank makes the same block and data
    whole, x = Block().to(mesh.device), torch.randn(BATCH, LENGTH, WIDTH).to(mesh.device)
    target = 0.5 * x.flip(-1)
    block = ShardedBlock(whole, mesh)
    feed = {
        "x": mesh.shard(x, dp=0),
        "target": mesh.shard(target, dp=0),
        "seed": torch.tensor(0).to(mesh.device),
    }
    export_gradients(block, feed, path, mesh=mesh, verbose=mesh.rank == 0)

    session = ortops.InferenceSession(path, mesh.providers)
    parameters = dict(block.named_parameters())
    optimisers = [torch.optim.SGD(module.parameters(), LEARNING_RATE) for module in (block, whole)]
    worst = 0.0
    for step in range(steps):
        feed["seed"].fill_(step)
        loss, *gradients = session.run(["loss", *(f"{name}.grad" for name in parameters)], feed | parameters)
        for parameter, gradient in zip(parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        plain = whole(x, target, feed["seed"])
        plain.backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        worst = max(abs(loss.item() / plain.item() - 1), worst)
        if mesh.rank == 0:
            print(f"step {step}: loss {loss.item():.6f}, unsharded in plain torch {plain.item():.6f}")
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dp", type=int, default=1, help="ranks that split the batch")
    parser.add_argument("--tp", type=int, default=1, help="ranks that split the heads")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default each rank's own GPU, else the CPU")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for another rank")
    arguments = parser.parse_args()
    try:
        mesh = ortops.Mesh(arguments.dp, arguments.tp)
        with (
            mesh.connect(arguments.device, timeout=arguments.timeout),
            tempfile.TemporaryDirectory() as folder,
        ):
            worst = train(mesh, Path(folder, f"rank{mesh.rank}.onnx"), arguments.steps)
    except (ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    if not worst < 1e-4:
        sys.exit(f"error: the losses differ by {worst:.1e}")


if __name__ == "__main__":
    main()
