"""`ortops serve` under load: python -m benchmarks.serving [SHAPE] [--rates REQUESTS_A_SECOND ...]"""

import argparse
import asyncio
import gc
import itertools
import json
import random
import re
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers as hf
import uvloop

from benchmarks.checks import checking, exit_if_wrong
from benchmarks.engine import LENGTHS, Result, Work, check_answers, mix, random_prompt, run_ours
from benchmarks.llamas import random_llama
from ortops import Generator
from ortops.export import export_pretrained
from tests.support.servers import Server, request_bytes

_PASSES = 3
_RATES = {"135M": (16, 32, 64, 96), "1B": (8, 16, 32, 48, 64), "8B": (4, 8, 12, 16)}
_LEAST_REQUESTS, _LEAST_SECONDS = 100, 8  # at one rate


def number_tokenizer(size: int) -> hf.PreTrainedTokenizerFast:
    """Byte-level, as Llama's is. A token's text is a space and its id, so that an answer can be checked."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġ{id}": id for id in range(size)}, []))
    core.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core)


class _Stream(asyncio.Protocol):
    """It only notes what comes and when, so that the client is not what is measured."""

    def __init__(self) -> None:
        self.parts: list[tuple[float, bytes]] = []
        self.sent, self._tail = 0.0, b""
        self.ended = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.parts.append((time.perf_counter(), data))
        self._tail = (self._tail + data[-8:])[-8:]
        if self._tail.endswith((b"\r\n0\r\n\r\n", b"}}")):  # the last chunk, or an error
            self.ended.set_result(None)

    def tokens(self) -> list[int]:
        body = b"".join(data for _, data in self.parts)
        assert body.startswith(b"HTTP/1.1 200") and b"[DONE]" in body, body[-300:]
        return [int(json.loads(line)["choices"][0]["text"]) for line in re.findall(rb"data: (\{.*)", body)]

    def token_times(self) -> list[float]:
        return [now for now, data in self.parts for _ in range(data.count(b"]}\n\n"))]


async def _send(port: int, work: Work, starts: list[float]) -> list[_Stream]:
    """Each request at its start, on a connection of its own."""
    loop, fixed = asyncio.get_running_loop(), {"temperature": 0, "ignore_eos": True, "stream": True}
    bodies = [
        request_bytes("/v1/completions", fixed | {"prompt": prompt, "max_tokens": count})
        for prompt, count in zip(*work.values(), strict=True)
    ]
    zero = time.perf_counter()

    async def ask(body: bytes, start: float) -> _Stream:
        await asyncio.sleep(start - (time.perf_counter() - zero))
        sent = time.perf_counter()
        transport, stream = await loop.create_connection(_Stream, "127.0.0.1", port)
        stream.sent = sent
        transport.write(body)
        await stream.ended
        transport.close()
        return stream

    return await asyncio.gather(*map(ask, bodies, starts))


def _at_once(server: Server, work: Work) -> Result:
    streams = uvloop.run(_send(server.port, work, [0.0] * len(work["counts"])))
    seconds = max(stream.parts[-1][0] for stream in streams) - min(stream.sent for stream in streams)
    return seconds, [stream.tokens() for stream in streams]


def _longest_first(work: Work) -> Work:
    """As `generate` starts them."""
    pairs = sorted(zip(*work.values(), strict=True), key=lambda pair: -pair[1])
    return {"prompts": [prompt for prompt, _ in pairs], "counts": [count for _, count in pairs]}


def _rate_of(results: list[Result]) -> tuple[float, str]:
    rates = [sum(map(len, answers)) / seconds for seconds, answers in results[1:]]
    return statistics.median(rates), ", ".join(f"{rate:.0f}" for rate in rates)


def _latency_row(server: Server, rate: float) -> str:
    """Requests of the mix's lengths arrive at random (Poisson)."""
    draw, count = random.Random(rate), max(_LEAST_REQUESTS, round(_LEAST_SECONDS * rate))
    prompts = [random_prompt(draw, draw.randint(*LENGTHS)) for _ in range(count)]
    work: Work = {"prompts": prompts, "counts": [draw.randint(*LENGTHS) for _ in prompts]}
    starts = sorted(draw.uniform(0, count / rate) for _ in prompts)
    streams = uvloop.run(_send(server.port, work, starts))
    with checking(f"every answer is whole at {rate:g} requests/s"):
        assert [len(stream.tokens()) for stream in streams] == work["counts"]
    times = [stream.token_times() for stream in streams]
    firsts = [each[0] - stream.sent for each, stream in zip(times, streams, strict=True)]
    gaps = [later - earlier for each in times for earlier, later in itertools.pairwise(each)]
    cells = [f"{1e3 * x:.1f}" for values in (firsts, gaps) for x in np.percentile(values, (50, 99))]
    return f"| {rate:g} | {count} | {' | '.join(cells)} |"


def _arguments() -> Any:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("shape", nargs="?", default="8B", choices=_RATES)
    parser.add_argument("--rates", nargs="*", type=float, help="for the latencies; none leaves those out")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    print(f"{torch.cuda.get_device_name()}, {arguments.shape} in fp16")
    passes = [_longest_first(mix(2 + number, is_warm_up=not number)) for number in range(1 + _PASSES)]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = random_llama(arguments.shape, "cuda")
        export_pretrained(model, folder, tokenizer=number_tokenizer(model.config.vocab_size), check=False)
        torch.cuda.empty_cache()
        gc.freeze()
        with Generator(folder) as generator:
            own_rate, listed = _rate_of([run_ours(generator, *work.values()) for work in passes])
        print(f"the engine: {own_rate:.0f} tokens/s ({listed})", flush=True)
        del generator
        gc.collect()
        with Server(folder, device="cuda", cores={}) as server:
            results = [_at_once(server, work) for work in passes]
            with checking("the mix over HTTP"):
                check_answers(model, passes, results)
                assert not server.metrics()["cached_prompt_tokens_total"]
            rate, listed = _rate_of(results)
            print(f"streaming HTTP: {rate:.0f} tokens/s ({listed}), {rate / own_rate:.1%} of the engine's")
            print("| Requests/s | Requests | First token, median | 99th | Between tokens, median | 99th |")
            for each in _RATES[arguments.shape] if arguments.rates is None else arguments.rates:
                print(_latency_row(server, each), flush=True)
    exit_if_wrong()


if __name__ == "__main__":
    main()
