"""The engine under load: python -m benchmarks.engine [SHAPE] [--int4] [--vllm PYTHON] [--parts PART ...]"""

import argparse
import gc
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

from benchmarks import four_bit_llamas
from benchmarks.checks import checking, exit_if_wrong
from benchmarks.decode import assert_best
from benchmarks.llamas import config_of, random_llama
from ortops import Generator
from ortops.export import export_pretrained

REQUESTS, LENGTHS = 256, (100, 1024)
BATCHES, PROMPT, SHORT, LONG = (1, 8, 32), 880, 16, 272  # so steps are at contexts of 896 to 1152
_REPEATS, _CHECKED_ANSWERS = 3, 8
_PARTS = ("steps", "first", "mix", "profile")
_KINDS = {
    "decode attention": "decode_attention|shares",
    "prefill attention": "attention_sm|place_heads|find_runs|list_tiles",
    "MoE": "moe_",
    "GEMMs": "few_rows|linear|weight_only|gemm|nvjet|cutlass|splitK",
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


def step_calls(batch: int) -> list[Work]:
    """Pairs of a long and a short call, of which the first is a warm-up."""
    draw = random.Random(100 + batch)
    return [
        {"prompts": [random_prompt(draw, PROMPT) for _ in range(batch)], "counts": [count] * batch}
        for count in (LONG, SHORT) * (1 + _REPEATS)
    ]


def step_seconds(results: list[Result]) -> float:
    """Of a token, over those by which the two calls of a pair differ."""
    pairs = zip(results[2::2], results[3::2], strict=True)
    return statistics.median(long[0] - short[0] for long, short in pairs) / (LONG - SHORT)


def workloads() -> dict[str, list[Work]]:
    """By name, the calls that a peer runs too."""
    steps = {f"batch {batch}": step_calls(batch) for batch in BATCHES}
    return steps | {"the mix": [mix(2, is_warm_up=True), mix(3)]}


def seconds_of(name: str, results: list[Result]) -> float:
    return results[-1][0] if name == "the mix" else step_seconds(results)


def figure_of(name: str, results: list[Result]) -> str:
    seconds = seconds_of(name, results)
    if name == "the mix":
        return f"{sum(map(len, results[-1][1])) / seconds:.0f} tokens/s, in {seconds:.2f} s"
    return f"{seconds * 1e6:.0f} us a step"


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
    def __init__(self, folder: str | Path) -> None:
        torch.cuda.empty_cache()
        seconds, self.generator = _timed(lambda: Generator(folder, cuda_graph=True))
        self._draw, before = random.Random(1), _used_bytes()
        self._run([random_prompt(self._draw, 20)], 20)
        taken = (_used_bytes() - before) / 1e6
        print(f"opens in {seconds:.1f} s; a prompt of 20 tokens then takes {taken:.0f} MB")

    def _run(self, prompts: list[list[int]], counts: Any) -> Result:
        return run_ours(self.generator, prompts, counts)

    def run(self, calls: list[Work]) -> list[Result]:
        results = [self._run(*call.values()) for call in calls]
        with checking("no prefix is reused"):
            assert not self.generator.statistics.cached_tokens
        return results

    def first_tokens(self, step: float) -> tuple[list[Work], list[Result]]:
        """Gives the last call, to be checked."""
        firsts, seconds = [self._run([random_prompt(self._draw, 2048)], 1)[0] for _ in range(11)], []
        print(f"the first token of 2048: {statistics.median(firsts[2:]) * 1e3:.1f} ms")
        for _ in range(7):
            first_turn = random_prompt(self._draw, 3980)
            prompt = first_turn + self._run([first_turn], 20)[1][0] + random_prompt(self._draw, 50)
            took, (answer,) = self._run([prompt], 1)
            seconds.append(took)
        took, cached = statistics.median(seconds[2:]), self.generator.statistics.cached_tokens
        print(
            f"the first token of a second turn, with {cached} of {len(prompt)} tokens cached: "
            f"{took * 1e3:.1f} ms, or {took / step:.2f} decode steps"
        )
        return [{"prompts": [prompt], "counts": [1]}], [(took, [answer])]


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


def run_vllm(
    python: str, model: Any, work: dict[str, list[Work]], shapes: Any = None
) -> dict[str, list[Result]]:
    """`model` is a checkpoint's folder, or a config. `shapes`, by name, ask for the seeded weights."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(model, Path):
            for file in model.resolve().iterdir():
                Path(folder, file.name).symlink_to(file)
        else:
            model.save_pretrained(folder)
        Path(folder, "calls.json").write_text(json.dumps([call for calls in work.values() for call in calls]))
        if shapes:
            Path(folder, "shapes.json").write_text(json.dumps(shapes))
        script = Path(__file__).with_name("vllm_peer.py")
        subprocess.run([python, "-P", script, folder], stdout=sys.stderr, check=True)
        results = iter(json.loads(Path(folder, "results.json").read_text()))
    return {name: [next(results) for _ in calls] for name, calls in work.items()}


def _model_and_export(shape: str, is_int4: bool, folder: str) -> tuple[Callable[[], Any], str | Path]:
    """The first gives the model in eager torch."""
    if is_int4:
        kind = four_bit_llamas.SYMMETRIC
        return lambda: four_bit_llamas.dequantised_llama(shape, kind), four_bit_llamas.exported(shape, kind)
    model = random_llama(shape, "cuda")
    export_pretrained(model, folder, check=False)  # the answers are checked
    return lambda: model, folder


def check_answers(model: Any, calls: list[Work], results: list[Result]) -> None:
    """Some answers of the last call with the longest ones."""
    index = max(reversed(range(len(calls))), key=lambda i: sum(calls[i]["counts"]))
    (prompts, counts), answers = calls[index].values(), results[index][1]
    assert list(map(len, answers)) == counts
    for row in range(0, len(prompts), max(len(prompts) // _CHECKED_ANSWERS, 1)):
        ids = torch.tensor([prompts[row] + answers[row][:-1]], device="cuda")
        assert_best(model(ids, logits_to_keep=counts[row], use_cache=False).logits, [answers[row]])


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("shape", nargs="?", default="8B")
    parser.add_argument(
        "--int4", action="store_true", help="one checkpoint for both sides, with its LM head in fp16"
    )
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM, to time it too")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    arguments = parser.parse_args()
    if "first" in arguments.parts and "steps" not in arguments.parts:
        parser.error("the first tokens are compared with a step: add steps to --parts")
    return arguments


def main() -> None:
    arguments = _arguments()
    shape, is_int4, parts = arguments.shape, arguments.int4, arguments.parts
    work = {k: calls for k, calls in workloads().items() if ("mix" if k == "the mix" else "steps") in parts}
    theirs, ours = {}, {}
    if arguments.vllm and work:  # first, as it takes the whole GPU
        model = four_bit_llamas.checkpoint(shape, four_bit_llamas.SYMMETRIC) if is_int4 else config_of(shape)
        theirs = run_vllm(arguments.vllm, model, work)
    print(f"{torch.cuda.get_device_name()}, {shape} in {'int4' if is_int4 else 'fp16'}")
    for name, results in theirs.items():
        print(f"vLLM, {name}: {figure_of(name, results)}", flush=True)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        load_model, exported = _model_and_export(shape, is_int4, folder)
        trial = _Trial(exported)
        for name, calls in work.items():
            ours[name] = trial.run(calls)
            ratio = theirs and seconds_of(name, theirs[name]) / seconds_of(name, ours[name])
            beside = f"; {ratio:.2f}x vLLM" if ratio else ""
            print(f"{name}: {figure_of(name, ours[name])}{beside}", flush=True)
        if "first" in parts:
            work["a second turn"], ours["a second turn"] = trial.first_tokens(step_seconds(ours["batch 1"]))
        if "profile" in parts:
            print_profile(trial.generator, mix(4))
        del trial  # its KV cache may leave no room for the eager model
        gc.collect()
        model = load_model()
        for side, results in {"ortops": ours, "vLLM": theirs if is_int4 else {}}.items():
            for name in results:  # in fp16, vLLM has weights of its own
                with checking(f"{side}, {name}"):
                    check_answers(model, work[name], results[name])
    exit_if_wrong()


if __name__ == "__main__":
    main()
