"""What export_gradients fuses between the layers, and the memory that a session of its graph takes."""

import functools
import json

import onnx
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import ortops
from ortops.export import export_gradients
from ortops.runtime import session as sessions
from tests.support.gradient_graphs import Function, assert_like_autograd, run_by_name, square
from tests.support.harness import PROVIDERS, attributes_of, each_device, open_session
from tests.support.models import DECODER
from tests.support.rotary_models import NEAR_MISSES, SPELLINGS, Rotary, halves, in_pairs

X = torch.randn(3, 7, 32)
AXES = {0: "batch", 1: "sequence"}
FUSED_SPELLINGS = ["halves", "narrow tables", "adjacent", "partial halves", "partial and adjacent"]
FUSED_SPELLINGS += ["RMSNorm first", "LayerNorm first", "in pairs"]


def exported(folder, module, example, axes=None, **options):
    return export_gradients(module, example, folder / "model.onnx", axes, verbose=False, **options)


def rotary(arguments, trains_tables=False):
    module = Rotary(*arguments)
    module.cos.requires_grad_(trains_tables), module.sin.requires_grad_(trains_tables)
    return module


@pytest.mark.parametrize("name", FUSED_SPELLINGS)
def test_rope_and_its_norm_have_one_backward_node(tmp_path, name):
    arguments, *settings = (SPELLINGS | {"in pairs": ([in_pairs], 16, 1)})[name]
    report = exported(tmp_path, rotary(arguments), X, (AXES,), loss=square)
    assert attributes_of(report.path, "QKNormRoPEGrad", "rotary_dim", "interleaved") == [settings] * 2
    assert not any("Norm" in op and "RoPE" not in op for op in report.fused)


@pytest.mark.parametrize("name", [*NEAR_MISSES, "the other way round", "after a prefix"])
def test_near_misses_keep_their_gradients(tmp_path, name):
    report = exported(tmp_path, rotary((NEAR_MISSES | SPELLINGS)[name][0]), X, loss=square)
    assert report.fused["QKNormRoPEGrad"] == NEAR_MISSES.get(name, (0, 0))[1]


@pytest.mark.parametrize("writes_in_place", [False, True])
def test_tables_that_learn_get_their_gradients(tmp_path, writes_in_place):
    class Given(nn.Module):
        def __init__(self):
            super().__init__()
            self.rotary = rotary(SPELLINGS["halves"][0])
            del self.rotary.cos

        def forward(self, x, cos):
            self.rotary.cos = cos
            y = self.rotary(x)
            self.rotary.cos = None
            return square(y.clone().mul_(2) if writes_in_place else y)

    module, feed = Given(), {"x": X / 4, "cos": torch.randn(7, 16, requires_grad=True)}
    module.rotary.cos = None
    assert_like_autograd(
        run_by_name(open_session(exported(tmp_path, module, feed).path, "cpu"), feed), module, feed
    )
    report = exported(tmp_path, rotary(SPELLINGS["halves"][0], trains_tables=True), X, loss=square)
    assert "QKNormRoPE" not in report.fused


def attend(x, q, k, v, detached):
    """With a detach between a layer and what would be fused with it."""

    def cut(name, y):
        return y.detach() if name == detached else y

    def heads(name, layer):
        return cut(name, layer(x)).unflatten(2, (2, 16)).transpose(1, 2)

    tables = torch.linspace(-1, 1, 224).to(x).view(2, 7, 16)
    queries = heads("q", q) if detached == "q" else cut("rotated", halves(heads("q", q), None, *tables))
    y = F.scaled_dot_product_attention(queries, heads("k", k), heads("v", v), cut("bias", x[:, None, :, :7]))
    return square(y) + square(q(x) + k(x) + v(x))


@pytest.mark.parametrize("detached", ["q", "v", "rotated", "bias"])
def test_no_rewrite_reads_past_a_detach(tmp_path, detached):
    layers = {name: nn.Linear(32, 32) for name in "qkv"}
    module = Function(functools.partial(attend, detached=detached), **layers)
    feed = {"x": X.clone().requires_grad_()}
    session = open_session(exported(tmp_path, module, feed, check=False).path, "cpu")
    assert_like_autograd(run_by_name(session, feed), module, feed)


def decoder(kind=hf.LlamaForCausalLM, **settings):
    return kind(kind.config_class(**DECODER | settings, use_cache=False))


def tokens(batch, length, is_padded=False):
    ids = torch.randint(3, 99, (batch, length))
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    return {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100)} | (
        {"attention_mask": mask} if is_padded else {}
    )


@each_device
@pytest.mark.parametrize(
    ("kind", "settings", "is_padded", "is_dynamic"),
    [
        (hf.LlamaForCausalLM, {}, False, False),
        (hf.Qwen3ForCausalLM, {"tie_word_embeddings": True}, False, True),
        (hf.MistralForCausalLM, {"sliding_window": 5}, True, True),
    ],
    ids=["llama", "qwen3", "mistral"],
)
def test_no_stock_node_touches_a_decoders_activations(
    tmp_path, device, kind, settings, is_padded, is_dynamic
):
    model, example = decoder(kind, **settings), tokens(2, 200, is_padded)
    report = exported(tmp_path, model, example, dict.fromkeys(example, AXES) if is_dynamic else None)
    counts = {"QKNormRoPEGrad": 4, "ActivationGrad+swiglu": 2, "MatMul+residual": 6, "CrossEntropyGrad": 1}
    assert {op: report.fused[op] for op in counts} == counts
    assert not report.standard.keys() & {"Add", "Neg", "Exp", "Where", "ScatterElements", "LessOrEqual"}
    assert attributes_of(report.path, "ActivationGrad", "return_y") == [[1]] * 2
    for op in ("Attention", "AttentionGrad"):
        assert (
            attributes_of(report.path, op, "causal", "window") == [[1, settings.get("sliding_window", 0)]] * 2
        )
    feed = tokens(3, 11, is_padded) if is_dynamic else example
    assert_like_autograd(run_by_name(open_session(report.path, device), feed), model, feed, lambda y: y.loss)


def test_positions_that_restart_keep_their_sequences_apart(tmp_path):
    model, feed = decoder(num_hidden_layers=1), tokens(2, 9) | {"position_ids": torch.arange(9).repeat(2, 1)}
    session = open_session(exported(tmp_path, model, feed).path, "cpu")
    feed["position_ids"] %= 4
    assert_like_autograd(run_by_name(session, feed), model, feed, lambda y: y.loss)


LABELS = torch.tensor([[1, -100, 4, 4, 0, 2, 31]] * 3)
LOSSES = {
    "shifted": (lambda x: F.cross_entropy(x.float()[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten()), 1),
    "classes first": (lambda x: F.cross_entropy(x.mT, LABELS, reduction="sum", label_smoothing=0.2), 1),
    "unreduced": (
        lambda x: F.cross_entropy(x[0], LABELS[0].abs(), ignore_index=100, reduction="none")[1:].sum(),
        1,
    ),
    "weighted": (lambda x: F.cross_entropy(x[0], LABELS[0], torch.arange(32).to(x)), 0),
    "soft targets": (lambda x: F.cross_entropy(x[0], x[1].softmax(-1)), 0),
}


@pytest.mark.parametrize("name", LOSSES)
def test_forms_of_cross_entropy(tmp_path, name):
    (function, count), feed = LOSSES[name], {"x": X.clone().requires_grad_()}
    report = exported(tmp_path, module := Function(function), feed)
    assert (report.fused["CrossEntropyGrad"], len(report.left)) == (count, 1 - count)
    assert_like_autograd(
        run_by_name(ortops.InferenceSession(report.path, [PROVIDERS["cpu"]]), feed), module, feed
    )


def test_16_bit_logits_are_never_widened(tmp_path):
    report = exported(tmp_path, decoder(num_hidden_layers=1).half(), tokens(2, 9))
    values = onnx.load(report.path).graph.value_info
    wide = [x.type.tensor_type for x in values if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    assert wide and not any(size.dim_value == 99 for x in wide for size in x.shape.dim)


@each_device
def test_a_graph_without_results_and_stored_parameters(tmp_path, device):
    model, feed = decoder(num_hidden_layers=1), tokens(2, 9)
    model.unused = nn.Parameter(torch.ones(2))
    report = exported(tmp_path, model, feed, with_results=False, store_parameters=False)
    session, parameters = (
        open_session(report.path, device, cuda_graph=device == "cuda"),
        dict(model.named_parameters()),
    )
    assert [x.name for x in session.get_overridable_initializers()] == ["unused"]
    results = run_by_name(session, feed | parameters)
    assert "logits" not in results
    assert_like_autograd(results, model, feed, lambda y: y.loss)
    with pytest.raises(ValueError, match=r"expected .*lm_head\.weight"):
        session.run(None, feed)


def test_a_session_takes_each_weights_gradient_in_its_turn(tmp_path, monkeypatch):
    """So that its operands can be freed."""
    model, feed = decoder(), tokens(2, 9)
    path, options = exported(tmp_path, model, feed, check=False).path, sessions.quiet_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    monkeypatch.setattr(sessions, "quiet_options", lambda: options)
    session = ortops.InferenceSession(path, [PROVIDERS["cpu"]])
    session.run(None, feed)
    with open(session.end_profiling()) as profile:
        ran = [x["name"].removesuffix("_kernel_time") for x in json.load(profile) if x["cat"] == "Node"]
    ours = [node.name for node in onnx.load(path).graph.node if node.domain]
    assert [name for name in ran if name in ours] == ours


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_the_gradient_of_the_logits_takes_their_place(tmp_path):
    def function(x, head):
        return F.cross_entropy(head(x).float(), x[:, 0].long() * 0)

    module, x = Function(function, head=nn.Linear(8, 1 << 16)).half(), torch.randn(8192, 8).half()
    path = exported(tmp_path, module, x, check=False).path
    session, before = open_session(path, "cuda"), torch.cuda.mem_get_info()[0]
    for _ in range(3):
        session.run(None, {"x": x})
    assert 1 << 30 <= before - torch.cuda.mem_get_info()[0] < 1.4 * (1 << 30)
