"""A quantised Llama's step and prefill, against our own fp16 and ONNX Runtime's weight-only MatMulNBits."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers as hf

from benchmarks.decode import CHUNK, CONTEXT
from benchmarks.driver import Row, Run
from benchmarks.llamas import SHAPES, random_llama
from benchmarks.stock_decoder import NBitsDecoder
from ortops import Generator
from ortops.export import export_pretrained

BATCHES = (1, 8, 32)


def _random_ids(model: hf.PreTrainedModel, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length))


def _generator(model: hf.PreTrainedModel, quantize: str | None, name: str) -> Generator:
    """The export has been held to eager torch."""
    calibration = [{"input_ids": _random_ids(model, 3, CONTEXT)}] if quantize else None
    with tempfile.TemporaryDirectory() as folder:
        report = export_pretrained(model, folder, quantize=quantize, calibration=calibration)
        stored = sum(path.stat().st_size for path in Path(folder).glob("*.data"))
        free = torch.cuda.mem_get_info()[0]
        generator = Generator(folder, cuda_graph=True)
    print(
        f"{name}: weights {stored / 1e9:.2f} GB, session {(free - torch.cuda.mem_get_info()[0]) / 1e9:.2f} "
        f"GB of the GPU, error of the logits {report.errors['logits']:.1e}",
        file=sys.stderr,
    )
    return generator


def _step(generator: Generator, prompts: list[list[int]], stack: ExitStack) -> Run:
    """The captured step at the context's end, which must repeat what generation gave."""
    generator.close()  # so that the cache has just the context's slots
    firsts, seconds = map(list, zip(*generator.generate(prompts, 2, eos_token_ids=[]), strict=True))
    step = stack.enter_context(generator._decoder.workspace(len(prompts), CONTEXT)).step
    step.controls["input_ids"][:, 0], step.controls["positions"][:] = firsts, CONTEXT - 1
    assert step.run() == seconds
    return step.run


def _prefill(generator: Generator, prompts: list[list[int]], stack: ExitStack) -> Run:
    """The second call captures a graph, which must repeat the first's token."""
    space = stack.enter_context(generator._decoder.workspace(1, CHUNK))
    assert space.prefill(prompts, CHUNK, {}) == space.prefill(prompts, CHUNK, {})
    return lambda: space.prefill(prompts, CHUNK, {})


def _nbits_peers(config: hf.LlamaConfig, tokens: int, context: int) -> dict[str, Run]:
    peers = {}
    for bits in (8, 4):
        peers[f"NBits {bits}"] = NBitsDecoder(config, bits, prepacked=False).step(1, tokens, context)
        peers[f"NBits {bits} fpA_intB"] = NBitsDecoder(config, bits, prepacked=True).step(1, tokens, context)
    return peers


def _rows_of(shape: str) -> Iterator[Row]:
    model = random_llama(shape, "cuda")
    kinds = {"ortops int8": "int8", "ortops fp8": "fp8", "ortops fp16": None}
    generators = {name: _generator(model, kind, f"{shape}, {name}") for name, kind in kinds.items()}
    works = [(f"batch {batch}", _step, _random_ids(model, batch, CONTEXT - 1)) for batch in BATCHES]
    works.append((f"prefill of {CHUNK}", _prefill, _random_ids(model, 1, CHUNK)))
    config = model.config
    del model
    torch.cuda.empty_cache()
    for title, prepare, prompts in works:
        with ExitStack() as stack:
            runs = {
                name: prepare(generator, prompts.tolist(), stack) for name, generator in generators.items()
            }
            if len(prompts) == 1 and shape in os.environ.get("NBITS_SHAPES", "8B").split():
                runs |= _nbits_peers(config, *((1, CONTEXT) if prepare is _step else (CHUNK, CHUNK)))
            row = Row(f"{shape}, {title}", runs.pop("ortops int8"), runs, "wall")
            yield row
            row.peers.clear()  # and with them their sessions


def rows() -> Iterator[Row]:
    for shape in os.environ.get("SHAPES", " ".join(SHAPES)).split():
        yield from _rows_of(shape)
