"""What a step costs at each row count: the price list that speculation works from."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from forerun.bench.driving import random_tokens
from forerun.core.errors import SettingsError
from forerun.core.ops import Progress
from forerun.core.sampling import Path, Sampling
from forerun.engine import Engine
from forerun.state.runner import Span


class RowTiming(NamedTuple):
    rows: int
    ms: float
    """The median whole step, with logits and sampling for every row."""


def measure_rows(
    engine: Engine, counts: Sequence[int], depth: int, repeats: int, progress: Progress
) -> list[RowTiming]:
    """Time steps after `depth` tokens of context. The counts take turns, so that drift hits all alike."""
    runner, widest = engine.runner, max(counts)
    if min(counts) < 1 or widest > engine.max_draws:
        raise SettingsError(f"row counts must be from 1 to {engine.max_draws}, not {list(counts)}")
    if depth + widest > runner.context:
        raise SettingsError(f"a depth of {depth} and {widest} rows do not fit a context of {runner.context}")
    tokens = random_tokens(depth + widest, runner.vocab_size)
    slot = runner.pool.open(tokens[: depth + 1])
    assert slot and runner.pool.reserve(slot, len(tokens)), "the engine must be idle"
    try:
        while slot.length < depth:
            progress("Filling the context", slot.length, depth)
            end = min(slot.length + engine.max_draws, depth)
            runner.run([Span(slot, tokens[slot.length : end])])
            runner.pool.commit(slot, tokens, end)

        def milliseconds(rows: int) -> float:
            path = Path(Sampling(), tokens[: depth + 1], depth, tokens[depth + 1 : depth + rows], rows)
            start = time.perf_counter()
            runner.run([Span(slot, tokens[depth : depth + rows], path)])
            return 1000 * (time.perf_counter() - start)

        rounds = []
        for done in range(repeats + 1):
            progress("Measuring", done, repeats + 1)
            rounds.append([*map(milliseconds, counts)])
        del rounds[0]  # the warm-up
    finally:
        runner.pool.close(slot, tokens)
    return [RowTiming(rows, statistics.median(times)) for rows, *times in zip(counts, *rounds, strict=True)]
