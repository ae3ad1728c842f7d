"""The scheduler and the block pools, on a fake runner whose slots hold a hash of the tokens up to them."""

import random
from collections import Counter

import numpy as np
import pytest

from ortops.engine.block_pool import BlockPool
from ortops.engine.block_tables import BlockTables
from ortops.engine.request import Request, Source
from ortops.engine.sampling import Sampling
from ortops.engine.scheduler import Scheduler

BLOCK = 4


def states_of(request, tokens):
    states = [request.source and request.source.digest]
    for token in tokens:
        states.append(hash((states[-1], token)))
    return states[1:]


def next_token(request, tokens):
    return states_of(request, tokens)[-1] % 3


def alone(request):
    tokens = list(request.tokens[: request.prompt_length])
    while len(tokens) < request.last_length:
        tokens.append(next_token(request, tokens))
    return tokens


def tables_of(capacity, windows=(None,), has_source=False, memory=None, retained=0):
    def pool(window):
        return BlockPool(window, capacity, lambda blocks: blocks <= (memory or capacity), retained)

    return BlockTables(list(map(pool, windows)), pool(None) if has_source else None, BLOCK)


def request_of(prompt, count=1, source=None):
    return Request(prompt, count, Sampling(), None, source)


class FakeRunner:
    """Checks every slot that a step reads, and every block that it writes."""

    def __init__(self, scheduler):
        self.scheduler, self.tables = scheduler, scheduler.tables
        self.slots, self.sources, self.latest = {}, {}, {}

    def run(self, plan, drafts=0):
        for request in plan.encoded:
            self.sources |= {
                block: (request.source.digest, i) for i, block in enumerate(request.source_blocks)
            }
        written, results = {}, {}
        for request, start, size, samples in plan.entries:
            tokens = list(request.tokens)
            if start + size > len(tokens):
                tokens.append(self.latest[request])
            new = []
            for _ in range(min(1 + drafts, request.last_length - len(tokens)) if samples else 0):
                new.append(next_token(request, tokens + new))
            states, end = states_of(request, tokens + new), start + size + max(len(new) - 1, 0)
            for group, (pool, table) in enumerate(zip(self.tables.pools, request.tables, strict=True)):
                for slot in range(max(start - pool.window, 0) if pool.window else 0, end):
                    block = table[slot // BLOCK]
                    assert block >= 0 and pool.references[block] > 0
                    if slot < start:
                        assert self.slots[group, block, slot % BLOCK] == states[slot]
                    else:
                        assert pool.references[block] == 1 and block not in pool._digests
                        written[group, block, slot % BLOCK] = states[slot]
            if request.source:
                expected = [(request.source.digest, i) for i in range(-(-request.source.length // BLOCK))]
                assert [self.sources[block] for block in request.source_blocks] == expected
            if samples:
                results[request] = new
        self.slots |= written  # only now, as no entry may rely on another's
        self.latest = {request: new[0] for request, new in results.items()}
        return results

    def commit(self, results):
        for request, tokens in results.items():
            if not request.is_done:
                self.scheduler.commit(request, tokens)
                if len(request.tokens) == request.last_length:
                    self.scheduler.end(request)

    def assert_no_block_is_lost(self):
        running = self.scheduler.running
        held = [(pool, [r.tables[i] for r in running]) for i, pool in enumerate(self.tables.pools)]
        if self.tables.source_pool:
            held.append((self.tables.source_pool, [r.source_blocks for r in running]))
        for pool, tables in held:
            counts = Counter(block for table in tables for block in table if block >= 0)
            assert pool.references == [counts[block] for block in range(len(pool.references))]
            assert sorted([*counts, *pool._free, *pool._cached]) == list(range(len(pool.references)))
            assert len(pool.references) <= pool.capacity

    def drain(self):
        while not self.scheduler.is_idle:
            self.commit(self.run(self.scheduler.plan()))


@pytest.mark.parametrize("seed", range(150))
def test_random_traffic_loses_no_block_and_every_request_ends_as_it_does_alone(seed):
    draw = random.Random(seed)
    capacity, has_source = draw.choice([3, 6, 12, 40]), draw.random() < 0.3
    windows = draw.choice([(None,), (5,), (None, 3), (9, None, 2)])
    memory = draw.choice([None, None, capacity // 2 + 1])  # the device may run out before the cap
    tables = tables_of(capacity, windows, has_source, memory, retained=draw.choice([0, 8]))
    budget, max_batch, pads = draw.choice([1, 5, 16, 64]), draw.choice([1, 3, 50]), draw.random() < 0.2
    scheduler = Scheduler(tables, budget, max_batch, pads)
    runner, looks_ahead = FakeRunner(scheduler), draw.random() < 0.6
    prefixes = [draw.choices(range(3), k=30) for _ in range(2)]
    sources = [Source.of({"ids": np.array([n])}, draw.randint(1, 2 * BLOCK)) for n in range(3)]

    def arrival():
        longest = min(tables.most_tokens, 50)
        prompt = (
            draw.choice(prefixes)[: draw.randint(0, 30)] + draw.choices(range(3), k=draw.randint(1, 9))
        )[:longest]
        count = draw.randint(1, min(longest - len(prompt) + 1, 20))
        return request_of(prompt, count, draw.choice(sources) if has_source else None)

    requests, cut_short, earlier = [], set(), {}
    for step in range(20_000):
        if len(requests) < 25 and draw.random() < 0.3:
            requests.append(arrival())
            scheduler.add(requests[-1])
        if requests and draw.random() < 0.02 and not (request := draw.choice(requests)).is_done:
            cut_short.add(request)
            scheduler.end(request)
        plan = scheduler.plan()
        assert memory or not plan.starved
        cut_short.update(plan.starved)
        sizes = [entry.size for entry in plan.entries]
        assert (len(sizes) * max(sizes, default=0) if pads else sum(sizes)) <= budget and len(
            sizes
        ) <= max_batch
        is_decode = not earlier and all(entry.samples and entry.size == 1 for entry in plan.entries)
        drafts = draw.randint(0, 3) if is_decode and draw.random() < 0.3 and scheduler.reserve(plan, 4) else 0
        runner.assert_no_block_is_lost()
        if step < 200 and draw.random() < 0.01:  # the step fails, and spoils the cache
            runner.commit(earlier)
            scheduler.restart([entry.request for entry in plan.entries])
            runner.slots, runner.sources, earlier = {}, {}, {}
            continue
        results = runner.run(plan, drafts)
        runner.commit(earlier)
        earlier = results if looks_ahead and not drafts else runner.commit(results) or {}
        if len(requests) == 25 and scheduler.is_idle:
            break
    assert all(request.is_done for request in requests) and scheduler.is_idle
    runner.assert_no_block_is_lost()
    for request in requests:
        assert list(request.tokens) == alone(request)[: len(request.tokens) if request in cut_short else None]


def test_running_requests_come_first_and_the_youngest_is_preempted():
    scheduler = Scheduler(tables_of(4), 9, 8)
    runner = FakeRunner(scheduler)
    old, young = request_of([0] * 7, 9), request_of([1] * 6, 9)
    sizes = []
    for request in (old, young):
        scheduler.add(request)
    for _ in range(3):
        plan = scheduler.plan()
        sizes.append([(entry.request, entry.size) for entry in plan.entries])
        runner.commit(runner.run(plan))
    assert sizes == [[(old, 7), (young, 2)], [(old, 1), (young, 4)], [(old, 1)]]
    assert list(scheduler.waiting) == [young]


@pytest.mark.parametrize("windows", [(None,), (5,), (None, 5)])
def test_a_later_turn_reuses_generated_tokens_too(windows):
    scheduler = Scheduler(tables_of(99, windows, retained=99), 64, 8)
    runner, first = FakeRunner(scheduler), request_of([0, 1, 2] * 3, 12)
    scheduler.add(first)
    runner.drain()
    later = [request_of([*first.tokens, 1]), request_of(first.tokens[:8]), request_of([2, *first.tokens])]
    for request in later:
        scheduler.add(request)
    runner.drain()
    assert [request.cached_tokens for request in later] == [20, 4, 0]


def test_a_window_gives_back_its_blocks_and_the_pool_grows_with_its_use():
    tables = tables_of(1000, (None, 6))
    scheduler = Scheduler(tables, 4, 8)
    scheduler.add(request_of([1] * 50, 150))
    FakeRunner(scheduler).drain()
    full, window = (len(pool.references) for pool in tables.pools)
    assert 50 <= full <= 63 and window <= 4
