"""MoE in bf16, against ONNX Runtime's own MoE and torch's grouped matmul."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.driver import Row, Tensors, device_copy, our_node, stock_nodes
from tests.support.moe_cases import assert_moe, moe_inputs

LAYERS = {"Qwen3-30B-A3B": (128, 2048, 768, 8), "Mixtral-8x7B": (8, 4096, 14336, 2)}  # E, H, I and top k
_STOCK = """out0 = com.microsoft.MoE<k = {}, normalize_routing_weights = 1, activation_type = "swiglu",
    swiglu_fusion = 1>(x, router_logits, up_weight, "", down_weight)"""


def logits_of(tokens: int, experts: int, is_skewed: bool = False) -> Tensor:
    """With Gumbel noise, a token's best expert has a chance of 1 / its rank if skewed, as in Zipf's law.

    Only their order is kept, so that no two are equal in bf16.
    """
    noise = -torch.empty(tokens, experts, device="cuda").exponential_().log()
    ranks = torch.randperm(experts, device="cuda") + 1
    return (noise - is_skewed * ranks.log()).argsort().argsort().bfloat16() / 16


def _grouped(x: Tensor, router_logits: Tensor, up_weight: Tensor, down_weight: Tensor, top_k: int) -> Tensor:
    best, chosen = router_logits.topk(top_k)
    experts, order = chosen.flatten().int().sort()
    ends = torch.histc(experts, len(up_weight), 0, len(up_weight) - 1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // top_k], up_weight.mT, offs=ends).chunk(2, 1)
    results = F.grouped_mm(F.silu(gate) * up, down_weight.mT, offs=ends)
    by_token = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, (-1, top_k))
    return torch.bmm(best.softmax(1)[:, None], by_token)[:, 0]


def _require_close(peer: str, theirs: Tensor, ours: Tensor) -> None:
    error = ((theirs - ours).float().norm() / ours.float().norm()).item()
    assert error < 0.02, f"{peer} is off by {error}"


def _row(name: str, inputs: Tensors, stock_weights: Tensors, top_k: int) -> Row:
    results = []

    def check(outputs: list[Tensor]) -> None:
        assert_moe(inputs, *outputs, top_k=top_k)
        results.extend(outputs)

    ours = our_node("moe", "MoE", inputs, {"top_k": top_k}, check)
    # In fp16, as ONNX Runtime 1.30 routes wrongly by logits in bf16.
    halves = {name: inputs[name].half() for name in ("x", "router_logits")}
    stock_result = torch.zeros_like(halves["x"])
    stock = stock_nodes(_STOCK.format(top_k), {**halves, **stock_weights}, {"out0": stock_result})
    stock()
    _require_close("stock ORT", stock_result, *results)
    _require_close("torch", _grouped(**inputs, top_k=top_k), *results)
    used = len(inputs["router_logits"].topk(top_k).indices.unique())
    copy = device_copy(used * (inputs["up_weight"][0].nbytes + inputs["down_weight"][0].nbytes))
    peers = {"stock ORT": stock, "torch": lambda: _grouped(**inputs, top_k=top_k), "copy": copy}
    return Row(f"{name}, {used} experts", ours, peers)


def rows() -> Iterator[Row]:
    for model, (experts, width, inner, top_k) in LAYERS.items():
        layer = moe_inputs(1, experts, width, inner, torch.bfloat16, device="cuda")
        interleaved = layer["up_weight"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        stock_weights = {"up_weight": interleaved.half(), "down_weight": layer["down_weight"].half()}
        for tokens in map(int, os.environ.get("TOKENS", "1 4 32 256 2048 8192").split()):
            for routing in ("even", "skewed")[: 1 + (tokens > 1)]:
                x = torch.randn(tokens, width, device="cuda").bfloat16()
                inputs = layer | {"x": x, "router_logits": logits_of(tokens, experts, routing == "skewed")}
                yield _row(f"{model}, {tokens} tokens, {routing}", inputs, stock_weights, top_k)
