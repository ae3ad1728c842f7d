"""export_gradients on ordinary modules: its outputs, its arguments and what it refuses."""

import copy

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortops
from ortops.export import ParityError, export_gradients, functional, sharding
from ortops.export.ops import matmul
from ortops.export.verify import parity
from tests.support.gradient_graphs import Function, assert_like_autograd, run_by_name, square
from tests.support.harness import PROVIDERS, each_device, op_types, open_session
from tests.support.models import initialised

X = torch.randn(3, 5, 16)


@each_device
def test_a_torch_layer_goes_onto_our_ops_and_takes_any_shape(tmp_path, device, capsys):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    state, path = copy.deepcopy(layer.state_dict()), tmp_path / "layer.onnx"
    axes = {"src": {0: "batch", 1: "sequence"}}
    report = export_gradients(layer, X.clone().requires_grad_(), path, axes, loss=square)
    assert (report.fused["AttentionGrad"], report.fused["LayerNormGrad"], report.checked_length) == (
        1,
        2,
        300,
    )
    assert "gradients up to" in capsys.readouterr().err
    assert layer.training and all(parameter.grad is None for parameter in layer.parameters())
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)

    session = open_session(path, device)
    assert [entry.name for entry in session.get_outputs()][:3] == ["loss", "output", "src.grad"]
    for shape in [(1, 1, 16), (4, 37, 16)]:
        feed = {"src": torch.randn(shape, requires_grad=True)}
        assert_like_autograd(run_by_name(session, feed), layer, feed, square)


def text(model, batch, length):
    ids, mask = torch.randint(3, 99, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    ids[-1, -2:] = mask[-1, -2:] = 0
    labels = {"labels": ids.masked_fill(mask == 0, -100)} if hasattr(model, "lm_head") else {}
    return {
        name: x.to(model.device) for name, x in ({"input_ids": ids, "attention_mask": mask} | labels).items()
    }


def text_loss(result):
    return result.loss if "loss" in result else result.last_hidden_state[:, 0, :7].square().mean()


@each_device
@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "t5_encoder"])
def test_hugging_face_models(tmp_path, device, family):
    layers = 2 if family == "t5_encoder" else 1  # T5's add up the gradient of one position bias
    model, path = initialised(family, layers), tmp_path / "model.onnx"
    example, other = text(model, 2, 7), text(model, 3, 12)
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    report = export_gradients(model, example, path, axes, loss=text_loss, verbose=False)
    assert report.fused["AttentionGrad"] == layers
    model.config.use_cache = False
    assert_like_autograd(run_by_name(open_session(path, device), other), model, other, text_loss)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "dtype"), [("bert", torch.float16), ("llama", torch.bfloat16)], ids=str)
def test_16_bit_models_on_a_gpu_and_as_cuda_graphs(tmp_path, family, dtype):
    model, path = initialised(family, layers=1).to("cuda", dtype), tmp_path / "model.onnx"
    report = export_gradients(model, text(model, 2, 7), path, loss=text_loss, verbose=False)
    assert report.checked_on == "CUDAExecutionProvider"
    plain, replayed = (open_session(path, "cuda", cuda_graph=flag) for flag in (False, True))
    for _ in range(3):
        feed = text(model, 2, 7)
        torch.testing.assert_close(run_by_name(replayed, feed), run_by_name(plain, feed))
    assert replayed.graph_count == 1


def test_tied_frozen_and_unused_parameters(tmp_path):
    def function(x, first, tied, frozen, norm, unused):
        with torch.no_grad():
            constant = first(x)
        return square(tied(frozen(norm(first(x)))) * constant + first(x).detach())

    layers = {name: nn.Linear(16, 16) for name in ("first", "tied", "frozen", "unused")}
    layers["tied"].weight = layers["first"].weight
    layers["frozen"].requires_grad_(False)
    module = Function(function, **layers, norm=nn.LayerNorm(16).requires_grad_(False))
    export_gradients(module, X, tmp_path / "model.onnx", verbose=False)
    session = open_session(tmp_path / "model.onnx", "cpu")
    results = run_by_name(session, {"x": X})
    assert list(results) == [
        "loss",
        *(f"layers.{n}.grad" for n in ("first.weight", "first.bias", "tied.bias")),
    ]
    assert_like_autograd(results, module, {"x": X})

    nn.init.normal_(layers["first"].weight)
    results = run_by_name(session, {"x": X, "layers.first.weight": layers["first"].weight})
    assert_like_autograd(results, module, {"x": X})


def test_an_input_or_a_parameter_may_be_a_result(tmp_path):
    module = Function(lambda x, layer: (square(layer(x)), x, layer.bias), layer=nn.Linear(16, 4))
    report = export_gradients(module, X, tmp_path / "model.onnx", verbose=False)
    _, x, bias, *_ = open_session(report.path, "cpu").run(None, {"x": X})
    torch.testing.assert_close([x, bias], [X, module.layers["layer"].bias])


TARGETS = torch.tensor([[1, -100, 4, 4, 0]] * 3)
STANDARD_OPS = {
    "cross_entropy": lambda x: F.cross_entropy(x.flatten(0, 1), TARGETS.flatten(), label_smoothing=0.1),
    "cross_entropy_2d": lambda x: F.cross_entropy(x.mT, TARGETS),
    "group_norm": lambda x: square(F.group_norm(x.mT, 4) * x.mT),
    "slices": lambda x: (
        square(x[1:, -3:-1, :99]) + square(x[:, -9:, 1::2]) + square(torch.cat([x[:, 7:], x], 1))
    ),
    "selections": lambda x: square(x[-1, :, 3]) + square(x[:, 0]),
    "embedding": lambda x: square(F.embedding(TARGETS.clamp(min=0), x[0], padding_idx=1) * x),
    "unfused_attention": lambda x: square(F.scaled_dot_product_attention(*[x[None, ..., :5]] * 3)),
}


@each_device
@pytest.mark.parametrize("name", STANDARD_OPS)
def test_standard_ops(tmp_path, device, name):
    module, feed = Function(STANDARD_OPS[name]), {"x": X.clone().requires_grad_()}
    export_gradients(module, feed, tmp_path / "model.onnx", verbose=False)
    session = ortops.InferenceSession(tmp_path / "model.onnx", [PROVIDERS[device]])
    assert_like_autograd(run_by_name(session, feed), module, feed)


@each_device
@pytest.mark.parametrize("length", [2, 5])
def test_slices_of_a_dynamic_axis(tmp_path, device, length):
    def function(x):
        parts = [x[:, 1:] * x[:, :-1], x[:, -1], x[:, 0] * x[:, 1], x[:, :4], x[:, -7:], x[..., 3:9]]
        return sum(map(square, parts))

    module, path = Function(function), tmp_path / "model.onnx"
    export_gradients(module, X[:, :length].clone().requires_grad_(), path, ({1: "sequence"},), verbose=False)
    session = ortops.InferenceSession(path, [PROVIDERS[device]])
    for other in (2, 3, 11):
        feed = {"x": torch.randn(3, other, 16, requires_grad=True)}
        assert_like_autograd(run_by_name(session, feed), module, feed)


def test_padding_that_becomes_slices_and_joins(tmp_path):
    def function(x):
        return square(F.pad(x.double(), (2, -3, -1, 0, 0, 1), value=0.5) * torch.arange(15))

    module, path, feed = Function(function), tmp_path / "model.onnx", {"x": X.clone().requires_grad_()}
    assert "Pad" not in export_gradients(module, feed, path, verbose=False).standard
    assert_like_autograd(run_by_name(ortops.InferenceSession(path), feed), module, feed)


def test_torchs_dropout_exports_only_unchecked_and_keeps_one_pattern(tmp_path):
    module, x, path = nn.Dropout(0.5), torch.rand(40, 50).add(1).requires_grad_(), tmp_path / "model.onnx"
    with pytest.raises(
        ValueError, match=r"draws random numbers \(aten.*call eval\(\) on it, or pass check=False"
    ):
        export_gradients(module, x, path, loss=torch.sum, verbose=False)
    export_gradients(module, x, path, loss=torch.sum, check=False, verbose=False)
    _, y, dx = ortops.InferenceSession(path, ["CPUExecutionProvider"]).run(None, {"input": x})
    assert 0.4 < (y == 0).float().mean() < 0.6
    torch.testing.assert_close(dx, 2.0 * (y != 0))


def quantised(x, layer):
    return functional.rms_norm_quant(layer(x), layer.bias)[1].sum()


@pytest.mark.parametrize(
    ("module", "options", "error", "message"),
    [
        (
            nn.Linear(16, 4),
            {},
            ValueError,
            r"loss: it is a torch.float32 tensor \[3, 5, 4\], expected a float scalar",
        ),
        (nn.Linear(16, 4), {"loss": lambda _: 1.0}, ValueError, "loss: it is 1.0, expected"),
        (nn.ReLU(), {"loss": square}, ValueError, "loss: it depends on no parameter or input"),
        (nn.BatchNorm1d(5), {"loss": square}, ValueError, "module: it writes to .*call eval"),
        (nn.Linear(16, 4), {"loss": square, "input_names": ["bias"]}, ValueError, "'bias' names two"),
        (
            nn.Linear(16, 4),
            {"loss": square, "input_names": ["a", "b"]},
            ValueError,
            "input_names has 2 names",
        ),
        (nn.Linear(16, 4), {"loss_group": "tp"}, ValueError, "loss_group is 'tp', expected"),
        (
            nn.Linear(16, 4),
            {"mesh": ortops.Mesh(2, rank=1)},
            RuntimeError,
            r"connect Mesh\(dp=2.*check=False",
        ),
        (
            Function(quantised, layer=nn.Linear(16, 8)),
            {},
            RuntimeError,
            "RMSNormQuant has no gradient for",
        ),
    ],
)
def test_refusals_leave_an_earlier_file_alone(tmp_path, module, options, error, message):
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        export_gradients(module, X, path, verbose=False, **options)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_the_check_finds_a_wrong_gradient(tmp_path, monkeypatch):
    rule = matmul.LINEAR._gradient

    def doubled(*arguments):
        found = rule.apply(*arguments)
        return found | {"bias": 2 * found["bias"]}

    monkeypatch.setattr(matmul.LINEAR, "_gradient", rule._replace(apply=doubled))
    with pytest.raises(ParityError, match=r"bias\.grad differs from eager torch's"):
        export_gradients(nn.Linear(16, 4), X, tmp_path / "model.onnx", loss=square, verbose=False)
    assert not list(tmp_path.iterdir())


def self_attention(x, q, k, v):
    heads = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in (q, k, v))
    return F.scaled_dot_product_attention(*heads, is_causal=True)


def with_frozen_values():
    layers = {name: nn.Linear(16, 16).requires_grad_(name != "v") for name in "qkv"}
    return Function(self_attention, **layers)


@each_device
def test_gradients_that_are_all_zero_for_a_lone_token(tmp_path, device):
    module, path = with_frozen_values(), tmp_path / "model.onnx"
    export_gradients(module, X, path, ({0: "batch", 1: "sequence"},), loss=square, verbose=False)
    session, feed = open_session(path, device), {"x": torch.randn(2, 7, 16)}
    assert_like_autograd(run_by_name(session, feed), module, feed, square)
    assert run_by_name(session, {"x": X[:, :1].clone()})["layers.q.weight.grad"].abs().max() < 1e-6


def test_the_check_finds_a_gradient_that_should_be_zero(tmp_path, monkeypatch):
    open_file = parity.open_file

    def wrong_for_a_lone_token(*arguments):
        def run(example):
            *others, last = run_file(example)
            return [*others, last + 1e-4 * (example.leaves()[0].shape[1] == 1)]

        run_file = open_file(*arguments)
        return run

    monkeypatch.setattr(parity, "open_file", wrong_for_a_lone_token)
    with pytest.raises(ParityError, match=r"grad differs .* shapes \[\[\d, 1, 16\]\]"):
        export_gradients(with_frozen_values(), X, tmp_path / "model.onnx", ({1: "sequence"},), loss=square)


def test_a_refusal_in_fp16_names_underflow(tmp_path):
    arguments = with_frozen_values().half(), X.half(), tmp_path / "model.onnx"
    with pytest.raises(ParityError, match="scale the loss up"):
        export_gradients(*arguments, loss=lambda y: 1e-3 * square(y))
    assert max(export_gradients(*arguments, loss=lambda y: 1e3 * square(y)).errors.values()) < 1e-2


class Clipped(torch.autograd.Function):
    """Its backward pass is the true one on small gradients only."""

    @staticmethod
    def forward(ctx, x, limit):
        ctx.limit = limit
        return x * 1

    @staticmethod
    def backward(ctx, upstream):
        return upstream.clamp(-ctx.limit, ctx.limit), None


def test_a_custom_backward_pass_is_exported(tmp_path):
    clipped = Clipped.apply
    module, x = Function(lambda x: square(clipped(x, 50.0))), X.clone().requires_grad_()
    report = export_gradients(module, x, tmp_path / "model.onnx", check=False, verbose=False)
    large = (X * 1e5).requires_grad_()
    (expected,) = torch.autograd.grad(module(large), large)
    (found,) = ortops.InferenceSession(report.path).run(["x.grad"], {"x": large.detach()})
    assert expected.max() == 50
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("place", ["tensor", "parameter", "module"])
def test_backward_hooks_are_refused(tmp_path, place):
    def clip(gradient):
        return gradient.clamp(-50, 50)

    module = nn.Sequential(
        nn.Linear(16, 4), Function(lambda y: (place == "tensor" and y.register_hook(clip), y)[1])
    )
    if place == "parameter":
        module[0].weight.register_hook(clip)
    if place == "module":
        module[0].register_full_backward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"hook.*, which a graph cannot hold"):
        export_gradients(module, X, tmp_path / "model.onnx", loss=square, verbose=False)


def test_one_process_exports_any_ranks_graph(tmp_path):
    mesh, path = ortops.Mesh(2, 2, rank=3), tmp_path / "rank3.onnx"
    up, down = nn.Linear(16, 32), nn.Linear(32, 16)
    mlp = nn.Sequential(sharding.ColumnParallelLinear(up, mesh), sharding.RowParallelLinear(down, mesh))
    export_gradients(mlp, X, path, loss=square, mesh=mesh, check=False, external_data=True, verbose=False)
    assert op_types(path).count("AllReduce") == 3
    (weight,) = (tensor for tensor in onnx.load(path).graph.initializer if tensor.name == "0.weight")
    assert onnx.numpy_helper.to_array(weight).tolist() == up.weight[16:].tolist()
    with pytest.raises(Exception, match=r"no group 'tp' is registered for the CPU: call ortops\.Mesh"):
        open_session(path, "cpu").run(None, {"input": X})
