"""A Llama's decode step and its prefill, against ONNX Runtime's own fused ops and torch.compile."""

import os
import tempfile
from collections.abc import Iterator

import torch
import transformers as hf
from torch import Tensor

from benchmarks.bare_steps import bare_step
from benchmarks.driver import Row, Run, device_copy
from benchmarks.llamas import SHAPES, random_llama
from benchmarks.static_decoder import StaticDecoder
from benchmarks.stock_decoder import StockDecoder
from ortops import Generator
from ortops.engine.statistics import Traffic
from ortops.export import export_pretrained

CONTEXT, CHUNK = 1024, 2048


def assert_best(logits: Tensor, tokens: Tensor | list) -> None:
    """Each token must be eager torch's best, but for fp16's rounding."""
    chosen = logits.gather(-1, torch.as_tensor(tokens, device=logits.device)[..., None])[..., 0]
    gap = (logits.amax(-1) - chosen).max().item()
    assert gap < 0.05, f"a token is {gap:.3f} below the best logit"


def checked_against_eager(
    model: hf.PreTrainedModel, prompts: list[list[int]], tokens: list[list[int]]
) -> tuple[Tensor, hf.Cache]:
    """The logits that each of the tokens came from, and the cache."""
    ids = torch.tensor(
        [prompt + new[:-1] for prompt, new in zip(prompts, tokens, strict=True)], device="cuda"
    )
    result = model(ids, logits_to_keep=len(tokens[0]))
    assert_best(result.logits, tokens)
    return result.logits, result.past_key_values


def copy_for(generator: Generator, batch: int = 1) -> Run:
    """Of the bytes that a step reads."""
    setup = generator._engine.setup
    cache_bytes = batch * Traffic(setup.settings, setup.model).of(CONTEXT)
    return device_copy(setup.settings.weight_bytes + cache_bytes)


class Contest:
    def __init__(self, shape: str, folder: str) -> None:
        self.shape, self.model = shape, random_llama(shape, "cuda")
        export_pretrained(self.model, folder)
        self.generator = Generator(folder, cuda_graph=True)
        self.stock, self.static = StockDecoder(self.model.config), StaticDecoder(self.model)

    def _prompts(self, batch: int, length: int) -> list[list[int]]:
        return torch.randint(self.model.config.vocab_size, (batch, length)).tolist()

    def step(self, batch: int) -> Iterator[Row]:
        prompts = self._prompts(batch, CONTEXT - 1)
        checked_against_eager(
            self.model, prompts, self.generator.generate(prompts, 64 // batch, eos_token_ids=[])
        )
        ours, tokens = bare_step(self.generator, prompts, decodes=True)

        logits, cache = checked_against_eager(self.model, prompts, tokens)
        caches = [[layer.keys.contiguous(), layer.values.contiguous()] for layer in cache.layers]
        compiled = self.static.step(torch.tensor(tokens, device="cuda")[:, 0].contiguous(), caches)
        assert_best(logits[:, 1], compiled())
        torch.cuda.empty_cache()
        peers = {"stock ORT": self.stock.step(batch, 1, CONTEXT), "torch.compile": compiled}

        if batch == 1:
            peers["copy"] = copy_for(self.generator)
        yield Row(f"{self.shape}, batch {batch}", ours, peers, "wall")

    def prefill(self) -> Iterator[Row]:
        prompts = self._prompts(1, CHUNK)
        ours, tokens = bare_step(self.generator, prompts, decodes=False)
        checked_against_eager(self.model, prompts, tokens)
        yield Row(
            f"{self.shape}, prefill of {CHUNK}", ours, {"stock ORT": self.stock.step(1, CHUNK, CHUNK)}, "wall"
        )


def rows() -> Iterator[Row]:
    for shape in os.environ.get("SHAPES", " ".join(SHAPES)).split():
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(shape, folder)
            for batch in (1, 8, 32):
                yield from contest.step(batch)
            yield from contest.prefill()
            del contest  # before the next one takes its memory
            torch.cuda.empty_cache()
