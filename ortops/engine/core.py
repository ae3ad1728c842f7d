"""The loop of one thread: plan a step, start it, and hand out the tokens of the one before."""

import functools
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ortops.engine.block_pool import BlockPool
from ortops.engine.block_tables import BlockTables
from ortops.engine.encoder_session import EncoderSession
from ortops.engine.kv_cache import KVCache
from ortops.engine.model import Model
from ortops.engine.model_runner import Finish, ModelRunner, Result
from ortops.engine.request import Plan
from ortops.engine.scheduler import Scheduler
from ortops.engine.shapes import power_of_two
from ortops.engine.single_ops import SingleOps
from ortops.engine.speculative.drafter import Drafter
from ortops.engine.speculative.payoff import Payoff
from ortops.engine.speculative.trees import Tree, plan_trees, usual_nodes
from ortops.formats.generation import CROSS, FULL, Settings

_RETAINED_TOKENS = 2**15  # of finished requests, where the caller sets no cap
_MOST_NODES = 4096  # of all trees in a round


@dataclass(frozen=True)
class Setup:
    settings: Settings
    model: Model
    drafter: Drafter | None
    encoder: EncoderSession | None
    ops: SingleOps
    block_size: int
    cache_bytes: int
    fills_cache: bool  # with the prefixes of finished requests
    reuses_prefixes: bool
    token_budget: int
    max_batch: int

    def new_cache(self) -> KVCache:
        cache = KVCache([self.model, *([self.drafter.head] if self.drafter else [])], self.block_size)
        if self.cache_bytes < cache.block_bytes:
            raise ValueError(
                f"the KV cache may take {self.cache_bytes} bytes (cache_bytes), and its first "
                f"{self.block_size} tokens need {cache.block_bytes}"
            )
        cache.limit_to(self.cache_bytes // cache.block_bytes)
        return cache


class _Started(NamedTuple):
    plan: Plan
    finish: Finish
    tree: Tree | None  # for a round


def _grow(cache: KVCache, group: str, is_sharded: bool, blocks: int) -> bool:
    if not (has_grown := cache.grow(group, blocks)) and is_sharded:  # the other ranks would plan otherwise
        raise MemoryError("this rank's GPU has no memory left for the KV cache: lower cache_bytes")
    return has_grown


class Core:
    """It takes memory only as it runs."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self.cache = setup, setup.new_cache()
        model, capacity = setup.model, self.cache.capacity
        retained = capacity if setup.fills_cache else _RETAINED_TOKENS // setup.block_size

        def pool_of(group: str) -> BlockPool:
            grow = functools.partial(_grow, self.cache, group, setup.settings.tp > 1)
            return BlockPool(None if group in (FULL, CROSS) else int(group), capacity, grow, retained)

        pools, source_pool = list(map(pool_of, self.cache.groups)), pool_of(CROSS) if setup.encoder else None
        tables = BlockTables(pools, source_pool, setup.block_size, setup.reuses_prefixes)
        self.scheduler = Scheduler(tables, setup.token_budget, setup.max_batch, pads_steps=not model.is_fused)
        self.looks_ahead = model.is_fused_on_gpu
        self._started: _Started | None = None
        self._collected: tuple[list[Result], int] = [], 0  # and each one's share of the weights' bytes
        self._payoffs: defaultdict[int, Payoff] = defaultdict(Payoff)  # by the batch size
        self._usual_trees: dict[int, Tree] = {}
        self._latest: tuple[object, float] = None, 0.0  # a step's kind, and when it finished

    @functools.cached_property
    def _runner(self) -> ModelRunner:
        setup = self._setup
        return ModelRunner(
            setup.model,
            setup.drafter,
            setup.encoder,
            self.cache,
            setup.ops,
            setup.token_budget,
            setup.max_batch,
        )

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self._started

    def wants_round(self) -> bool:
        """It depends on the clock, unless a request brought its own tree."""
        running = self.scheduler.running
        if not self._setup.drafter or not running:
            return False
        return self._payoffs[power_of_two(len(running))].drafts or any(request.tree for request in running)

    def advance(self, drafts: bool) -> None:
        """Where the host can look ahead, this leaves a step under way, unless all requests have ended."""
        if self._started and (drafts or self._started.tree):  # a round's tokens pass through the host
            self._collect()
        plan, started = self.scheduler.plan(), None
        try:
            started = self._start(plan, drafts) if plan.entries else None
        except Exception as error:
            if self._collect():
                self._recover(plan, error)
        if self._collect():
            self._started = started
        self._hand_out()
        for request in plan.starved:
            request.listener.on_error(
                MemoryError("the GPU has no memory left for the KV cache of one request")
            )
        if self._started and (not self.looks_ahead or self.scheduler.is_idle):
            self._collect()
            self._hand_out()

    def _start(self, plan: Plan, drafts: bool) -> _Started:
        if drafts and self._runner.can_draft(plan):
            rows = self._runner.round_rows(plan)
            tree = self._tree_for(plan, rows)
            is_small = rows * tree.shape.nodes <= _MOST_NODES
            if is_small and self.scheduler.reserve(plan, tree.shape.spare_slots):
                return _Started(plan, self._runner.start_round(plan, tree, rows), tree)
        return _Started(plan, self._runner.start(plan), None)

    def _tree_for(self, plan: Plan, rows: int) -> Tree:
        """A round has one shape: that of the oldest request which brought a tree."""
        if given := next((entry.request.tree for entry in plan.entries if entry.request.tree), None):
            return given
        setup = self._setup
        assert setup.drafter
        nodes = usual_nodes(rows, setup.settings.weight_bytes, setup.model.device.gpu is not None)
        if nodes not in self._usual_trees:
            (self._usual_trees[nodes],) = plan_trees(None, 1, setup.drafter.vocabulary, nodes)
        return self._usual_trees[nodes]

    def _collect(self) -> bool:
        """Waits for the step under way, if any, and says whether it went well."""
        started, self._started = self._started, None
        if not started:
            return True
        try:
            results = started.finish()
        except Exception as error:
            self._recover(started.plan, error)
            return False
        settings, depth = self._setup.settings, started.tree.shape.depth if started.tree else 0
        weight_bytes = settings.weight_bytes + depth * (settings.draft_weight_bytes or 0)
        for request, tokens, _ in results:
            if not request.is_done:
                self.scheduler.commit(request, tokens)
        self._collected = results, weight_bytes // len(started.plan.entries)
        if self._setup.drafter:
            self._note_time(started, sum([len(tokens) for _, tokens, _ in results]))
        return True

    def _hand_out(self) -> None:
        (results, share), self._collected = self._collected, ([], 0)
        for request, tokens, logprobs in results:
            try:
                if not request.is_done and request.listener.on_tokens(request, tokens, logprobs, share):
                    self.scheduler.finish(request)
            except Exception as error:
                self.scheduler.end(request)
                request.listener.on_error(error)
        if self.scheduler.is_idle:
            self._latest = None, 0.0

    def _note_time(self, started: _Started, tokens: int) -> None:
        plan, now = started.plan, time.perf_counter()
        size = power_of_two(len(plan.entries))
        kind = (size, started.tree and started.tree.shape) if plan.is_decode else None
        (earlier, then), self._latest = self._latest, (kind, now)
        if not kind or any(entry.request.tree for entry in plan.entries):
            return
        seconds = now - then if kind == earlier else None
        if started.tree:
            self._payoffs[size].note_round(seconds, tokens / len(plan.entries))
        else:
            self._payoffs[size].note_step(seconds)

    def _recover(self, plan: Plan, error: Exception) -> None:
        """A request fails only for a step that it had alone. Ranks cannot agree on that, so there all do."""
        if self._setup.settings.tp > 1:
            raise error
        self._hand_out()
        self._runner.forget()
        requests = [entry.request for entry in plan.entries]
        self.scheduler.restart(requests)
        if len(requests) == 1 and not requests[0].is_done:
            self.scheduler.end(requests[0])
            requests[0].listener.on_error(error)

    def abandon(self, error: BaseException) -> None:
        """Ends every request, without trust in this object's state."""
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            request.is_done = True
            request.listener.on_error(error)
