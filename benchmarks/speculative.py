"""What a round of speculative decoding costs, against a plain decode step without a draft head."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.bare_steps import bare_round, bare_step
from benchmarks.decode import CONTEXT, assert_best
from benchmarks.driver import Row
from benchmarks.llamas import random_llama
from ortops import DynamicTree, Generator
from ortops.export import EagleHead, export_pretrained

DRAFT_VOCABULARY = 32000  # as in the published EAGLE-3 heads


def _random_head(model: Any) -> EagleHead:
    with torch.device("cuda"):
        head = EagleHead(model.config.to_dict() | {"draft_vocab_size": DRAFT_VOCABULARY}, version=3).half()
        head.d2t = torch.arange(DRAFT_VOCABULARY) // 2
    return head


def _rows_of(shape: str, root: Path) -> Iterator[Row]:
    model = random_llama(shape, "cuda")
    for name, draft in (("plain", None), ("drafted", _random_head(model))):
        export_pretrained(model, root / name, draft=draft, check=bool(draft))
    plain, drafted = (Generator(root / name, cuda_graph=True) for name in ("plain", "drafted"))
    prompts = torch.randint(model.config.vocab_size, (1, CONTEXT - 1)).tolist()
    peers = {"plain decoding": bare_step(plain, prompts, decodes=True)[0]}
    for tree in (DynamicTree(32), DynamicTree(8), DynamicTree(64)):
        (tokens,) = drafted.generate(prompts, 16, eos_token_ids=[], tree=tree)
        logits = model(torch.tensor([prompts[0] + tokens[:-1]], device="cuda"), logits_to_keep=16).logits
        assert_best(logits, [tokens])
        whole, verify, depth = bare_round(drafted, prompts[0], tree)
        yield Row(f"{shape}, verify {tree.nodes} nodes", verify, peers, "wall")
        yield Row(f"{shape}, round of {tree.nodes} nodes, depth {depth}", whole, peers, "wall")


def rows() -> Iterator[Row]:
    for shape in os.environ.get("SHAPES", "8B").split():
        with tempfile.TemporaryDirectory() as root:
            yield from _rows_of(shape, Path(root))
        torch.cuda.empty_cache()
