"""The host's side of the loop on the device: it gives each step its orders, and later reads how it went.

When a step is started, the one before may still be running. So the host knows each text only up to that one's
anchor, and makes room for whatever it may add.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import numpy as np

from forerun.cache.pages import Slot
from forerun.cache.recurrent import RecurrentPool
from forerun.contracts.backend import Backend, LoopProgram
from forerun.contracts.batch import PAGE, Tensor, drafts_on
from forerun.contracts.drafter import MAX_DRAFT, Draft, Drafter, DraftJob
from forerun.contracts.loop import (
    END,
    HEAD,
    LEAST_REPLY_MATCH,
    STOPS,
    Cursor,
    LoopOps,
    Memory,
    Order,
    Orders,
    Rates,
)
from forerun.contracts.ops import Ops
from forerun.contracts.sampling import seed_key
from forerun.contracts.scheduler import Proposal
from forerun.engine.looped_step import MAX_REPLIES, Looped, Results
from forerun.engine.request import Request, Taken
from forerun.engine.runner import Runner
from forerun.scheduling.ahead import NO_DRAFTS, AheadScheduler, Plan

# Each field holds the number of its column.
_ORDER: Any = Order._make(range(len(Order._fields)))
_RATE: Any = Rates._make(range(len(Rates._fields)))

NOTHING = Proposal()


class _Line(NamedTuple):
    """What stays the same for as long as a sequence is on the device."""

    number: int
    counts: Any
    rates: Any
    most: int
    reach: int
    """The cells after its anchor's that its guesses and its drafters may write to."""


class Launch(NamedTuple):
    """The device's part of one step."""

    slots: Mapping[Request, Slot]
    looped: Looped
    plan: Plan
    drafters: Mapping[Request, str]
    """The network that guesses for each."""
    programs: Mapping[str, LoopProgram]

    @property
    def lead(self) -> int:
        """The most tokens that it adds to one sequence."""
        return 1 + min(self.plan.spare, MAX_DRAFT)


def _write(memory: Memory[Tensor], ops: Ops, inputs: tuple[Tensor, Tensor]) -> tuple[()]:
    cast(LoopOps, ops).write_words(memory, *inputs)
    return ()


class DeviceLoop:
    def __init__(
        self,
        backend: Backend,
        runner: Runner,
        drafters: Sequence[Drafter],
        traffic: Callable[[int], float] | None,
    ) -> None:
        assert runner.memory
        self.scheduler = AheadScheduler(traffic)
        self._runner, self._pool = runner, runner.pool
        self._lookup = next(
            (drafter for drafter in drafters if drafter.loops and drafter.pace == "free"), None
        )
        for drafter in drafters:
            if drafter.loops:
                drafter.attach(runner.memory)
        largest = np.zeros(HEAD + runner.context, np.int32), np.zeros(1, np.int32)
        self._writer = backend.compile(partial(_write, runner.memory), largest)
        self._lines: dict[Request, _Line] = {}
        self._unsent: list[list[int]] = []  # replies
        self._replies = self._next_reply = 0
        self._started: list[LoopProgram] = []

    @staticmethod
    def takes(request: Request) -> bool:
        """Grammars need the host after each token, and the threshold scheduler's rules after each cycle."""
        policy, drafters = request.policy, request.drafters
        able = not drafters or (policy.scheduler == "cost" and all(drafter.loops for drafter in drafters))
        return able and policy.device_loop and not request.grammar

    def make_room(self, slots: Mapping[Request, Slot], before: Launch) -> bool:
        """Whether a step is of use after the one that is running, and has pages wherever that one ends."""
        lead = before.lead
        return any(len(request.tokens) + 1 < request.longest for request in slots) and all(
            self._pool.reserve(slot, min(len(request.tokens) + lead, request.longest))
            for request, slot in slots.items()
        )

    def launch(self, slots: Mapping[Request, Slot], rows: int, spare: int, before: Launch | None) -> Launch:
        """Start the drafters. The step has `rows` of the host's, and room for `spare` guesses."""
        if not before:
            self._send(slots)
        lines, lead = [self._lines[request] for request in slots], before.lead if before else 0
        lengths = [min(len(request.tokens) + lead, request.longest) for request in slots]
        cells = [*map(self._cells, slots, slots.values(), lengths)]
        tables = self._runner.tables([*slots.values()], cells, bool(before))
        counts, rates = np.array([line.counts for line in lines]), np.array([line.rates for line in lines])
        counts[:, _ORDER.cells] = cells
        biases = self._place_settings(slots, counts)
        orders, plan, programs = Orders(counts, rates), NO_DRAFTS, {}
        drafters: dict[Request, str] = {}
        if most := sum([line.most for line in lines]):
            plan = self.scheduler.plan([*slots], rows + len(slots), min(spare, most))
        self._pass_on(plan, orders)
        for drafter, sequences in plan.drafters.items():
            asked = {*sequences}
            ready = {
                number: request
                for number, (request, length) in enumerate(zip(slots, lengths, strict=True))
                if request in asked and drafter.prepare(request, length)
            }
            if own := [*ready]:
                correction = self.scheduler.calibrations.correction(drafter.name)
                rates[own, _RATE.shift], rates[own, _RATE.slope] = correction
                windows = () if isinstance(tables.window_pages, tuple) else tables.window_pages[own]
                unseen, its = before.looped.rows if before else 0, Orders(counts[own], rates[own])
                job = DraftJob([*ready.values()], its, tables.pages[own], windows, plan.depth, unseen)
                programs[drafter.name] = drafter.start(job)
                self._started.append(programs[drafter.name])
                drafters |= dict.fromkeys(ready.values(), drafter.name)
        looped = Looped(orders, tables, biases, len(slots) + plan.spare, plan.guesses)
        return Launch(slots, looped, plan, drafters, programs)

    def finish(
        self, launch: Launch, results: Results[Any], followed: bool
    ) -> tuple[dict[Request, Proposal], list[Taken], float]:
        """The proposal of each request that has not ended meanwhile, what it took, and the drafting's time.

        `followed` says that the next step has been started.
        """
        for _ in launch.programs:
            self._started.pop(0).finish()
        drafting = {name: program.seconds for name, program in launch.programs.items()}
        proposals, taken = self._accept(launch, results, followed)
        self.scheduler.review(launch.plan, results.trees, results.results, drafting, self._runner.seconds)
        self.scheduler.settle(zip(proposals.values(), (tokens for tokens, _ in taken), strict=True))
        return proposals, taken, sum(drafting.values())

    def abandon(self) -> None:
        while self._started:
            self._started.pop(0).finish()

    def _accept(
        self, launch: Launch, results: Results[Any], followed: bool
    ) -> tuple[dict[Request, Proposal], list[Taken]]:
        proposals, taken, size = {}, [], self._runner.vocab_size
        drafts = self._drafts(launch, results) if launch.plan.guesses else [NOTHING.draft] * len(launch.slots)
        for (request, slot), result, draft in zip(
            launch.slots.items(), results.results.tolist(), drafts, strict=True
        ):
            if request.finish_reason:
                continue
            first, rows, path, ended, _ = result
            proposals[request] = Proposal(draft, rows - 1) if draft.tokens else NOTHING
            taken.append(request.take_path(drafts_on(path), results.drawn, first, size))
            if isinstance(self._pool, RecurrentPool):
                self._pool.run(slot, 0, rows, 1)
                if followed and request.finish_reason and not ended:
                    self._pool.spoil(slot)
        return proposals, taken

    def forget(self, request: Request) -> None:
        """It has left the batch, for now or for good. It need not have been on the device."""
        if self._lines.pop(request, None):
            self.scheduler.calibrations.drop_optimism()
        if request.output and self._lookup in request.drafters and self._lookup and self._lookup.replies:
            self._unsent.append([*request.tokens[max(0, request.prompt_length - LEAST_REPLY_MATCH) :], END])
            if len(self._unsent) > len(self._runner.texts) and not self._lines:
                self._send({})

    def _send(self, slots: Mapping[Request, Slot]) -> None:
        """The texts that the device lacks."""
        while self._unsent and self._lookup:
            size = min(self._lookup.replies, MAX_REPLIES)
            reply = self._unsent.pop(0)[-size:]
            start = self._next_reply if self._next_reply + len(reply) <= size else 0
            self._write(reply, HEAD + start)
            self._next_reply = start + len(reply)
            self._replies = max(self._replies, self._next_reply)
        for request in slots:
            if request not in self._lines:
                taken = {line.number for line in self._lines.values()}
                number = next(number for number in range(len(taken) + 1) if number not in taken)
                head = [*Cursor(len(request.tokens), draw=request.draw), *[END] * HEAD][:HEAD]
                self._write([*head, *request.tokens], self._runner.texts[number] - HEAD)
                self._lines[request] = self._line(request, number)

    def _write(self, words: Sequence[int], start: int) -> None:
        self._writer((np.array(words, np.int32), np.array([start], np.int32)))

    def _line(self, request: Request, number: int) -> _Line:
        sampling, rollback = request.sampling, self._runner.rollback
        most = min(rollback.rows - 1 if rollback else MAX_DRAFT, MAX_DRAFT) * bool(request.drafters)
        most = min(most, request.policy.tree_nodes) if request.branches else most
        seed = np.array([seed_key(sampling.seed)], np.uint64).view(np.int32).tolist()
        top_k, logprobs = np.frombuffer(sampling.lines[1], np.int32).tolist()
        order = Order._make([0] * len(Order._fields))._replace(
            line=number,
            text=self._runner.texts[number],
            prompt_length=request.prompt_length,
            longest=request.longest,
            seed_low=seed[0],
            seed_high=seed[1],
            top_k=top_k,
            logprobs=logprobs,
            penalised=sampling.penalises,
            branches=request.branches,
            most=most,
            looks_up=self._lookup in request.drafters,
        )
        ids = range(self._runner.vocab_size)
        stops = islice(chain(filter(ids.__contains__, request.stop_tokens), [END] * STOPS), STOPS)
        rates = np.zeros(len(Rates._fields), np.float32)
        rates[: _RATE.shift] = np.frombuffer(sampling.lines[0], np.float32)
        reach = max([most, *(drafter.reach - 1 for drafter in request.drafters)])
        return _Line(number, np.array([*order, *stops], np.int32), rates, most, reach)

    def _cells(self, request: Request, slot: Slot, length: int) -> int:
        """For which it has pages, if it is this long by now. Guesses get only spare ones."""
        wanted = length + self._lines[request].reach
        if wanted > len(slot.pages) * PAGE:
            self._pool.reserve(slot, min(wanted, self._runner.context))
        request.pages = slot.pages
        return min(wanted, len(slot.pages) * PAGE)

    def _place_settings(self, slots: Mapping[Request, Slot], counts: Any) -> list[float]:
        """Give each sequence its place in `Draws.history` and `Draws.biases`. Returns the biases."""
        biases: list[float] = []
        for number, request in enumerate(slots):
            if request.sampling.logit_bias:
                counts[number, _ORDER.biases_start] = len(biases)
                biases += chain.from_iterable(request.sampling.logit_bias)
                counts[number, _ORDER.biases_end] = len(biases)
        step = self._runner.context + MAX_DRAFT
        counts[:, _ORDER.history] = range(0, len(slots) * step, step)
        return biases

    def _pass_on(self, plan: Plan, orders: Orders[Any]) -> None:
        counts, rates = orders
        counts[:, _ORDER.replies], counts[:, _ORDER.spare] = self._replies, plan.spare
        if not plan.looks_up:
            counts[:, _ORDER.looks_up] = 0
        if not plan.guesses:
            counts[:, _ORDER.most], rates[:, _RATE.floor] = 0, np.inf  # the trees may be an earlier step's
            return
        correction = self.scheduler.calibrations.correction(self._lookup.name) if self._lookup else (0, 1)
        rates[:, _RATE.hint_shift :] = *correction, plan.least, plan.floor, plan.deeper

    def _drafts(self, launch: Launch, results: Results[Any]) -> list[Draft]:
        assert results.trees
        trees, drafts, lookup = results.trees, [], self._lookup.name if self._lookup else ""
        sizes = (trees.worths >= 0).sum(axis=1).tolist()
        fields = (each.tolist() for each in (trees.tokens, trees.chances, trees.hinted, trees.parents))
        for request, size, tokens, chances, hinted, parents in zip(launch.slots, sizes, *fields, strict=True):
            names = launch.drafters.get(request, lookup), lookup
            sources = [names[each] for each in hinted[:size]]
            drafts.append(Draft(tokens[:size], chances[:size], sources, (), parents[:size]))
        return drafts
