"""Mixture-of-experts layers.

A *pair* is a row with one of its experts. Pairs are sorted by expert, so that each expert's *group* is staged
and multiplied as the rows of a plain product are. A pair's result does not depend on its group, and a row
adds its pairs up in its own order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from forerun.backends.cpu.calls import (
    SCORES,
    STEP_BYTES,
    Combine,
    GroupProduct,
    GroupStage,
    Route,
    Sort,
    Unsort,
)
from forerun.backends.cpu.kernels.language import Pointer, helper, kernel
from forerun.backends.cpu.kernels.products import BAND, TASK_BYTES, multiplier, row_stager
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.vectors import (
    advance,
    as_ints,
    count_from,
    exp,
    fma,
    least,
    load,
    load_up_to,
    maximum,
    peak,
    row,
    softplus,
    spread,
    spread_int,
    square_root,
    store,
    total,
    where,
    where_ints,
)
from forerun.backends.cpu.layout import HALVES, LANES, STEP, TILE, Layout
from forerun.contracts.ops import LEAST_SUM

LAST = -1e30  # the key of an expert whose score is NaN
TAKEN = -np.inf
SOFTMAX, SIGMOID = map(SCORES.index, ("softmax", "sigmoid"))


@helper
def _softmax(out: Pointer, logits: Pointer, count: int) -> None:
    highest, weight = spread(LAST), spread(0)
    for i in range(0, count, LANES):
        highest = maximum(load_up_to(logits, i, count, LAST), highest)
    highest = spread(peak(highest))
    for i in range(0, count, LANES):
        weights = exp(load_up_to(logits, i, count, TAKEN) - highest)
        store(out, i, weights)
        weight += weights
    for i in range(0, count, LANES):
        store(out, i, load(out, i) / total(weight))


@helper
def _take_best(keys: Pointer, count: int) -> int:
    highest, first = spread(TAKEN), spread_int(count)
    for i in range(0, count, LANES):
        highest = maximum(load(keys, i), highest)
    highest = spread(peak(highest))
    for i in range((count - 1) // LANES * LANES, -1, -LANES):
        first = where_ints(load(keys, i) == highest, count_from(i), first)
    keys[least(first)] = TAKEN
    return least(first)


@kernel(Route)
def route(a: Route, task: int, scores: Pointer) -> None:
    count, logits = a.logits.width, row(a.logits, task)
    experts, shares, keys = row(a.experts, task), row(a.shares, task), advance(scores, count + LANES)
    if a.scores == SOFTMAX:
        _softmax(scores, logits, count)
    elif a.scores == SIGMOID:
        for i in range(0, count, LANES):
            store(scores, i, 1 / (1 + exp(0 - load(logits, i))))
    else:
        for i in range(0, count, LANES):
            store(scores, i, square_root(softplus(load(logits, i))))
    for i in range(0, count, LANES):
        key = load(scores, i) + load(a.bias.data, i) if a.bias.width else load(scores, i)
        store(keys, i, where(count_from(i) < count, maximum(key, LAST), TAKEN))
    chosen = 0.0
    for place in range(a.experts.width):
        experts[place] = row(a.fixed, task)[place] if a.fixed.width else _take_best(keys, count)
        chosen += scores[experts[place]]
    factor = a.scale / max(chosen, LEAST_SUM) if a.normalised else a.scale
    for place in range(a.experts.width):
        shares[place] = scores[experts[place]] * factor


@helper
def _one_task(_a: Sort) -> int:
    return 1


@kernel(Sort, _one_task)
def sort(a: Sort, _task: int, scratch: Pointer) -> None:
    """A counting sort. The scratch holds, for each expert, its pairs and then where its next one goes."""
    rows, used, cursors = a.experts.length[0], a.experts.width, as_ints(scratch)
    for expert in range(a.bank_size):
        cursors[expert] = 0
    for number in range(rows):
        for place in range(used):
            if row(a.experts, number)[place] >= 0:
                cursors[row(a.experts, number)[place]] += 1
    groups = first = 0
    for expert in range(a.bank_size):
        size = cursors[expert]
        if size:
            group = row(a.groups, groups)
            group[0], group[1], group[2] = expert, first, size
            for member in range(size):
                pair, before = row(a.pairs, first + member), member - member % BAND
                pair[1], pair[2], pair[3] = first + before, min(BAND, size - before), expert
            cursors[expert] = first
            groups, first = groups + 1, first + size
    for number in range(rows):
        for place in range(used):
            expert = row(a.experts, number)[place]
            row(a.places, number)[place] = cursors[expert] if expert >= 0 else -1
            if expert >= 0:
                row(a.pairs, cursors[expert])[0] = number
                cursors[expert] += 1
    a.groups.length[0], a.pairs.length[0] = groups, first


def stage(staging: str) -> Callable[[], Any]:
    stage_row = row_stager(staging)

    @kernel(GroupStage)
    def run(a: GroupStage, task: int, _scratch: Pointer) -> None:
        pair = row(a.pairs, task)
        stage_row(a.stage, pair[0] if a.by_row else task, task, pair[1], pair[2])

    return run


def product(kind: str) -> Callable[[], Any]:
    layout = Layout(kind, ISA.streams)
    multiply = multiplier(layout)
    block_bytes = HALVES * layout.block // STEP * layout.unit_bytes
    staged_block_bytes = layout.block // STEP * STEP_BYTES[layout.staging]

    @helper
    def tasks_a_group(a: GroupProduct) -> int:
        return -(-a.tiles // max(1, TASK_BYTES // (a.weights.blocks * block_bytes)))

    @helper
    def tasks(a: GroupProduct) -> int:
        return a.groups.length[0] * tasks_a_group(a)

    @kernel(GroupProduct, tasks)
    def run(a: GroupProduct, task: int, _scratch: Pointer) -> None:
        shares = tasks_a_group(a)
        group, share = row(a.groups, task // shares), task % shares
        expert, end = group[0], group[1] + group[2]
        for first in range(group[1], end, BAND):
            band = advance(a.staged, first * a.weights.blocks * staged_block_bytes)
            for tile in range(share * a.tiles // shares, (share + 1) * a.tiles // shares):
                out = advance(row(a.out, first), tile * TILE)
                multiply(out, a.out.stride, band, min(BAND, end - first), a.weights, expert * a.tiles + tile)

    return run


@kernel(Unsort)
def unsort(a: Unsort, task: int, _scratch: Pointer) -> None:
    number, results = row(a.pairs, task)[0], row(a.results, task)
    out, places, pitch = row(a.out, number), row(a.places, number), a.out.width // a.places.width
    for place in range(a.places.width):
        if places[place] == task:
            for i in range(0, a.results.width, LANES):
                store(out, place * pitch + i, load(results, i))


@kernel(Combine)
def combine(a: Combine, task: int, _scratch: Pointer) -> None:
    out, places, shares = row(a.out, task), row(a.places, task), row(a.shares, task)
    for i in range(0, a.out.width, LANES):
        summed = spread(0)
        for place in range(a.places.width):
            summed = fma(load(row(a.results, places[place]), i), shares[place], summed)
        store(out, i, summed)
