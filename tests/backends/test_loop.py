"""The trees that the GPU grows from given logits and texts, against the reference's."""

from contextlib import closing

import numpy as np
import pytest

from forerun.contracts.loop import (
    BEAM,
    END,
    HEAD,
    NODES,
    STOPS,
    Cursor,
    DraftLayout,
    Memory,
    Order,
    Orders,
    Rates,
)
from forerun.drafters.looping import room_for
from forerun.engine.runner import largest_rows
from tests.support.engines import new_backend
from tests.support.ops import REFERENCE

BLOCK, WIDTH, REPLIES, LINE = 3, 1100, 64, 700
GREEDY = Rates(0, 1, 0, 1, 0, 0, 0.2, 0.9, -0.3, 1.1, 0.001, 0, 0)
SAMPLED = GREEDY._replace(temperature=0.8, top_p=0.9, min_p=0.02, repeat=1.2, frequency=0.1, presence=0.3)


def grown(backend, seed, most):
    """Two sequences in a few tokens, which lookup finds again, and which the logits favour."""
    random, memory = np.random.default_rng(seed), Memory.blank(HEAD + REPLIES + NODES + 2 * LINE, 2)
    memory.texts[HEAD : HEAD + REPLIES - 1], counts = 2 * random.integers(4, size=REPLIES - 1), []
    for line, length in enumerate((9, 600)):
        text = 2 * HEAD + REPLIES + NODES + line * LINE
        memory.texts[text - HEAD :][: len(Cursor._fields)] = Cursor(length)
        memory.texts[text : text + length] = 2 * random.integers(4 + 9 * line, size=length)
        copied = (8, 20)[line]
        memory.texts[text + length - copied :][:copied] = memory.texts[(HEAD + 9, text + 99)[line] :][:copied]
        order = Order(
            line, text, 5, length + 6, -7, seed, 12, -1, 1 - line, line or seed % 3, most, 1, LINE, *[0] * 9
        )
        counts.append([*order._replace(branches=order.branches > 0, replies=REPLIES), *[END] * STOPS])
    logits, biases = (random.normal(0, 2, (rows, WIDTH)).astype(np.float32) for rows in (2 * BLOCK, 2 * BEAM))
    logits[:, :6] += 6
    memory, ids = (
        Memory._make(map(backend.constant, memory)),
        backend.constant(np.arange(WIDTH, dtype=np.int32) * 2),
    )

    def step(ops, inputs):
        orders, given, places, logits, biases = inputs
        ops.draft_rows(memory, orders, given, DraftLayout("block", 2 * WIDTH, 1, BLOCK))
        beams = [ops.branch(memory, orders, logits, ids, place, biases) for place in places]
        return beams, ops.grow_trees(memory, orders)

    orders = Orders(np.array(counts, np.int32), np.array([SAMPLED, GREEDY], np.float32))
    places = [np.arange(2, dtype=np.int32).repeat(BEAM) * BLOCK + row for row in range(BLOCK)]
    inputs = orders, room_for(largest_rows(2 * BLOCK, 2, 64), 2 * BLOCK), places, logits, biases
    return backend.compile(step, inputs)(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "most"), [pytest.param(1, 9, marks=pytest.mark.interpreted), (2, 31), (3, 31)]
)
def test_beams_and_trees_are_the_references(seed, most):
    with closing(new_backend("gpu")) as backend:
        (beams, trees), (expected_beams, expected) = (
            grown(each, seed, most) for each in (backend, REFERENCE)
        )
    np.testing.assert_array_equal(np.array(beams)[..., BEAM:], np.array(expected_beams)[..., BEAM:])
    np.testing.assert_array_equal(trees[:4], expected[:4])
    np.testing.assert_allclose(trees[4:], expected[4:], rtol=2e-3, atol=1e-6)
    assert (
        expected.hinted.any()
        and (expected.worths[1, :most] > 0).all()
        and not expected.hinted[1, :most].all()
    )
