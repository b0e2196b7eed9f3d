"""A drafter's side of the loop: its rows, and the guesses that come of its logits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from forerun.backends.reference.arrays import Floats, Ints, log_softmax
from forerun.backends.reference.loop.lines import Line, lines_of
from forerun.contracts.batch import Drawn, Rows, Run
from forerun.contracts.loop import (
    BEAM,
    CANDIDATES,
    CLASSES,
    END,
    TALLIES,
    Beam,
    DraftLayout,
    DraftRows,
    Memory,
    Orders,
)
from forerun.contracts.sampling import SHARPNESS, gumbel

LARGEST = 1e30


class DraftOps:
    linear: Callable[..., Floats]

    def draft_rows(
        self, memory: Memory[Any], orders: Orders[Any], given: DraftRows[Any], layout: DraftLayout
    ) -> DraftRows[Any]:
        lines, recurrent = lines_of(memory, orders), not isinstance(given.rows.runs, tuple)
        if all(
            each.cursor.depth and memory.survivals[each.order.line, 0] < each.rates.deeper for each in lines
        ):
            lines = []
        rows: list[tuple[int, ...]] = []
        lasts, sources, runs = [], [], []
        for slot, line in enumerate(lines):
            length, _, draw, _, depth = line.cursor
            newest = start = length - 1 + depth
            if layout.kind == "model" and (recurrent or not depth):
                start = length if depth else line.order.first
            if recurrent:
                run, count = Run._make(given.rows.runs[slot]), newest + 1 - start
                source, sure = (run.target, 0) if depth else (run.source, count)
                runs.append(run._replace(first=len(rows), rows=count, sure=sure, source=source))
            for place in range(start, newest + layout.block):
                known = place <= newest and line.text[place] < layout.vocab_size
                cell = {"shifted": place - 1, "anchored": length - 1}.get(layout.kind, place)
                kv_len = {"block": start + layout.block, "anchored": cell}.get(layout.kind, cell + 1)
                rows.append((line.text[place] if known else layout.blank, cell, slot, cell, kv_len))
            lasts.append(len(rows) - 1)
            sources.append(layout.first_state + slot if depth else draw)
            if line.order.penalised and not depth:
                _tally(
                    memory.tallies[line.order.line], line.text[:length] % TALLIES, line.order.prompt_length
                )
        fed: Rows[Any] = Rows._make([*np.array(rows, np.int32).reshape(-1, 5).T, *given.rows[5:]])
        if recurrent:
            fed = fed._replace(runs=np.array(runs, np.int32).reshape(-1, len(Run._fields)))
        return DraftRows(fed, given.room, np.array(lasts, np.int32), np.array(sources, np.int32))

    def branch(
        self,
        memory: Memory[Any],
        orders: Orders[Any],
        logits: Floats,
        ids: Ints | None,
        places: Ints | None = None,
        bias: tuple[Floats, Any] | None = None,
    ) -> Beam[Ints]:
        logits = (logits if places is None else logits[places]) + (self.linear(*bias) if bias else 0)
        tokens = np.arange(logits.shape[1], dtype=np.int32) if ids is None else ids
        return _branch(
            memory, orders, logits, np.broadcast_to(tokens, logits.shape), 1 if places is None else BEAM
        )

    def branch_among(
        self,
        memory: Memory[Any],
        orders: Orders[Any],
        drawn: Drawn[Any],
        count: int,
        places: Ints,
        queries: Floats,
        table: Any,
    ) -> Beam[Ints]:
        tokens = drawn.top[places, :count]
        links = (table.parts[0][tokens] * queries[:, None]).sum(axis=2)
        return _branch(memory, orders, drawn.logprobs[places, 1 : 1 + count] + links, tokens, BEAM)


def _tally(tallies: Ints, text: Ints, prompt_length: int) -> None:
    tallies[:] = 2 * np.bincount(text[prompt_length:], minlength=TALLIES)
    tallies[text[:prompt_length]] |= 1


def _branch(memory: Memory[Any], orders: Orders[Any], logits: Floats, tokens: Ints, width: int) -> Beam[Ints]:
    beam = Beam(np.zeros(len(logits), np.int32), np.zeros(len(logits), np.int32))
    for first, line in zip(range(0, len(logits), width), lines_of(memory, orders), strict=False):
        own, (length, *_, depth) = slice(first, first + width), line.cursor
        children = [_children(memory, line, *row) for row in zip(logits[own], tokens[own], strict=True)]
        guesses, chances = map(np.array, zip(*children, strict=True))
        before = memory.survivals[line.order.line, :width] if depth else np.eye(width)[0]
        survivals = before[:, None] * chances
        if not line.order.branches:
            survivals *= chances == chances.max(axis=1, keepdims=True)
        best = np.argsort(-np.where(guesses == END, -1, survivals), axis=None, kind="stable")[:width]
        beams = np.full(guesses.shape, -1)
        beams.flat[best] = range(width)
        rows = slice(line.children(depth), line.children(depth) + width)
        memory.tokens[rows], memory.chances[rows], memory.beams[rows] = guesses, chances, beams
        memory.survivals[line.order.line, :width] = survivals.flat[best]
        beam.tokens[own], beam.parents[own] = guesses.flat[best], first + best // CANDIDATES
        line.text[length + depth] = beam.tokens[first]
        line.move(line.cursor._replace(depth=depth + 1))
    return beam


def _children(memory: Memory[Any], line: Line, logits: Floats, tokens: Ints) -> tuple[Ints, Floats]:
    """`CANDIDATES` tokens and their chances. If there are fewer, `END` fills up."""
    order, rates = line.order, line.rates
    logits = np.fmin(np.fmax(logits, -LARGEST), LARGEST)
    winners = [
        start + CLASSES * logits[start::CLASSES].argmax() for start in range(min(CLASSES, len(logits)))
    ]
    scores, tokens = logits[winners], tokens[winners]
    if order.penalised:
        tallies = memory.tallies[order.line, tokens % TALLIES]
        scores = np.where(tallies, np.where(scores > 0, scores / rates.repeat, scores * rates.repeat), scores)
        scores -= (tallies > 1) * ((tallies >> 1) * rates.frequency + rates.presence)
    best = np.lexsort((tokens, -scores))[:CANDIDATES]
    scores, tokens = scores[best] - scores[best[0]], tokens[best]
    if rates.temperature:
        weights = np.exp(scores / rates.temperature) * (np.arange(len(best)) < (order.top_k or CANDIDATES))
        above = weights.cumsum() - weights
        kept = (weights > 0) & (weights >= rates.min_p) & (above <= rates.top_p * weights.sum())
        noise = gumbel(line.key(line.cursor.length + line.cursor.depth), tokens)
        # The target's filters may keep what the drafter's leave out, so such a token stays a runner-up.
        scores = scores + rates.temperature * np.where(kept, noise, np.minimum(noise, 0))
    missing = 0, CANDIDATES - len(best)
    return np.pad(tokens, missing, constant_values=END), np.pad(
        np.exp(log_softmax(SHARPNESS * scores)), missing
    )
