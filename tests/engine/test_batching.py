"""Many requests in one engine, on the real kernels in fp32."""

import asyncio
import gc
import multiprocessing
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ortops import Generator
from ortops.calls.call import Call
from ortops.engine import kv_cache
from ortops.engine.encoder_session import EncoderSession
from ortops.engine.model_runner import ModelRunner
from ortops.engine.scheduler import Scheduler
from ortops.export import export_pretrained
from ortops.frontend.completion import Piece
from ortops.frontend.options import Options
from ortops.frontend.speech import UNKNOWN_LANGUAGE
from ortops.runtime.environment import CPU, CUDA
from tests.support.decoders import build, eager_tokens, prompts_for, token_lists
from tests.support.harness import PROVIDERS, each_device
from tests.support.released import FOLDER

ENDLESS = {"eos_token_ids": []}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    made = {}

    def export(name, **changes):
        if name not in made:
            made[name] = build(name, **changes), tmp_path_factory.mktemp(name)
            export_pretrained(*made[name], check=False, verbose=False)
        return made[name]

    return export


@pytest.fixture
def folder(exported):
    return exported("llama", max_position_embeddings=8192)[1]


def held_blocks(generator):
    generator.generate([[5]], 1)  # after which the engine has read every earlier message
    core = generator._engine.core
    while not core.is_idle:
        time.sleep(0.001)
    return sum(pool.held for pool in core.scheduler.tables.pools)


@each_device
@pytest.mark.parametrize(
    ("name", "block_size", "kernels"),
    [(name, 16, True) for name in ("mistral", "gemma2", "bloom", "t5", "whisper")]
    + [("qwen3", 128, True), ("gemma2", 16, False), ("t5", 16, False)],
)
def test_each_request_gives_its_own_tokens_preempted_or_not(
    exported, device, name, block_size, kernels, monkeypatch
):
    (model, folder), draw = exported(name), random.Random(0)
    monkeypatch.setattr(kv_cache, "BLOCK_SIZE", block_size)
    longest = 18 if name == "whisper" else 3 * block_size // 2 + 30
    lengths = [draw.randint(1, min(longest, 140)) for _ in range(12)]
    prompts = prompts_for(model, *lengths)
    prompts[6:] = prompts[:6] if name in ("t5", "whisper") else [[*prompts[0][:n], 7] for n in lengths[6:]]
    counts, temperatures = [draw.randint(1, min(longest, 100)) for _ in prompts], [0, 1.5] * 6
    lone = Generator(folder, [PROVIDERS[device]], reuse_prefixes=False)
    expected = [
        lone.generate([prompt], count, temperature, seed=seed, **ENDLESS)[0]
        for seed, (prompt, count, temperature) in enumerate(zip(prompts, counts, temperatures, strict=True))
    ]
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *given: preempted.append(preempt(*given)))
    block_bytes = lone._engine.core.cache.block_bytes
    for blocks in (None, 4 if name == "whisper" or block_size == 128 else 8):
        options = {"cache_bytes": blocks and blocks * block_bytes, "chunk_tokens": 80, "kernels": kernels}
        generator = Generator(folder, [PROVIDERS[device]], **options)
        generator._engine.core.looks_ahead = True  # as on a GPU
        assert generator.generate(prompts, counts, temperatures, seed=range(12), **ENDLESS) == expected
    assert preempted or name == "whisper"  # whose sources fill the pool first


@each_device
def test_a_second_turn_reuses_the_first_and_its_answer(exported, folder, device):
    model, _ = exported("llama")
    generator, (prompt, more) = Generator(folder, [PROVIDERS[device]]), token_lists(230, 20)
    (answer,) = generator.generate([prompt], 40, **ENDLESS)
    assert generator.statistics.cached_tokens == 0
    expected = [eager_tokens(model, prompt + answer + more, 9, eos_token_id=None)]
    assert generator.generate([prompt + answer + more], 9, **ENDLESS) == expected
    assert (generator.statistics.prompt_tokens, generator.statistics.cached_tokens) == (290, 256)
    generator.close()
    for each in (generator, Generator(folder, [PROVIDERS[device]], reuse_prefixes=False)):
        assert each.generate([prompt + answer + more], 9, **ENDLESS) == expected
        assert each.statistics.cached_tokens == 0
    each.generate([prompt], 1)
    assert each.statistics.cached_tokens == 0


@each_device
def test_a_source_is_part_of_the_prefix(exported, device):
    generator = Generator(exported("t5")[1], [PROVIDERS[device]])
    fresh = Generator(exported("t5")[1], [PROVIDERS[device]], reuse_prefixes=False)
    (first, second, start), cached = token_lists(150, 150, 140), []
    for source in (first, second, first):
        options = {"decoder_prompts": [start], **ENDLESS}
        assert generator.generate([source], 9, **options) == fresh.generate([source], 9, **options)
        cached.append(generator.statistics.cached_tokens)
    assert cached == [0, 0, 150]


@pytest.mark.gpu
def test_a_long_row_among_short_ones(folder):
    prompts = token_lists(6000, 3, 1500, *[40] * 40)
    expected = Generator(folder, [CPU]).generate(prompts, 12, **ENDLESS)
    assert Generator(folder, [CUDA]).generate(prompts, 12, **ENDLESS) == expected


@each_device
def test_threads_and_asyncio_join_the_running_batch(folder, device, monkeypatch):
    generator, prompts = Generator(folder, [PROVIDERS[device]]), token_lists(4, 30, 80, 9)
    expected = generator.generate(prompts, 20, **ENDLESS)
    sizes, start = [], ModelRunner.start
    monkeypatch.setattr(
        ModelRunner, "start", lambda self, plan: (sizes.append(len(plan.entries)), start(self, plan))[1]
    )
    long = generator.stream([[5]], 8000, **ENDLESS)
    next(long)

    async def tokens_of(prompt):
        return [piece.token async for piece in generator.astream([prompt], 20, **ENDLESS)]

    async def together():
        return await asyncio.gather(*map(tokens_of, prompts))

    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda prompt: generator.generate([prompt], 20, **ENDLESS)[0], prompts)
        assert asyncio.run(together()) == list(found) == expected
    assert max(sizes) >= 5


@each_device
def test_closing_dropping_or_cancelling_a_stream_frees_its_blocks(folder, device):
    generator, prompts = Generator(folder, [PROVIDERS[device]]), token_lists(200, 9)

    async def cancelled():
        pieces = generator.astream(prompts, 7000, **ENDLESS)

        async def read():
            async for _ in pieces:
                started.set()

        started = asyncio.Event()
        task = asyncio.create_task(read())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    closed = generator.stream(prompts, 7000, **ENDLESS)
    for end in (
        lambda: (next(closed), closed.close()),
        lambda: next(generator.stream(prompts, 7000, **ENDLESS)),
        lambda: asyncio.run(cancelled()),
    ):
        end()
        statistics = generator.statistics
        assert held_blocks(generator) == 0 and statistics.decoded_tokens < 7000


@each_device
@pytest.mark.parametrize("fault", ["step", "logits"])
def test_a_failing_request_fails_alone(folder, device, fault, monkeypatch):
    generator, prompts = Generator(folder, [PROVIDERS[device]]), token_lists(4, 130, 9)
    expected, start = generator.generate(prompts, 300, **ENDLESS), ModelRunner.start

    def failing(self, plan):
        if any(entry.request.prompt_length == 2 and entry.start + entry.size > 4 for entry in plan.entries):
            raise RuntimeError("planted")
        return start(self, plan)

    if fault == "step":
        monkeypatch.setattr(ModelRunner, "start", failing)
    others = generator.stream(prompts, 300, **ENDLESS)
    pieces = [next(others)]
    bans = {"logit_bias": dict.fromkeys(range(99), -torch.inf)} if fault == "logits" else {}
    with pytest.raises((RuntimeError, FloatingPointError), match=r"planted|not finite"):
        generator.generate([[5, 6]], 9, **bans, **ENDLESS)
    pieces += others
    assert [[piece.token for piece in pieces if piece.prompt == row] for row in range(3)] == expected
    assert held_blocks(generator) == 0


def test_a_slow_reader_delays_neither_an_error_nor_other_tasks(folder):
    generator, bans = Generator(folder, [CPU]), dict.fromkeys(range(99), -torch.inf)
    pieces = generator.stream([[5], [6]], 8000, logit_bias=[None, bans], **ENDLESS)
    with pytest.raises(FloatingPointError, match="prompt 2"):
        for count, _ in enumerate(pieces):
            assert count == 0
            time.sleep(0.05)

    async def read():
        async for _ in generator.astream([[5]] * 9, 100, **ENDLESS):
            time.sleep(0.01)

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(read(), 0.1))


def test_a_prompt_that_can_never_fit_is_refused_at_once(folder, caplog):
    generator = Generator(folder, [CPU], cache_bytes=2**17)  # 256 tokens
    with pytest.raises(ValueError, match=r"prompt 2 can never fit: it has 257 tokens.* holds 256"):
        generator.stream(token_lists(5, 257))
    assert [piece.end for piece in generator.stream(token_lists(255), 9, **ENDLESS)] == [None, "cache"]
    assert "KV cache of 256 tokens is full" in caplog.text
    with pytest.raises(
        ValueError, match=r"may take 1000 bytes \(cache_bytes\), and its first 128 tokens need"
    ):
        Generator(folder, [CPU], cache_bytes=1000)


@pytest.mark.filterwarnings("ignore:.*fork")
@each_device
def test_a_forked_child_gets_an_error_unless_its_parent_was_idle_on_the_cpu(folder, device):
    generator, context = Generator(folder, [PROVIDERS[device]]), multiprocessing.get_context("fork")

    def in_child(work):
        def report():
            try:
                sender.send(work())
            except RuntimeError as error:
                sender.send(str(error))

        receiver, sender = context.Pipe(False)
        child = context.Process(target=report, daemon=True)
        child.start()
        assert receiver.poll(30)
        return receiver.recv()

    expected = generator.generate([[5]], 4, **ENDLESS)
    answer = in_child(lambda: generator.generate([[5]], 4, **ENDLESS))
    assert answer == expected if device == "cpu" else "was forked" in answer
    running = generator.stream([[5]], 8000, **ENDLESS)
    next(running)
    for work in (
        lambda: generator.generate([[5]], 4),
        lambda: generator.logits([[5]]),
        lambda: list(running),
    ):
        assert "was forked" in in_child(work)


@each_device
def test_the_thread_ends_with_its_generator_or_with_python(folder, device):
    gc.collect()
    before, generator = set(threading.enumerate()), Generator(folder, [PROVIDERS[device]])
    next(generator.stream([[5]], 8000, **ENDLESS))
    (thread,) = set(threading.enumerate()) - before
    del generator
    thread.join(10)
    assert not thread.is_alive()
    script = f"import ortops; g = ortops.Generator({str(folder)!r}, [{PROVIDERS[device]!r}]); "
    script += "s = g.stream([[5]] * 50, 8000, eos_token_ids=[]); next(s)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@each_device
def test_detecting_a_language_encodes_each_recording_once(device, monkeypatch):
    generator = Generator(FOLDER / "whisper", [PROVIDERS[device]], max_batch=2, reuse_prefixes=False)
    generator._engine.core.looks_ahead = True
    recordings, encoded, run = list(torch.randn(5, 8, 40)), [], EncoderSession.run
    expected = [generator.generate([recording], 6, **ENDLESS)[0] for recording in recordings]
    assert UNKNOWN_LANGUAGE in generator._reader.read(recordings, Options()).prompts[0]
    monkeypatch.setattr(EncoderSession, "run", lambda *given: (encoded.extend(given[1]), run(*given)))
    assert generator.generate(recordings, 6, **ENDLESS) == expected
    assert len(encoded) == 5


def test_generate_piles_up_no_objects_for_the_garbage_collector(folder, monkeypatch):
    def pieces():
        return sum(type(each) is Piece for each in gc.get_objects())

    before, at_the_end, notify = pieces(), [], Call._notify
    monkeypatch.setattr(Call, "_notify", lambda call: (at_the_end.append(pieces()), notify(call)))
    answers = Generator(folder, [CPU]).generate([[5], [6], [7]], [50, 0, 40], **ENDLESS)
    assert list(map(len, answers)) == [50, 0, 40]
    assert at_the_end[0] - before <= 1
