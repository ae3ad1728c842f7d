"""A small language model learns on our ops as it does on plain torch's."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ortops.export import export_gradients, functional
from tests.support import memo
from tests.support.harness import each_device, on_gpu, open_session

WORDS, WIDTH, HEADS, LENGTH, STEPS = 24, 64, 4, 16, 60


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, 1e-6)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.zeros(1, HEADS, LENGTH, LENGTH))

    def plain(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones_like(self.bias, dtype=torch.bool).triu(1)
        weights = (q @ k.mT / q.shape[-1] ** 0.5 + self.bias).masked_fill(future, -torch.inf).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        gate, up = self.up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)

    def ours(self, x):
        def linear(x, layer, **options):
            return functional.linear(x, layer.weight, layer.bias, **options)

        qkv = linear(functional.layer_norm(x, self.first_norm.weight, self.first_norm.bias), self.qkv)
        mixed = functional.self_attention(qkv, num_heads=HEADS, causal=True, bias=self.bias)
        y, x = functional.rms_norm(linear(mixed, self.out), self.second_norm.weight, residual=x)
        return x + linear(linear(y, self.up, activation="swiglu"), self.down)


class Model(nn.Module):
    def __init__(self, on_our_ops):
        super().__init__()
        torch.manual_seed(1)
        self.on_our_ops = on_our_ops
        self.words, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Layer(), Layer()])

    def forward(self, ids):
        x = self.words(ids[:, :-1])
        for layer in self.layers:
            x = layer.ours(x) if self.on_our_ops else layer.plain(x)
        if self.on_our_ops:
            odds = functional.softmax(functional.matmul(x, self.words.weight, trans_b=True), scale=1 / 16)
        else:
            odds = (x @ self.words.weight.T / 16).softmax(-1)
        return F.nll_loss(odds.float().log().flatten(0, 1), ids[:, 1:].flatten())


def batches(device):
    """Each sequence repeats three words, which only attention can use."""
    generator = torch.Generator().manual_seed(2)
    for _ in range(STEPS):
        yield torch.randint(WORDS, (16, 3), generator=generator).repeat(1, 6)[:, : LENGTH + 1].to(device)


def loss_curve(model, device, loss_and_gradients):
    """The optimiser has its own weights, in at least fp32."""
    weights = [
        x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True) for x in model.parameters()
    ]
    optimiser, losses = torch.optim.Adam(weights, 3e-3, eps=1e-5), []
    for ids in batches(device):
        loss, *gradients = loss_and_gradients(ids)
        losses.append(loss.item())
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.to(weight.dtype)
        optimiser.step()
        for parameter, weight in zip(model.parameters(), weights, strict=True):
            parameter.detach().copy_(weight)
    return torch.tensor(losses)


def by_autograd(model):
    return lambda ids: [loss := model(ids), *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.fixture(scope="module")
def plain_curve():
    model = Model(on_our_ops=False).double()
    curve = loss_curve(model, "cpu", by_autograd(model))
    assert curve[-5:].mean() < math.log(WORDS) - 1  # well below guessing
    return curve


@each_device
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)], ids=str)
def test_eager_training_follows_plain_torch(plain_curve, device, dtype, tolerance):
    model = Model(on_our_ops=True).to(device, dtype)
    torch.testing.assert_close(
        loss_curve(model, device, by_autograd(model)), plain_curve, rtol=tolerance, atol=0
    )


@each_device
def test_compiled_training_follows_plain_torch(plain_curve, device):
    model = Model(on_our_ops=True).to(device)
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(
        loss_curve(model, device, by_autograd(compiled)), plain_curve, rtol=1e-4, atol=0
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @memo.seeded
    def export(device, dtype):
        model, path = Model(on_our_ops=True).to(device, dtype), tmp_path_factory.mktemp(device) / "model.onnx"
        return export_gradients(model, next(batches(device)), path, verbose=False)

    return export


@pytest.mark.parametrize("form", ["cpu", on_gpu("cuda"), on_gpu("cuda-graph"), on_gpu("cuda-graph-bfloat16")])
def test_training_in_a_session_follows_plain_torch(plain_curve, exported, form):
    device, *traits = form.split("-")
    dtype, tolerance = (torch.bfloat16, 3e-2) if "bfloat16" in traits else (torch.float32, 1e-4)
    model, report = Model(on_our_ops=True).to(device, dtype), exported(device, dtype)
    counts = {"AttentionGrad": 2, "LayerNormGrad": 2, "RMSNormGrad": 2, "SoftmaxGrad": 1}
    assert {op: report.fused[op] for op in counts} == counts

    session, parameters = (
        open_session(report.path, device, cuda_graph="graph" in traits),
        dict(model.named_parameters()),
    )
    outputs = ["loss", *(f"{name}.grad" for name in parameters)]
    curve = loss_curve(model, device, lambda ids: session.run(outputs, {"ids": ids} | parameters))
    torch.testing.assert_close(curve, plain_curve, rtol=tolerance, atol=0)
    assert session.graph_count == ("graph" in traits)
