"""EagleDraft against a bare top-k, which reads no tree."""

from collections.abc import Iterator

import torch

from benchmarks.driver import Row, our_node, stock_nodes
from ortops.runtime import arrays
from tests.support import cases

COUNT = 10


def _row(rows: int, vocabulary: int, dtype: torch.dtype = torch.float16) -> Row:
    logits = torch.randn(rows, vocabulary, device="cuda").to(dtype)
    inputs = cases.eagle_inputs(logits, [cases.fan(COUNT)] * rows, 64)
    values, indices = logits.topk(COUNT)
    top_k = f"k = Constant<value_ints = [{COUNT}]>()  values, indices = TopK(logits, k)"
    peers = {
        "stock ORT": stock_nodes(top_k, {"logits": logits}, {"values": values, "indices": indices}),
        "torch": lambda: logits.topk(COUNT),
    }
    ours = our_node("eagle_draft", "EagleDraft", inputs, {"layer": 0})
    return Row(f"EagleDraft {rows}x{vocabulary} {arrays.dtype_name(dtype)}", ours, peers)


def rows() -> Iterator[Row]:
    for dtype in (torch.float16, torch.float32):
        yield from (_row(count, 128256, dtype) for count in (8, 64))
    yield from (_row(*shape) for shape in ((1, 32000), (64, 50257), (512, 262144)))
