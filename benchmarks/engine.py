"""The engine under load, in fp16: python -m benchmarks.engine [SHAPE] [--vllm PYTHON]"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.decode import assert_best
from benchmarks.llamas import config_of, random_llama
from ortops import Generator
from ortops.export import export_pretrained

REQUESTS, LENGTHS = 256, (100, 1024)
_CHECKED_ANSWERS = 8
_KINDS = {
    "decode attention": "decode_attention|shares",
    "prefill attention": "attention_sm|place_heads|find_runs|list_tiles",
    "MoE": "moe_",
    "GEMMs": "few_rows|linear|gemm|nvjet|cutlass|splitK",
}

Work = dict[str, list[Any]]  # "prompts", and the "counts" of their new tokens
Result = tuple[float, list[list[int]]]  # a call's seconds and answers


def random_prompt(draw: random.Random, length: int) -> list[int]:
    return [draw.randrange(1000, 49_000) for _ in range(length)]


def mix(prompt_seed: int, is_warm_up: bool = False) -> Work:
    """A warm-up has prompts as long, and short answers that pass through every batch size."""
    draw = random.Random(0)
    lengths = [(draw.randint(*LENGTHS), draw.randint(*LENGTHS)) for _ in range(REQUESTS)]
    draw = random.Random(prompt_seed)
    counts = [16 + row // 4 if is_warm_up else count for row, (_, count) in enumerate(lengths)]
    return {"prompts": [random_prompt(draw, length) for length, _ in lengths], "counts": counts}


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def run_ours(generator: Generator, prompts: list[list[int]], counts: Any) -> Result:
    return _timed(lambda: generator.generate(prompts, counts, eos_token_ids=[]))


def _used_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


class _Trial:
    def __init__(self, shape: str, folder: str) -> None:
        self.model = random_llama(shape, "cuda")
        export_pretrained(self.model, folder, check=False)  # the answers are checked
        torch.cuda.empty_cache()
        seconds, self.generator = _timed(lambda: Generator(folder, cuda_graph=True))
        self._draw, before = random.Random(1), _used_bytes()
        self._run([random_prompt(self._draw, 20)], 20)
        taken = (_used_bytes() - before) / 1e6
        print(f"opens in {seconds:.1f} s; a prompt of 20 tokens then takes {taken:.0f} MB")

    def _run(self, prompts: list[list[int]], counts: Any) -> Result:
        return run_ours(self.generator, prompts, counts)

    def _check(self, prompt: list[int], answer: list[int]) -> None:
        ids = torch.tensor([prompt + answer[:-1]], device="cuda")
        assert_best(self.model(ids, logits_to_keep=len(answer), use_cache=False).logits, [answer])

    def step(self, batch: int) -> float:
        """The seconds of a token, over the 256 by which two calls differ: at contexts of 896 to 1152."""
        times = [
            [
                self._run([random_prompt(self._draw, 880) for _ in range(batch)], count)[0]
                for count in (272, 16)
            ]
            for _ in range(4)
        ]
        seconds = statistics.median((long - short) / 256 for long, short in times[1:])
        print(f"a step at batch {batch}: {seconds * 1e6:.0f} us")
        return seconds

    def first_tokens(self, step_seconds: float) -> None:
        firsts, seconds = [self._run([random_prompt(self._draw, 2048)], 1)[0] for _ in range(11)], []
        print(f"the first token of 2048: {statistics.median(firsts[2:]) * 1e3:.1f} ms")
        for _ in range(7):
            first_turn = random_prompt(self._draw, 3980)
            prompt = first_turn + self._run([first_turn], 20)[1][0] + random_prompt(self._draw, 50)
            took, (answer,) = self._run([prompt], 1)
            seconds.append(took)
        self._check(prompt, answer)
        took, cached = statistics.median(seconds[2:]), self.generator.statistics.cached_tokens
        print(
            f"the first token of a second turn, with {cached} of {len(prompt)} tokens cached: "
            f"{took * 1e3:.1f} ms, or {took / step_seconds:.2f} decode steps"
        )

    def rate(self) -> float:
        self._run(*mix(2, is_warm_up=True).values())
        work = mix(3)
        seconds, answers = self._run(*work.values())
        assert list(map(len, answers)) == work["counts"] and not self.generator.statistics.cached_tokens
        for row in range(0, REQUESTS, REQUESTS // _CHECKED_ANSWERS):
            self._check(work["prompts"][row], answers[row])
        print(f"the mix: {(rate := sum(work['counts']) / seconds):.0f} tokens/s, in {seconds:.2f} s")
        return rate


def print_profile(generator: Generator, work: Work) -> None:
    """A kernel's share starts where the one before it ends."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds, _ = run_ours(generator, *work.values())
    events = profiler.profiler.kineto_results.events()
    spans = sorted(
        (e.start_ns(), e.end_ns(), e.name())
        for e in events
        if e.device_type() == torch.autograd.DeviceType.CUDA
    )
    by_name, reached = Counter[str](), 0
    for start, end, name in spans:
        by_name[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    shares = Counter({"idle": 1e9 * seconds - by_name.total()})
    for name, spent in by_name.items():
        shares[next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "others")] += (
            spent
        )
    print(
        f"profiled, in {seconds:.2f} s:",
        ", ".join(f"{k} {t / seconds / 1e9:.1%}" for k, t in shares.items()),
    )


def run_vllm(python: str, config: Any, calls: list[Work], shapes: Any = None) -> list[Result]:
    """`shapes` are those of the weights, by name, where they must be the seeded ones."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        Path(folder, "calls.json").write_text(json.dumps(calls))
        if shapes:
            Path(folder, "shapes.json").write_text(json.dumps(shapes))
        script = Path(__file__).with_name("vllm_peer.py")
        subprocess.run([python, "-P", script, folder], stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "results.json").read_text())


def vllm_rate(shape: str, python: str) -> float:
    _, (seconds, _) = run_vllm(python, config_of(shape), [mix(2, is_warm_up=True), mix(3)])
    return sum(mix(3)["counts"]) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("shape", nargs="?", default="8B")
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM, to time it too")
    arguments = parser.parse_args()
    peer = arguments.vllm and vllm_rate(arguments.shape, arguments.vllm)  # first, as it takes the whole GPU
    print(
        f"{torch.cuda.get_device_name()}, {arguments.shape}"
        + (f"; vLLM: {peer:.0f} tokens/s" if peer else "")
    )
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        trial = _Trial(arguments.shape, folder)
        steps = {batch: trial.step(batch) for batch in (1, 8, 32)}
        trial.first_tokens(steps[1])
        rate = trial.rate()
        if peer:
            print(f"that is {rate / peer:.2f}x vLLM")
        print_profile(trial.generator, mix(4))


if __name__ == "__main__":
    main()
