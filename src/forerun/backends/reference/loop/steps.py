"""The model's side of the loop: its rows before the forward pass, and the texts after it."""

from typing import Any

import numpy as np

from forerun.backends.reference.arrays import Ints
from forerun.backends.reference.loop.lines import Line, lines_of
from forerun.contracts.batch import Run, drafts_on
from forerun.contracts.loop import WORTH_UNITS, Cursor, Fed, Memory, Orders, Result, Trees
from forerun.contracts.sampling import off_path


class StepOps:
    def write_words(self, memory: Memory[Any], words: Ints, start: Ints) -> None:
        for place in start:
            memory.texts[place : place + len(words)] = words

    def lay_out(
        self, memory: Memory[Any], orders: Orders[Any], trees: Trees[Any] | None, given: Fed[Any]
    ) -> tuple[Fed[Any], Ints]:
        lines, rows, draws = lines_of(memory, orders), given.rows, given.draws
        results = np.zeros((len(lines), len(Result._fields)), np.int32)
        if not lines:
            return given, results
        wanted, runs = given.wanted[: lines[0].order.host_draws].tolist(), np.array(rows.runs)
        for number, (line, count) in enumerate(zip(lines, _allot(lines, trees), strict=True)):
            order, (length, kept, _, ended, depth), slot = (
                line.order,
                line.cursor,
                line.order.host_slots + number,
            )
            guesses, paths = (
                (each[number, :count].tolist() for each in (trees.tokens, trees.paths)) if trees else ([], [])
            )
            results[number] = Result(len(wanted), 0 if ended else 1 + count, 0, ended, depth)
            if runs.size:
                run = Run._make(runs[slot])._replace(first=len(rows.tokens), rows=0, sure=0, kept=0)
                runs[slot] = run if ended else run._replace(rows=1 + count, sure=1, kept=kept)
            if order.penalised:
                before = np.pad(draws.history, (0, order.history - len(draws.history)))
                draws = draws._replace(history=_longer(before, [*line.text[:length], *guesses]))
            for node, (token, path) in enumerate(
                zip([line.text[length - 1], *guesses], [0, *paths], strict=True)
            ):
                if ended:
                    break
                position, start = length - 1 + path.bit_count(), order.history * order.penalised
                history = (start, start + order.prompt_length, start + length + node)
                wanted.append(len(rows.tokens))
                rows = _appended(
                    rows,
                    tokens=token,
                    positions=position,
                    slots=slot,
                    cells=length - 1 + node,
                    kv_lens=position + 1,
                    paths=path,
                )
                draws = _appended(
                    draws,
                    keys=line.key(position + 1),
                    shaping=line.rates[:6],
                    counts=(order.top_k, order.logprobs),
                    spans=(
                        *history * np.array(order.penalised),
                        order.biases_start,
                        order.biases_end,
                        off_path(path),
                    ),
                    masks=(0, 0),
                )
        rows = rows._replace(runs=runs) if runs.size else rows
        assert len(rows.tokens) <= len(given.following) and len(wanted) <= len(given.wanted), (
            "beyond the bounds"
        )
        return Fed(rows, given.following[: len(rows.tokens)], np.array(wanted, np.int32), draws), results

    def accept(
        self, memory: Memory[Any], orders: Orders[Any], trees: Trees[Any] | None, results: Ints, drawn: Ints
    ) -> tuple[Ints, Ints]:
        results, ends = results.copy(), np.full(len(results), -1, np.int32)
        for number, line in enumerate(lines_of(memory, orders)):
            first, rows, *_, depth = results[number].tolist()
            if not rows:
                line.move(line.cursor._replace(depth=0))
                continue
            last, path = -1, 0
            for guess in range(rows - 1):
                assert trees
                if (trees.parents[number, guess], trees.tokens[number, guess]) == (
                    last,
                    drawn[first + 1 + last],
                ):
                    last, path = guess, path | 1 << guess
            tokens = [drawn[first + 1 + guess] for guess in (-1, *drafts_on(path))]
            length = line.cursor.length + len(tokens)
            line.text[line.cursor.length : length] = tokens
            ended = int(length >= line.order.longest or any(token in line.stops for token in tokens))
            line.move(Cursor(length, len(tokens) - 1, first + 1 + last, ended))
            results[number] = Result(first, rows, path, ended, depth)
            ends[number] = line.order.host_rows + first - line.order.host_draws + 1 + last
        return results, ends


def _allot(lines: list[Line], trees: Trees[Any] | None) -> list[int]:
    """The guesses of each sequence that get a row. Ties go to the earlier guess, then sequence."""
    ranked = sorted(
        (-int(worth * WORTH_UNITS), guess, number)
        for number, line in enumerate(lines if trees else ())
        for guess, worth in enumerate(trees.worths[number] if trees else ())
        if worth >= line.rates.floor
    )
    chosen = [number for *_, number in ranked[: lines[0].order.spare]]
    return [*map(chosen.count, range(len(lines)))]


def _longer(array: Any, values: Any) -> Any:
    return array if isinstance(array, tuple) else np.concatenate([array, np.array(values, array.dtype)])


def _appended(record: Any, **fields: Any) -> Any:
    """With one more line in each of these arrays."""
    return record._replace(**{name: _longer(getattr(record, name), [line]) for name, line in fields.items()})
