"""The GPU's side of the device's loop against the reference's, from given texts, logits and draws."""

from contextlib import closing

import numpy as np
import pytest

from forerun.backends.common import pytree
from forerun.contracts.batch import Drawn
from forerun.contracts.loop import (
    BEAM,
    END,
    HEAD,
    NODES,
    STOPS,
    Cursor,
    DraftLayout,
    Fed,
    Memory,
    Order,
    Orders,
    Rates,
)
from forerun.contracts.sampling import largest_draws
from forerun.drafters.looping import room_for
from forerun.engine.runner import largest_rows
from tests.support.engines import new_backend
from tests.support.ops import REFERENCE, random_weights

pytestmark = pytest.mark.gpu

BLOCK, WIDTH, REPLIES, LINE, SPARE = 3, 1100, 64, 700, 13
GREEDY = Rates(0, 1, 0, 1, 0, 0, 0.2, 0.9, -0.3, 1.1, 0.001, 0.002, 0)
SAMPLED = GREEDY._replace(temperature=0.8, top_p=0.9, min_p=0.02, repeat=1.2, frequency=0.1, presence=0.3)
PLACES = [np.arange(2, dtype=np.int32).repeat(BEAM) * BLOCK + row for row in range(BLOCK)]


def two_sequences(backend, seed, most=9):
    """They use few tokens. One ends as an earlier reply went, and the other as its own text did."""
    random, memory, counts = (
        np.random.default_rng(seed),
        Memory.blank(HEAD + REPLIES + NODES + 2 * LINE, 2),
        [],
    )
    memory.texts[HEAD : HEAD + REPLIES - 1] = 2 * random.integers(4, size=REPLIES - 1)
    for line, (length, copied) in enumerate([(9, 8), (600, 20)]):
        text = 2 * HEAD + REPLIES + NODES + line * LINE
        memory.texts[text - HEAD :][: len(Cursor._fields)] = Cursor(length, kept=2, draw=5 + line)
        memory.texts[text : text + length] = 2 * random.integers(4 + 9 * line, size=length)
        memory.texts[text + length - copied :][:copied] = memory.texts[(HEAD + 9, text + 99)[line] :][:copied]
        order = Order(line, text, 5, length + 6, -7, seed, 12, -1, 1 - line, 1, most, 1, LINE, *[0] * 9)
        order = order._replace(
            branches=line + seed % 3 > 0, first=length - 3 - line, replies=REPLIES, spare=SPARE
        )
        counts.append([*order, 1 + line, *[END] * (STOPS - 1)])
    orders = Orders(np.array(counts, np.int32), np.array([SAMPLED, GREEDY], np.float32))
    logits, biases = (random.normal(0, 2, (rows, WIDTH)).astype(np.float32) for rows in (2 * BLOCK, 2 * BEAM))
    logits[:, :6] += 6
    return Memory._make(map(backend.constant, memory)), orders, logits, biases


def both(run):
    with closing(new_backend("gpu")) as backend:
        return run(backend), run(REFERENCE)


def assert_alike(ours, expected):
    """The GPU's arrays are as long as the host's bounds."""
    for own, other in zip(pytree.leaves(ours), pytree.leaves(expected), strict=True):
        np.testing.assert_allclose(own[: len(other)], other, rtol=2e-3 * (other.dtype == np.float32))


@pytest.mark.parametrize(
    ("seed", "most", "bias"),
    [
        pytest.param(1, 9, ("Q8_0", 96), marks=pytest.mark.interpreted),
        (2, 31, ("Q4_K", 512)),
        (3, 31, ("F16", 256)),
        (4, 31, None),
    ],
)
def test_a_whole_cycle(seed, most, bias):
    drawn = np.full(2 + SPARE, 2, np.int32)  # the second sequence's stop token

    def run(backend):
        memory, orders, *logits = two_sequences(backend, seed, most)
        ids, bound = backend.constant(np.arange(WIDTH, dtype=np.int32) * 2), 2 + SPARE
        if bias:
            kind, rank = bias
            matrix = backend.matrix(weights := random_weights(kind, WIDTH, rank))
            backend.load()
            logits[1] = logits[1][:, :rank] / (4 * rank**0.5 * float(weights.floats().std()))

        def step(ops, inputs):
            orders, block, places, (logits, low_rank), given, drawn = inputs
            block = ops.draft_rows(memory, orders, block, DraftLayout("block", 2 * WIDTH, 1, BLOCK))
            for place in places:
                ops.branch(memory, orders, logits, ids, place, bias and (low_rank, matrix))
            trees = ops.grow_trees(memory, orders)
            fed, results = ops.lay_out(memory, orders, trees, given)
            return block, trees, fed, ops.accept(memory, orders, trees, results, drawn)

        def inputs(rows, drawn):
            fed = largest_rows(rows, 2, 64)
            fed = fed._replace(paths=fed.tokens, runs=np.ones((2, 7), np.int32))
            given = Fed(
                fed, drawn, drawn, largest_draws(rows, 2 * rows)._replace(biases=np.zeros(rows, np.float32))
            )
            return orders, room_for(largest_rows(2 * BLOCK, 2, 64), 2 * BLOCK), PLACES, logits, given, drawn

        return backend.compile(step, inputs(bound, drawn))(
            inputs(0 if backend is REFERENCE else bound, drawn)
        )

    _, trees, _, (results, _) = run(REFERENCE)
    for (first, rows, *_), tokens, parents in zip(results, trees.tokens, trees.parents, strict=True):
        drawn[first + 1 + parents[: rows - 1]] = tokens[: rows - 1]  # each row draws its least likely child
    ours, expected = both(run)
    assert_alike(ours, expected)
    _, trees, fed, (results, _) = expected
    assert (
        0 < trees.hinted.sum() < (trees.worths > 0).sum()
        and len(fed.wanted) == 2 + SPARE
        and results[:, 2].any()
    )


@pytest.mark.parametrize("kind", ["shifted", "anchored", "model"])
def test_the_rows_of_a_chain(kind):
    def run(backend):
        memory, orders, logits, _ = two_sequences(backend, 1)

        def step(ops, inputs):
            given = ops.draft_rows(memory, *inputs[:2], DraftLayout(kind, 20, first_state=7))
            return given, ops.branch(memory, inputs[0], inputs[2], None)

        rows = largest_rows(8, 2, 64)._replace(
            runs=np.arange(14, dtype=np.int32).reshape(2, 7) if kind == "model" else ()
        )
        inputs = orders, room_for(rows, 8), logits[:2]
        program = backend.compile(step, inputs)
        return [pytree.apply(np.copy, program(inputs)) for _ in range(3)]

    assert_alike(*both(run))


def test_a_selectors_candidates():
    def run(backend):
        memory, orders, logits, queries = two_sequences(backend, 2)
        table = backend.table(random_weights("Q8_0", 40, 96))
        backend.load()

        def step(ops, inputs):
            orders, drawn, places, queries = inputs
            beams = [ops.branch_among(memory, orders, drawn, 5, place, queries, table) for place in places]
            return beams, ops.grow_trees(memory, orders)

        top = np.argsort(logits[:, :40]).astype(np.int32)[:, :20].copy()
        inputs = orders, Drawn(top[:, 0].copy(), logits[:, :21] / 4, top), PLACES, queries[:, :96] / 9
        return backend.compile(step, inputs)(inputs)

    assert_alike(*both(run))


def test_an_order_for_no_guesses_leaves_a_tree_empty():
    def run(backend):
        memory, orders, *_ = two_sequences(backend, 1)
        program = backend.compile(lambda ops, inputs: ops.grow_trees(memory, inputs), orders)
        assert program(orders).worths[:, 0].min() > 0
        orders.counts[0, Order._fields.index("most")] = 0
        return program(orders)

    ours, expected = both(run)
    assert_alike(ours, expected)
    assert ours.worths[0].max() == -1


def test_one_row_grows_no_tree_unless_it_is_asked_to():
    with closing(new_backend("gpu")) as backend:
        memory, orders, *_ = two_sequences(backend, 1)
        orders, asked = Orders(orders.counts[:1], orders.rates[:1]), np.zeros(1, np.int32)

        def step(ops, inputs):
            return ops.grow_trees(memory, *inputs), ops.tanh(inputs[0].rates)

        program = backend.compile(step, (orders, asked))
        assert not program((orders, asked[:0]))[0].worths.any()
        assert program((orders, asked))[0].worths[0, 0] > 0
