"""The rewrites keep Attention's sinks and RMSNorm's addend, and no gradient is exported through them."""

import pytest
import torch
from torch import nn

import ortops
from ortops.export import export_gradients, functional, to_onnx

AXES = {0: "batch", 1: "sequence"}


class Tempting(nn.Module):
    """Each norm stands where a rewrite would take it into another node."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.gain, self.sinks = nn.Parameter(torch.randn(16)), nn.Parameter(torch.randn(2))

    def forward(self, x):
        after_a_sum = functional.rms_norm(x + self.first(x), self.gain, addend=x)
        before_a_gemm = self.second(functional.rms_norm(after_a_sum, self.gain, addend=x))
        modulated = functional.rms_norm(before_a_gemm, self.gain, addend=x) * self.gain
        heads = modulated.unflatten(2, (2, 8))
        q = functional.rms_norm(heads, self.gain[:8], addend=heads)
        bias = torch.full((1, 1, 1, x.shape[1]), -2.0)  # which only a sink can tell from none
        return functional.attention(q, heads, heads, bias=bias, sinks=self.sinks)


def test_exports_and_the_optimiser_keep_them(tmp_path):
    model, x = Tempting(), torch.randn(2, 5, 16)
    plain = to_onnx(model, x, tmp_path / "plain.onnx", (AXES,), verbose=False)
    quantised = to_onnx(model, x, tmp_path / "int8.onnx", (AXES,), quantize="int8", verbose=False)
    narrowed = ortops.optimize(plain.path, tmp_path / "fp16.onnx", dtype="fp16", verbose=False)
    for report, tolerance in ((plain, 1e-5), (quantised, 5e-2), (narrowed, 5e-3)):
        assert sum(count for op, count in report.fused.items() if op.startswith("RMSNorm")) == 4
        assert max(report.errors.values()) < tolerance


def test_gradients_are_refused_by_name(tmp_path):
    class Loss(Tempting):
        def forward(self, x):
            heads = self.first(x).unflatten(2, (2, 8))
            return functional.attention(heads, heads, heads, sinks=self.sinks.detach()).sum()

    with pytest.raises((NotImplementedError, RuntimeError), match="Attention with sinks has no gradient"):
        export_gradients(Loss(), torch.randn(2, 5, 16), tmp_path / "model.onnx", verbose=False)
