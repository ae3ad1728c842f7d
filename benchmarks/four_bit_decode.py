"""A 4-bit Llama's decode step against ONNX Runtime's MatMulNBits, and its prefill against our own fp16.

Both have groups of 128. Ours has zero points and an int8 LM head, and MatMulNBits none and a 4-bit head.
"""

import os
from collections.abc import Iterator

import torch

from benchmarks.bare_steps import bare_step
from benchmarks.checks import checking
from benchmarks.decode import CHUNK, CONTEXT, checked_against_eager, copy_for
from benchmarks.driver import Row, Run
from benchmarks.four_bit_llamas import FP16, INT4, dequantised_llama, exported
from benchmarks.stock_decoder import NBitsDecoder
from ortops import Generator

_VARIANTS = {"default": "MatMulNBits", "fpA_intB": "MatMulNBits, fpA_intB"}  # the latter has groups of 32
_IN_A_ROW = 50


def _repeated(run: Run) -> Run:
    return lambda: [run() for _ in range(_IN_A_ROW)]


def _rows_of(shape: str) -> Iterator[Row]:
    generator = Generator(exported(shape, INT4), cuda_graph=True)
    model = dequantised_llama(shape, INT4)

    def checked_step(generator: Generator, batch: int, length: int, decodes: bool) -> Run:
        prompts = torch.randint(model.config.vocab_size, (batch, length)).tolist()
        run, tokens = bare_step(generator, prompts, decodes)
        with checking(f"{shape}, {batch} x {length} tokens"):
            checked_against_eager(model, prompts, tokens)
        torch.cuda.empty_cache()
        return run

    for part in os.environ.get("PARTS", "1 8 32 prefill").split():
        if part == "prefill":
            ours = checked_step(generator, 1, CHUNK, decodes=False)
            in_fp16 = Generator(exported(shape, FP16), cuda_graph=True)
            peers = {"ortops fp16": checked_step(in_fp16, 1, CHUNK, decodes=False)}
        else:
            ours = checked_step(generator, batch := int(part), CONTEXT - 1, decodes=True)
            peers = {"copy": copy_for(generator, batch)}
            for variant in os.environ.get("NBITS", "default").split():
                stock = NBitsDecoder(model.config, 4, prepacked=variant == "fpA_intB")
                peers[_VARIANTS[variant]] = stock.step(batch, 1, CONTEXT)
        title = f"prefill of {CHUNK}" if part == "prefill" else f"batch {part}"
        yield Row(f"{shape}, {title}", ours, peers, "wall")
        if part == "prefill":  # at the power limit, a call's clock depends on the calls before it
            back_to_back = {name: _repeated(run) for name, run in peers.items()}
            yield Row(f"{shape}, {_IN_A_ROW} prefills in a row", _repeated(ours), back_to_back, "one call")
            back_to_back.clear()
        peers.clear()  # before the next ones take their memory


def rows() -> Iterator[Row]:
    for shape in os.environ.get("SHAPES", "8B").split():
        yield from _rows_of(shape)
