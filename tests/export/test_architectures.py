"""Transformers that no rewrite knows by name: what a layer comes to, and packing under any mask."""

import itertools
from collections import Counter

import onnx
import pytest
import torch

import ortops
from ortops.export import export_pretrained, to_onnx
from ortops.verify.difference import relative_error
from tests.support import architectures, plain_exports, plain_transformers
from tests.support.architectures import ARCHITECTURES
from tests.support.harness import attributes_of, each_device, on_gpu, open_session, run_stock

AXES = {0: "batch", 1: "sequence"}
KEYS = torch.arange(40)
# Full, padded on the right and on the left, and with holes that are longer than a window.
MASK = torch.stack([KEYS < 40, KEYS < 13, KEYS > 22, (KEYS < 5) | (KEYS % 17 < 3)]).long()
MODES = pytest.mark.parametrize("mode", ["cpu", on_gpu("cuda-graph")])


def nodes_of(path):
    return onnx.load(path).graph.node


def layer_of(path):
    """The nodes that the second attention needs and the first does not, but for masks and tables."""
    nodes = list(nodes_of(path))
    first, second = ({*node.output} for node in nodes if node.op_type == "Attention")
    for node, needed in itertools.product(reversed(nodes), (first, second)):
        needed |= set(node.input) - {""} if needed & set(node.output) else set()
    hidden = set()
    for node in nodes:
        hidden |= set(node.output) if node.domain or hidden & set(node.input) else set()
    between = (node for node in nodes if set(node.output) & hidden & second and not set(node.output) & first)
    return Counter("ours" if node.domain else "standard" for node in between)


def assert_like_eager(path, model, mode, tolerance):
    session = open_session(path, mode.removesuffix("-graph"), cuda_graph=mode.endswith("graph"))
    for mask in (MASK, MASK.flip(0)):  # the second is a replay
        feed = {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": mask}
        expected = model(**feed)
        expected = (expected if isinstance(expected, torch.Tensor) else expected[0])[mask.bool()]
        if "token_type_ids" in (entry.name for entry in session.get_inputs()):
            feed["token_type_ids"] = 0 * mask
        found = session.run(None, feed)[0][mask.bool()]
        assert relative_error(found.float().numpy(), expected.numpy()) < tolerance
    return feed, found


@MODES
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_layer_has_one_attention_and_at_most_two_standard_nodes(tmp_path, name, mode):
    """Text models are packed, and in fp16 on a GPU."""
    model, is_text = architectures.build(name), "vocab_size" in ARCHITECTURES[name][0]
    dtype = "fp32" if mode == "cpu" else "fp16"
    report = export_pretrained(model, tmp_path, dtype, pack_tokens=is_text, verbose=False)
    layer = layer_of(report.path)
    assert (layer["ours"], layer["standard"]) == ARCHITECTURES[name][1:] and not report.left
    if is_text:
        assert report.fused["TakeRows"] <= 3  # of the embeddings, and of the result
        assert_like_eager(report.path, model, mode, 1e-4 if mode == "cpu" else 1e-2)


def attention_options(path):
    return attributes_of(path, "Attention", "causal", "window")


@each_device
def test_modernbert_is_the_same_through_the_exporter_and_the_optimiser(tmp_path, device):
    model = architectures.build("ModernBertModel")
    ours = export_pretrained(model, tmp_path / "ours", verbose=False)
    plain = plain_exports.export(plain_exports.Outputs(model), tmp_path / "plain.onnx", 18)
    optimised = ortops.optimize(plain, tmp_path / "optimised.onnx", verbose=False)
    assert optimised.fused == ours.fused and optimised.standard.total() <= ours.standard.total() + 2
    for path in (ours.path, optimised.path):
        assert attention_options(path) == [[0, 0], [0, 9]]
        feed, found = assert_like_eager(path, model, device, 1e-4)
        on_stock = run_stock(path, feed, device)[0][feed["attention_mask"].bool()]
        torch.testing.assert_close(on_stock, found, atol=1e-4, rtol=1e-4)


@MODES
@pytest.mark.parametrize(("pack_tokens", "quantize"), [(False, None), (True, None), (True, "int8")])
def test_a_llama_in_plain_torch(tmp_path, mode, pack_tokens, quantize):
    model = plain_transformers.Llama(2, 64, 4, 2, 96, 99).requires_grad_(False)
    example = torch.randint(99, (4, 40)), MASK  # in which a padded query sees no key
    options = {"pack_tokens": pack_tokens, "quantize": quantize, "verbose": False}
    report = to_onnx(model, example, tmp_path / "model.onnx", (AXES, AXES), **options)
    assert attention_options(report.path) == [[1, 0]] * 2 and layer_of(report.path)["standard"] == 0
    assert sum(count for op, count in report.fused.items() if "Linear" in op) == 8
    assert report.fused["TakeRows"] == 2 * pack_tokens
    assert_like_eager(report.path, model, mode, 5e-2 if quantize else 1e-4)


@MODES
def test_a_dits_modulation_joins_its_norms(tmp_path, mode):
    model, example = plain_transformers.DiT(2, 64, 4), (torch.randn(2, 7, 64), torch.randn(2, 64))
    report = to_onnx(model, example, tmp_path / "model.onnx", (AXES, {0: "batch"}), verbose=False)
    assert (report.fused["AdaptiveNorm+residual"], layer_of(report.path)["standard"]) == (3, 1)
    session = open_session(report.path, mode.removesuffix("-graph"), cuda_graph=mode.endswith("graph"))
    for batch, length in itertools.product((1, 5), (1, 5)):
        feed = {"x": torch.randn(batch, length, 64), "condition": torch.randn(batch, 64)}
        torch.testing.assert_close(session.run(None, feed)[0], model(**feed), atol=1e-4, rtol=1e-4)
