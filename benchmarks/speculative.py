"""What a round of speculative decoding costs, against a plain decode step without a draft head."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.decode import CONTEXT, assert_best, last_step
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
    firsts = plain.generate(prompts, 2, eos_token_ids=[])
    with plain._states.lend(1, CONTEXT) as plain_state:
        last_step(plain_state, firsts)
        peers = {"plain decoding": plain_state.step.start}
        for tree in (DynamicTree(32), DynamicTree(8), DynamicTree(64)):
            (tokens,) = drafted.generate(prompts, 16, eos_token_ids=[], tree=tree)
            logits = model(torch.tensor([prompts[0] + tokens[:-1]], device="cuda"), logits_to_keep=16).logits
            assert_best(logits, [tokens])
            trees = drafted._plan_trees(tree, 1)
            with drafted._batch_state(1, CONTEXT, 0, trees) as state:
                step = state.step
                step.controls["input_ids"][:], step.controls["positions"][:] = tokens[0], CONTEXT - 1

                def whole_round(step: Any = step) -> list[list[int]]:
                    step.start()
                    return step.finish()

                for _ in range(2):  # the first has no tree yet
                    assert whole_round()[0][0] == tokens[1]
                assert (step._device.read(step._flatten.outputs["positions"]) >= 0).all()
                yield Row(f"{shape}, verify {tree.nodes} nodes", step.start, peers, "wall")
                yield Row(
                    f"{shape}, round of {tree.nodes} nodes, depth {trees.shape.depth}",
                    whole_round,
                    peers,
                    "wall",
                )


def rows() -> Iterator[Row]:
    for shape in os.environ.get("SHAPES", "8B").split():
        with tempfile.TemporaryDirectory() as root:
            yield from _rows_of(shape, Path(root))
        torch.cuda.empty_cache()
