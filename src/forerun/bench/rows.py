"""What a step costs at each row count: the price list that speculation works from."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from forerun.bench.driving import random_tokens
from forerun.contracts.errors import SettingsError
from forerun.contracts.progress import Progress
from forerun.contracts.sampling import Path, Sampling
from forerun.engine import Engine
from forerun.engine.runner import Span


class RowTiming(NamedTuple):
    rows: int
    ms: float
    """The median whole step, with logits and sampling for every row."""


@contextmanager
def row_steps(
    engine: Engine, widest: int, depth: int, progress: Progress
) -> Iterator[Callable[[int], float]]:
    """Fills `depth` tokens of context, and gives a call that runs a step of so many rows there, in ms.

    A step too wide to draw from each row is one of prefill, and draws from none.
    """
    runner = engine.runner
    if depth + widest > runner.context:
        raise SettingsError(f"a depth of {depth} and {widest} rows do not fit a context of {runner.context}")
    tokens = random_tokens(depth + widest, runner.vocab_size)
    prompt = tokens[: depth + 1]
    slot = runner.pool.open(prompt)
    assert slot and runner.pool.reserve(slot, len(tokens)), "the engine must be idle"

    def milliseconds(rows: int) -> float:
        path = Path(Sampling(), prompt, depth, tokens[depth + 1 : depth + rows], rows)
        span = Span(slot, tokens[depth : depth + rows], path if rows <= engine.max_draws else None)
        start = time.perf_counter()
        runner.run([span])
        return 1000 * (time.perf_counter() - start)

    try:
        while slot.length < depth:
            progress("Filling the context", slot.length, depth)
            end = slot.length + runner.pool.stride(slot, min(engine.max_draws, depth - slot.length))
            runner.run([Span(slot, tokens[slot.length : end])])
            runner.pool.commit(slot, tokens, end)
        yield milliseconds
    finally:
        runner.pool.close(slot, tokens)


def measure_rows(
    engine: Engine, counts: Sequence[int], depth: int, repeats: int, progress: Progress
) -> list[RowTiming]:
    """Time steps after `depth` tokens of context. The counts take turns, so that drift hits all alike."""
    if min(counts) < 1 or max(counts) > engine.max_draws:
        raise SettingsError(f"row counts must be from 1 to {engine.max_draws}, not {list(counts)}")
    rounds = []
    with row_steps(engine, max(counts), depth, progress) as milliseconds:
        for done in range(repeats + 1):
            progress("Measuring", done, repeats + 1)
            rounds.append([*map(milliseconds, counts)])
    del rounds[0]  # the warm-up
    return [RowTiming(rows, statistics.median(times)) for rows, *times in zip(counts, *rounds, strict=True)]
