"""Decides which tokens each step computes. It never sees a device."""

from collections import OrderedDict
from collections.abc import Collection, Sequence

from ortops.engine.block_tables import BlockTables
from ortops.engine.request import Entry, Plan, Request

_SOURCE_BUDGET = 2**14  # an encoder's positions in one step, with their padding


class Scheduler:
    """Each step spends one token budget: on running requests, oldest first, and then on waiting ones.

    One plan may be made before the one before it is committed. With `pads_steps`, a step costs as if each
    of its requests had as many tokens as the longest, as it does in PagedAttention's function body.
    """

    def __init__(
        self, tables: BlockTables, token_budget: int, max_batch: int, pads_steps: bool = False
    ) -> None:
        self.tables, self._budget, self._pads_steps = tables, token_budget, pads_steps
        self._max_batch = min(max_batch, token_budget)
        self.running: dict[Request, None] = {}
        self.waiting: OrderedDict[Request, None] = OrderedDict()

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, request: Request) -> None:
        if not request.is_done:
            self.waiting[request] = None

    def end(self, request: Request) -> None:
        request.is_done = True
        self.waiting.pop(request, None)
        if request in self.running:
            del self.running[request]
            self.tables.detach(request)

    def finish(self, request: Request) -> None:
        """Ends it. Its successor, if it has one, starts before those that wait."""
        self.end(request)
        if successor := request.successor:
            request.successor, self.waiting[successor] = None, None
            self.waiting.move_to_end(successor, last=False)

    def plan(self) -> Plan:
        plan = Plan()
        for request in self.running:
            self.tables.settle(request)
        if not self._plan_suspect(plan):
            preempted = self._plan_running(plan, list(self.running))
            while (
                not preempted
                and self.waiting
                and not next(iter(self.waiting)).is_suspect
                and self._admit(plan)
            ):
                pass
        return plan

    def _plan_suspect(self, plan: Plan) -> bool:
        """Whether the plan is one request's alone."""
        if self.running and (youngest := next(reversed(self.running))).is_suspect:
            self._plan_running(plan, [youngest])
            return youngest in self.running or not self.running
        return bool(self.waiting) and next(iter(self.waiting)).is_suspect and self._admit(plan)

    def _plan_running(self, plan: Plan, requests: Sequence[Request]) -> bool:
        """Whether one was preempted."""
        preempted = False
        for request in requests:
            length = len(request.tokens) + request.pending
            if (
                length >= request.last_length
                or not request.tables
                or not (size := self._chunk(plan, request))
            ):
                continue
            while request.tables and not self.tables.extend(request, request.computed + size):
                preempted = True
                if len(self.running) == 1:
                    self._starve(plan, request)
                else:
                    self._preempt(next(reversed(self.running)))
            if request.tables:
                self._enter(plan, request, size)
        return preempted

    def _admit(self, plan: Plan) -> bool:
        request = next(iter(self.waiting))
        if len(self.running) >= self._max_batch or request.pending or not self._room(plan):
            return False
        self.tables.attach(request)
        size, encodes = self._chunk(plan, request), bool(request.source and not request.source_blocks)
        sources = [each.source.length for each in (*plan.encoded, request) if encodes and each.source]
        fits = len(sources) < 2 or len(sources) * max(sources) <= _SOURCE_BUDGET
        fits = fits and (not self.running or self.tables.has_room(request, len(self.running) // 4))
        if not (fits and self.tables.extend(request, request.computed + size)):
            self.tables.detach(request)
            if not self.running:
                self._starve(plan, request)
            return False
        if request.cached_tokens is None:
            request.cached_tokens = (
                request.source.length * (not encodes) if request.source else request.computed
            )
        del self.waiting[request]
        self.running[request] = None
        if encodes:  # the encoder runs before the step, so the rest of this plan may share its result
            plan.encoded.append(request)
            self.tables.publish_source(request)
        self._enter(plan, request, size)
        return True

    def _room(self, plan: Plan) -> int:
        """The tokens that one more entry may have."""
        if not self._pads_steps:
            return self._budget - plan.tokens
        each = self._budget // (len(plan.entries) + 1)
        return each if all(entry.size <= each for entry in plan.entries) else 0

    def _chunk(self, plan: Plan, request: Request) -> int:
        return min(
            len(request.tokens) + request.pending - request.computed, self._room(plan), self.tables.most_chunk
        )

    def _enter(self, plan: Plan, request: Request, size: int) -> None:
        samples = request.computed + size == len(request.tokens) + request.pending
        plan.entries.append(Entry(request, request.computed, size, samples))
        plan.tokens += size
        request.computed += size
        request.pending += samples

    def _preempt(self, request: Request) -> None:
        """It is computed again later, from the prefix that is then still cached."""
        del self.running[request]
        self.tables.detach(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _starve(self, plan: Plan, request: Request) -> None:
        self.end(request)
        plan.starved.append(request)

    def reserve(self, plan: Plan, slots: int) -> bool:
        """So many for each entry, for a draft tree. Nobody is preempted for those."""
        return all(self.tables.extend(entry.request, entry.start + slots) for entry in plan.entries)

    def commit(self, request: Request, tokens: list[int]) -> None:
        """A step's token, or those of a round, which has computed the slots of all but the last."""
        request.tokens.extend(tokens)
        request.pending -= 1
        request.computed += len(tokens) - 1
        request.is_suspect = False

    def restart(self, suspects: Collection[Request]) -> None:
        """After a step has failed, and with none under way. No block's content is trusted."""
        for request in reversed(list(self.running)):
            self._preempt(request)
        for request in self.waiting:
            request.pending = 0
        for request in suspects:
            request.is_suspect = True
        self.tables.forget()
