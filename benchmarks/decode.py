"""A Llama's decode step and its prefill, against ONNX Runtime's own fused ops and torch.compile."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
import transformers as hf
from torch import Tensor

from benchmarks.driver import Row, Run, device_copy
from benchmarks.llamas import SHAPES, random_llama
from benchmarks.static_decoder import StaticDecoder
from benchmarks.stock_decoder import StockDecoder
from ortops import Generator
from ortops.export import export_pretrained
from ortops.generation.batch_state import BatchState
from ortops.generation.statistics import Traffic

CONTEXT, CHUNK = 1024, 2048


def assert_best(logits: Tensor, tokens: Tensor | list) -> None:
    """Each token must be eager torch's best, but for fp16's rounding."""
    chosen = logits.gather(-1, torch.as_tensor(tokens, device=logits.device)[..., None])[..., 0]
    assert (logits.amax(-1) - chosen).max() < 0.05


def last_step(state: BatchState, tokens: list[list[int]]) -> Run:
    """The captured step at the context's end, which must repeat the second of the two generated tokens."""
    firsts, seconds = map(list, zip(*tokens, strict=True))
    state.step.controls["input_ids"][:, 0], state.step.controls["positions"][:] = firsts, CONTEXT - 1
    assert state.step.run() == seconds
    return state.step.run


class _Contest:
    def __init__(self, shape: str, folder: str) -> None:
        self.shape, self.model = shape, random_llama(shape, "cuda")
        export_pretrained(self.model, folder)
        self.generator = Generator(folder, cuda_graph=True)
        self.stock, self.static = StockDecoder(self.model.config), StaticDecoder(self.model)

    def _prompts(self, batch: int, length: int) -> list[list[int]]:
        return torch.randint(self.model.config.vocab_size, (batch, length)).tolist()

    def _eager(self, prompts: list[list[int]], tokens: list[list[int]]) -> tuple[Tensor, hf.Cache]:
        """The logits that each of the tokens came from, and the cache."""
        ids = torch.tensor(
            [prompt + new[:-1] for prompt, new in zip(prompts, tokens, strict=True)], device="cuda"
        )
        result = self.model(ids, logits_to_keep=len(tokens[0]))
        assert_best(result.logits, tokens)
        return result.logits, result.past_key_values

    def step(self, batch: int) -> Iterator[Row]:
        prompts = self._prompts(batch, CONTEXT - 1)
        self._eager(prompts, self.generator.generate(prompts, 64 // batch, eos_token_ids=[]))
        self.generator.close()  # so that the next cache has just the context's slots
        tokens = self.generator.generate(prompts, 2, eos_token_ids=[])

        logits, cache = self._eager(prompts, tokens)
        caches = [[layer.keys.contiguous(), layer.values.contiguous()] for layer in cache.layers]
        compiled = self.static.step(torch.tensor(tokens, device="cuda")[:, 0].contiguous(), caches)
        assert_best(logits[:, 1], compiled())
        torch.cuda.empty_cache()
        peers = {"stock ORT": self.stock.step(batch, 1, CONTEXT), "torch.compile": compiled}

        with self.generator._states.lend(batch, CONTEXT) as state:
            ours = last_step(state, tokens)
            if batch == 1:
                peers["copy"] = device_copy(Traffic(self.generator._settings, state).of_step([CONTEXT]))
            yield Row(f"{self.shape}, batch {batch}", ours, peers, "wall")

    def prefill(self, length: int) -> Iterator[Row]:
        """A whole chunk is a CUDA graph from its second use on. Other lengths are none, on either side."""
        prompts = self._prompts(1, length)
        with self.generator._states.lend(1, length) as state:

            def ours() -> list[int]:
                return state.prefill(prompts, CHUNK, {})

            for _ in range(2):
                self._eager(prompts, [ours()])
            stock = self.stock.step(1, length, length, cuda_graph=length == CHUNK)
            yield Row(f"{self.shape}, prefill of {length}", ours, {"stock ORT": stock}, "wall")

    def report_generator(self, steps: int = 128, rounds: int = 5) -> None:
        """Against bare steps at the same positions, the last of the context."""
        prompts, whole, bare = self._prompts(1, CONTEXT - steps), [], []
        self.generator.close()
        for _ in range(rounds):
            self.generator.generate(prompts, steps + 1, eos_token_ids=[])
            whole.append(1e6 / self.generator.statistics.tokens_per_second)
            with self.generator._states.lend(1, CONTEXT) as state:
                state.step.controls["input_ids"][:], positions = 0, state.step.controls["positions"]
                start = time.perf_counter()
                for position in range(CONTEXT - steps, CONTEXT):
                    positions[0, 0] = position
                    state.step.run()
                bare.append(1e6 * (time.perf_counter() - start) / steps)
        ours, least = statistics.median(whole), statistics.median(bare)
        print(f"{self.shape}: Generator {ours:.0f} us a token, bare step {least:.0f} us", file=sys.stderr)


def rows() -> Iterator[Row]:
    for shape in os.environ.get("SHAPES", " ".join(SHAPES)).split():
        with tempfile.TemporaryDirectory() as folder:
            contest = _Contest(shape, folder)
            contest.report_generator()
            for batch in (1, 8, 32):
                yield from contest.step(batch)
            for length in (CHUNK, 2000):
                yield from contest.prefill(length)
            del contest  # before the next one takes its memory
            torch.cuda.empty_cache()
