"""RoPE and QK-norm in an export. Each export checks itself against eager."""

import onnx
import pytest
import torch

from ortops.export import to_onnx
from tests.support.rotary_models import NEAR_MISSES, SPELLINGS, Rotary, after_prefix

AXES = ({0: "batch", 1: "sequence"},)


def export(module, folder):
    example = torch.randn(3, 7, 32)
    axes = ({0: "batch"},) if after_prefix in module.turns else AXES
    return to_onnx(module, example, folder / "model.onnx", axes, tolerance=2e-5, verbose=False)


@pytest.mark.parametrize("name", SPELLINGS)
def test_one_node_stands_between_one_gemm_and_attention(tmp_path, name):
    arguments, rotary_dim, interleaved = SPELLINGS[name]
    report = export(Rotary(*arguments), tmp_path)
    assert report.fused == {"Linear": 1, "QKNormRoPE": 1, "Attention": 1}
    assert not report.standard.keys() & {"Transpose", "Mul"}
    (node,) = (node for node in onnx.load(report.path).graph.node if node.op_type == "QKNormRoPE")
    found = [onnx.helper.get_node_attr_value(node, key) for key in ("rotary_dim", "interleaved")]
    assert found == [rotary_dim, interleaved]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_meaning(tmp_path, name):
    arguments, nodes = NEAR_MISSES[name]
    report = export(Rotary(*arguments), tmp_path)
    assert (report.fused["Attention"], report.fused["QKNormRoPE"]) == (1, nodes)
