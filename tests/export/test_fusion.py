"""What to_onnx moves onto the ops, and what it must leave. Each export checks itself against eager torch."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ortops.export import to_onnx
from tests.support.harness import each_device, op_types, open_session

WIDTH = 16


class Layers(nn.Module):
    """Some layers with random weights, and a function that wires them."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.wide, self.bare = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm, self.rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        return self.wiring(self, x)


def export(module, path, dtype=torch.float32, scale=1.0, **options):
    example, other = (scale * torch.randn(shape, dtype=dtype) for shape in ((2, 3, WIDTH), (3, 5, WIDTH)))
    axes = ({0: "batch", 1: "sequence"},)
    tolerance = 1e-5 if dtype == torch.float32 else 3e-3
    return to_onnx(
        module.to(dtype),
        example,
        path,
        axes,
        check_args=[other],
        tolerance=tolerance,
        verbose=False,
        **options,
    )


def pre_norm(m, x):
    h = x + m.a(x)
    return h + m.b(m.rms(h))


def sum_used_before_the_norm(m, x):
    h = x + m.a(x)
    early = h.sin()
    return m.norm(h) * early


def sum_changed_in_place(m, x):
    h = x + m.a(x)
    h[..., 0] = 5
    return m.norm(h)


def term_changed_in_place(m, x):
    a = m.a(x)
    h = x + a
    a.mul_(2)
    return m.norm(h), a


def matmul_used_twice(m, x):
    h = m.a(x)
    return F.gelu(h) + h


def halves(m, x, swap=False):
    gate, up = m.wide(x).chunk(2, -1)
    return F.silu(up) * gate if swap else up * F.silu(gate)


def mean_square(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True)


WIRINGS = {
    "post-norm": (
        lambda m, x: m.norm(x + m.b(F.gelu(m.a(x)))),
        ["LayerNorm+residual", "Linear", "Linear+gelu"],
    ),
    "pre-norm": (pre_norm, ["Linear", "Linear", "RMSNorm+residual"]),
    "early use of the sum": (sum_used_before_the_norm, ["LayerNorm+residual", "Linear"]),
    "two norms of a sum": (
        lambda m, x: [n(h) for h in [x + x.sin()] for n in (m.norm, m.rms)],
        ["LayerNorm+residual", "RMSNorm"],
    ),
    "broadcast add": (lambda m, x: m.norm(x + x[:1]), ["LayerNorm"]),
    "bias add": (lambda m, x: m.norm(x + m.gain), ["LayerNorm"]),
    "scalar add": (lambda m, x: m.norm(x + 1), ["LayerNorm"]),
    "scaled add": (lambda m, x: m.norm(torch.add(x, x.sin(), alpha=2)), ["AdaptiveNorm+residual"]),
    "sum changed in place": (sum_changed_in_place, ["LayerNorm", "Linear"]),
    "term changed in place": (term_changed_in_place, ["LayerNorm+residual", "Linear"]),
    "no weight": (lambda m, x: F.layer_norm(x, (WIDTH,)), ["LayerNorm"]),
    "in-place relu": (lambda m, x: m.a(x).relu_(), ["Linear+relu"]),
    "tanh gelu": (lambda m, x: F.gelu(m.a(x), approximate="tanh"), ["Linear+gelu_tanh"]),
    "matmul used twice": (matmul_used_twice, ["Linear"]),
    "two activations": (lambda m, x: F.relu(F.silu(m.a(x))), ["Linear+silu"]),
    "swiglu": (lambda m, x: F.silu(m.a(x)) * m.b(x), ["Linear+swiglu"]),
    "geglu": (lambda m, x: m.b(x) * F.gelu(m.a(x)), ["Linear+geglu"]),
    "gate of another input": (lambda m, x: F.silu(m.a(x)) * m.b(x.sin()), ["Linear", "Linear+silu"]),
    "gate with one bias": (lambda m, x: F.silu(m.a(x)) * m.bare(x), ["Linear+swiglu"]),
    "halves": (halves, ["Linear+swiglu"]),
    "swapped halves": (lambda m, x: halves(m, x, swap=True), ["Linear+swiglu"]),
    "quick gelu": (lambda m, x: (h := m.a(x)) * torch.sigmoid(1.702 * h), ["Linear+quick_gelu"]),
    "sliced gate": (lambda m, x: F.gelu((h := m.wide(x))[..., ::2]) * h[..., 1::2], ["Linear+geglu"]),
    "gate that is read too": (lambda m, x: (F.silu((h := m.wide(x))[..., :16]) * h[..., 16:], h), ["Linear"]),
    "LayerScale": (lambda m, x: m.norm(x + m.gain * m.a(x)), ["AdaptiveNorm+residual", "Linear"]),
    "gate for each token": (lambda m, x: m.norm(x + x.sin() * x.cos()), ["LayerNorm+residual"]),
    "gate for each position": (lambda m, x: m.norm(x + x[:1] * x.cos()), ["LayerNorm+residual"]),
    "scale and shift": (lambda m, x: m.rms(x) * (1 + (c := x.mean(1, True))) + c.sin(), ["AdaptiveNorm"]),
    "scale from the sum": (lambda m, x: m.norm(h := x + x.sin()) * h.mean(1, True), ["LayerNorm+residual"]),
    "flattened": (
        lambda m, x: m.norm((h := x.flatten(0, 1)) + m.a(h)).view_as(x),
        ["LayerNorm+residual", "Linear"],
    ),
    "rsqrt": (lambda m, x: x * torch.rsqrt(mean_square(x) + 0.1) * m.gain, ["RMSNorm"]),
    "sqrt": (lambda m, x: (1 + m.gain) * (x / (0.1 + (x * x).mean(2, keepdim=True)).sqrt()), ["RMSNorm"]),
    "another axis": (lambda m, x: x * torch.rsqrt(mean_square(x, 1) + 0.1) * m.gain, []),
    "another tensor": (lambda m, x: x.sin() * torch.rsqrt(mean_square(x) + 0.1) * m.gain, []),
    "eps outside the root": (lambda m, x: x / (mean_square(x).sqrt() + 0.1) * m.gain, []),
    "weight of full size": (lambda m, x: x * torch.rsqrt(mean_square(x) + 0.1) * x.cos(), ["RMSNorm"]),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_wirings(tmp_path, name):
    wiring, expected = WIRINGS[name]
    assert sorted(export(Layers(wiring), tmp_path / "model.onnx").fused.elements()) == expected


@pytest.mark.parametrize(
    ("options", "finish", "is_gemm"),
    [
        ({}, lambda y: y.flatten(2).mT, True),
        ({"bias": False}, lambda y: y.permute(0, 2, 3, 1).flatten(1, 2), True),
        ({}, lambda y: y.permute(0, 3, 2, 1).flatten(1, 2), False),  # column by column
        ({"padding": 1}, lambda y: y.flatten(2).mT, False),
        ({"stride": 2}, lambda y: y.flatten(2).mT, False),
        ({"groups": 3}, lambda y: y.flatten(2).mT, False),
    ],
)
def test_a_patch_embedding_is_a_gemm(tmp_path, options, finish, is_gemm):
    convolution = nn.Conv2d(3, 6, (2, 4), **{"stride": (2, 4)} | options)
    convolution.register_forward_hook(lambda _module, _inputs, y: finish(y))
    report = to_onnx(convolution, torch.randn(2, 3, 6, 8), tmp_path / "model.onnx", ({0: "batch"},))
    assert (report.fused["Linear"], report.standard["Conv"]) == (is_gemm, not is_gemm)


def positions(x, axis):
    return torch.arange(x.shape[axis]).flip(0)


@pytest.mark.parametrize(
    ("indexing", "becomes_gathers"),
    [
        (lambda x: x[positions(x, 0)[:, None, None, None], positions(x, 1)], True),
        (lambda x: x[positions(x, 0)[:, None], -1 - positions(x, 1)], True),
        (lambda x: x[torch.tensor([[1]]), positions(x, 1)], True),
        (lambda x: x[positions(x, 0), positions(x, 0)], False),
        (lambda x: x[positions(x, 0), positions(x, 1)[:, None]], False),
    ],
    ids=["mask", "negative", "one row", "diagonal", "transposed"],
)
def test_indexing_along_separate_axes_needs_no_gather_nd(tmp_path, indexing, becomes_gathers):
    report = export(Layers(lambda _, x: indexing(x)), tmp_path / "model.onnx")
    assert ("GatherND" not in report.standard) == becomes_gathers


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_default_eps_of_torchs_rms_norm(tmp_path, dtype):
    report = export(Layers(lambda m, x: m.rms(x)), tmp_path / "model.onnx", dtype, scale=1e-3)
    assert report.fused == {"RMSNorm": 1}


def test_joined_weights_are_stored_and_an_unused_sum_is_not_written(tmp_path):
    report = export(Layers(lambda m, x: m.norm(x + F.silu(m.a(x)) * m.b(x))), tmp_path / "model.onnx")
    graph = onnx.load(report.path).graph
    assert [(node.op_type, len(node.output)) for node in graph.node] == [("Linear", 1), ("LayerNorm", 1)]
    assert sorted(tuple(weight.dims) for weight in graph.initializer) == [(16,), (16,), (32,), (32, 16)]


def test_what_stays_is_reported_with_its_reason(tmp_path):
    module = nn.Sequential(nn.LayerNorm((3, WIDTH)), nn.GroupNorm(1, 3), nn.Linear(WIDTH, 4))
    report = to_onnx(module, torch.randn(2, 3, WIDTH), tmp_path / "model.onnx", verbose=False)
    assert report.fused == {"Linear": 1}
    assert [(left.module, left.kind) for left in report.left] == [("0", "LayerNorm"), ("1", "GroupNorm")]
    assert "does not normalise one axis" in str(report)

    report = to_onnx(
        nn.Linear(4, 4).double(), torch.randn(2, 4).double(), tmp_path / "model.onnx", verbose=False
    )
    assert "x has dtype float64" in report.left[0].reason
    assert op_types(report.path) == ["Gemm"]


def test_hooks_and_subclasses_keep_their_meaning(tmp_path):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    module = nn.Sequential(
        Doubled(WIDTH, WIDTH), nn.ReLU(), nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 4))
    )
    module[2].register_forward_hook(lambda _, __, y: y + 1)
    assert export(module, tmp_path / "model.onnx").fused == {"Linear": 2}


@each_device
@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_transformer_encoder(tmp_path, device, norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True, norm_first=norm_first)
    module = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    report = export(module, tmp_path / "model.onnx")
    assert report.fused["LayerNorm+residual"] == 4
    assert report.fused["Linear+relu"] == 2
    x = torch.randn(4, 9, WIDTH)
    torch.testing.assert_close(open_session(report.path, device).run(None, {"src": x})[0], module.eval()(x))
