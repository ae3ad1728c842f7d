"""One step of a Generator's engine, to repeat: its upload, its CUDA graph and the download of its tokens."""

import dataclasses
from typing import Any

from benchmarks.driver import Run
from ortops import Generator
from ortops.engine.core import Core
from ortops.engine.request import Plan, Request
from ortops.engine.sampling import Sampling
from ortops.engine.speculative.trees import plan_trees


def _planned(generator: Generator, prompts: list[list[int]], decodes: bool) -> tuple[Core, Plan]:
    """In a KV cache of its own: the prompts' prefill, or the decode step after it."""
    core = Core(dataclasses.replace(generator._engine.setup, token_budget=sum(map(len, prompts))))
    listener: Any = None
    for prompt in prompts:
        core.scheduler.add(Request(prompt, 2, Sampling(), listener))
    plan = core.scheduler.plan()
    if decodes:
        for request, firsts, _ in core._runner.start(plan)():
            core.scheduler.commit(request, firsts)
        plan = core.scheduler.plan()
    return core, plan


def bare_step(generator: Generator, prompts: list[list[int]], decodes: bool) -> tuple[Run, list[list[int]]]:
    """Also gives each prompt's new tokens, which the captured step must repeat."""
    core, plan = _planned(generator, prompts, decodes)
    results = core._runner.start(plan)()
    step, device = next(reversed(core._runner._shapes.values())), generator._engine.setup.model.device

    def run(_alive: Core = core) -> list[int]:
        step._runs.start(step._controls.upload)
        return device.read(step.tokens).tolist()[: len(prompts)]

    assert run() == [last for _, (last,), _ in results]
    return run, [[*request.tokens[request.prompt_length :], *last] for request, last, _ in results]


def bare_round(generator: Generator, prompt: list[int], tree: Any) -> tuple[Run, Run, int]:
    """A whole round after the prompt's first new token, the start of its verifying half, and its depth."""
    core, plan = _planned(generator, [prompt], decodes=True)
    (planned,) = plan_trees(tree, 1, generator._engine.setup.drafter.vocabulary, tree.nodes)
    assert core.scheduler.reserve(plan, planned.shape.spare_slots)

    def whole() -> int:
        return core._runner.start_round(plan, planned, 1)()[0][1][0]

    assert whole() == whole() == whole()
    current = core._runner._round
    assert (current._device.read(current._nodes["input_ids"]) >= 0).all()
    return whole, lambda: current._verify.start(current._controls.upload), planned.shape.depth
