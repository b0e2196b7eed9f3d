"""Forerun's side."""

import os
import time
from argparse import Namespace
from collections import Counter
from statistics import median

import numpy as np

from forerun.config.settings import Settings
from forerun.contracts.drafter import Draft, Drafter
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Path as TokenPath
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from forerun.engine.runner import Span
from forerun.loading.plan import LoadPlan
from tools.placement_figures import PROMPT
from tools.placement_figures.peak import Peak

SHORT_CONTEXT = 256
"""Without the test of prefill. It is what llama-bench takes for decoding."""

RANDOM = np.random.default_rng(0)
VARIED = Sampling(temperature=1000, seed=1)
PLAIN, USELESS = Policy(drafters=()), Policy(drafters=("useless",))


def tokens(engine: Engine, count: int) -> list[int]:
    return RANDOM.integers(engine.runner.vocab_size, size=count).tolist()


def reply(engine: Engine, prompt: int, length: int, policy: Policy) -> tuple[float, float]:
    """The tokens a second of prefill, and of decoding."""
    started = time.perf_counter()
    request = engine.submit(tokens(engine, prompt), VARIED, length, policy=policy)
    while not request.output:
        engine.step()
    first = time.perf_counter()
    while not engine.idle:
        engine.step()
    return prompt / (first - started), (length - 1) / (time.perf_counter() - first)


def step_seconds(engine: Engine, rows: int) -> float:
    runner, fed = engine.runner, tokens(engine, rows)
    slot = runner.pool.open(fed[:1])
    runner.pool.reserve(slot, rows)
    started = time.perf_counter()
    runner.run([Span(slot, fed, TokenPath(Sampling(), fed[:1], 0, fed[1:], rows))])
    seconds = time.perf_counter() - started
    runner.pool.close(slot, fed)
    return seconds


class Useless(Drafter):
    """Sure of its guesses, which are random."""

    name, pace = "useless", "free"

    def propose(self, sequences, limits, floor):
        drafts = [RANDOM.integers(256, size=min(limit, 7)).tolist() for limit in limits]
        return [Draft(each, [0.9] * len(each), [self.name] * len(each), [0.9] * len(each)) for each in drafts]


def profile(backend, engine: Engine, rows: int) -> None:
    timings = []
    backend.profile(timings.append)
    for _ in range(2):
        timings.clear()
        reply(engine, rows, 5 if rows == 1 else 1, PLAIN)
    backend.profile(None)
    totals = Counter()
    for cost in (cost for timing in timings for cost in timing.ops):
        totals[cost.op] += 1000 * cost.seconds / len(timings)
    print(f"{rows} rows: {median(1000 * (t.finished - t.started) for t in timings):.2f} ms a step, of which")
    print(*(f"  {ms:8.3f} {op}" for op, ms in totals.most_common(22)), sep="\n")


class Ours:
    """Its peak covers loading and a first reply, and is looked at again at the end."""

    def __init__(self, options: Namespace) -> None:
        context = SHORT_CONTEXT + PROMPT * ("prefill" in options.tests)
        given = {"model": options.model, "gpu_memory": options.gib, "context": context, "sequences": 1}
        given |= {"draft": "none", "snapshot_mb": 0} | dict(options.set)
        self._options, self._peak, plan = options, Peak(os.getpid()), LoadPlan(Settings.resolve(given))
        self.backend, self.engine = plan.load(None, [Useless()])
        print(f"{self.backend.describe()}; chunk {plan.chunk}; planned on the card: {plan.needs(context)}")
        reply(self.engine, PROMPT if "prefill" in options.tests else 1, 4, PLAIN)
        print(f"Forerun: a peak of {self._peak.stop():.2f} GiB", flush=True)

    def speed(self, test: str, policy: Policy = PLAIN) -> float:
        if test == "prefill":
            return reply(self.engine, PROMPT, 1, policy)[0]
        return reply(self.engine, 1, self._options.tokens + 1, policy)[1]

    def report(self) -> None:
        """The figures that need no peer."""
        options = self._options
        steps = np.array([[step_seconds(self.engine, rows) for rows in (1, 2, 4, 8)] for _ in range(11)])
        print("2, 4 and 8 rows, in steps:", np.median(steps[:, 1:] / steps[:, :1], axis=0).round(2))
        if options.useless:
            times = [
                [1 / self.speed("decoding", each) for each in (PLAIN, USELESS)] for _ in range(options.rounds)
            ]
            plain, useless = np.sum(times, axis=0)
            print(f"a useless drafter: {plain / useless:.3f} of the plain speed")
        for experts in getattr(self.backend, "experts", ()):
            if cache := getattr(experts, "cache", None):
                print(f"the cache of experts: {cache.hits} hits and {cache.misses} misses")
        print(f"Forerun: a peak of {self._peak.stop():.2f} GiB after all of this")
        for rows in (1, PROMPT)[: options.profile * (1 + ("prefill" in options.tests))]:
            profile(self.backend, self.engine, rows)

    def close(self) -> None:
        self.backend.close()
