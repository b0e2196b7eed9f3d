"""Prefill and decoding speed at growing lengths of context, as ds4-bench measures them."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.bench.driving import PLAIN, byte_tokens, prefill
from forerun.cache.pages import pool_pages
from forerun.contracts.errors import ForerunError, SettingsError
from forerun.contracts.policy import Policy
from forerun.contracts.progress import Progress
from forerun.contracts.sampling import Sampling
from forerun.contracts.state import Recurrence, StateSpec
from forerun.engine import Engine, Request
from forerun.loading.plan import Loaded
from forerun.models.source import Source

MAX_FRONTIERS = 1 << 14

SNAPSHOTS = 2
"""A recurrent model needs one at the frontier, and one for where a probe ends."""

WARM_UP = 160
"""Tokens: enough for a whole prefill chunk, which touches all the memory that a step uses."""


class Frontier(NamedTuple):
    """ds4-bench's columns, and then Forerun's own."""

    ctx_tokens: int
    prefill_tokens: int
    prefill_tps: float
    gen_tokens: int
    gen_tps: float
    gen_first_ms: float
    gen_steady_tokens: int
    gen_steady_tps: float
    kvcache_bytes: int
    spec_tps: float | None = None
    """As `gen_tps`, with speculation."""
    tokens_per_cycle: float | None = None

    def columns(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def frontiers(start: int, end: int, increment: int, factor: float) -> list[int]:
    """A factor above 1 takes the increment's place. The last is always `end`."""
    found = [start]
    while found[-1] < end:
        if len(found) == MAX_FRONTIERS:
            raise SettingsError(f"that makes more than {MAX_FRONTIERS:,} frontiers; take larger steps")
        found.append(min(end, math.ceil(found[-1] * factor) if factor > 1 else found[-1] + increment))
    return found


def opening(source: Source, text: str, count: int, chat: bool, system: str | None) -> list[int]:
    """The text's first `count` tokens, or all if it has fewer. Little more than that is tokenized."""
    size = 8 * count + 1024
    while True:
        part = text[:size]
        if not source.has_tokenizer:
            ids = byte_tokens(part, source.architecture.vocab_size)
        elif chat:
            turns = ("system", system), ("user", part)
            ids = source.tokenizer.encode_chat([{"role": r, "content": c} for r, c in turns if c is not None])
        else:
            ids = source.tokenizer.encode(part)
        if size >= len(text) or len(ids) > count + 256:  # the tokens next to a cut may be other ones
            return ids[:count]
        size *= 4


def sweep(
    loaded: Loaded,
    state: StateSpec,
    tokens: Sequence[int],
    lengths: Sequence[int],
    count: int,
    policy: Policy | None,
    progress: Progress,
) -> Iterator[Frontier]:
    """At each length, prefill what is new and generate `count` tokens: plainly, and then by any `policy`.

    The prefix cache brings back the state at the frontier, from pages and snapshots.
    """
    backend, engine = loaded
    page, recurrent = backend.page_bytes(state), backend.recurrent_bytes(state, Recurrence(states=1))
    _warm_up(engine, tokens, policy)
    for length in lengths:
        label = f"Context {length} of {lengths[-1]}"
        request = engine.submit(tokens[:length], Sampling(logprobs=2), 1, policy=PLAIN)
        request.marks = ()  # its end is the snapshot that is needed
        prefill(engine, request, f"{label}: prefill", progress)
        row = Frontier(
            length,
            request.stats.prefill_tokens,
            request.stats.prefill_tps,
            *(count, 0.0, 0.0, max(0, count - 1), 0.0),
            page * pool_pages(length) + recurrent,
        )
        if count:
            # Were a probe to follow the text, the next prefill would find part of its work in the cache.
            first = next(t for t, _ in request.logprobs[0].top if [t] != list(tokens[length : length + 1]))
            prompt = [*tokens[:length], first]
            row = _decoded(engine, row, prompt, policy, f"{label}: decoding", progress)
        progress(f"{label}: {'decoding' if count else 'prefill'}", 1, 1)
        yield row


def _decoded(
    engine: Engine, row: Frontier, prompt: list[int], policy: Policy | None, label: str, progress: Progress
) -> Frontier:
    def probe(policy: Policy) -> tuple[Request, list[float]]:
        """The prompt is cached but for its last token, so every step is one of decoding."""
        request, seconds = engine.submit(prompt, Sampling(), row.gen_tokens, policy=policy), []
        while not request.finish_reason:
            progress(label, len(request.output), row.gen_tokens)
            started = time.perf_counter()
            engine.step()
            seconds.append(time.perf_counter() - started)
        assert request.stats.cached_tokens == row.ctx_tokens, "the frontier's state must be restored"
        return request, seconds

    plain, (first, *rest) = probe(PLAIN)
    row = row._replace(
        gen_tps=row.gen_tokens / (first + sum(rest)),
        gen_first_ms=1000 * first,
        gen_steady_tps=len(rest) / sum(rest) if rest else 0.0,
    )
    if policy is None:
        return row
    drafted, seconds = probe(policy)
    rollback = engine.runner.rollback
    if drafted.output != plain.output and (not rollback or rollback.exact):
        raise ForerunError(f"speculation changed the tokens after a context of {row.ctx_tokens}")
    return row._replace(
        spec_tps=row.gen_tokens / sum(seconds), tokens_per_cycle=drafted.stats.tokens_per_cycle
    )


def _warm_up(engine: Engine, tokens: Sequence[int], policy: Policy | None) -> None:
    """On a text with another first token, so that none of it is found in the cache later."""
    other = (tokens[0] + 1) % engine.runner.vocab_size
    prompt = [other, *tokens][: min(WARM_UP, engine.runner.context - 1)]
    request = engine.submit(prompt, Sampling(), 16, policy=policy or PLAIN)
    while not request.finish_reason:
        engine.step()
