"""The cost scheduler of the device's loop, against a device that is only a table of costs and chances."""

from collections import Counter
from statistics import fmean

import numpy as np
import pytest

from forerun.contracts.drafter import Decoding, Draft
from forerun.contracts.loop import NODES, Result, Trees
from forerun.contracts.policy import Policy
from forerun.scheduling.ahead import WIDTHS, AheadScheduler
from tests.support.engines import GREEDY, Oracle

GOOD = np.append(0.8 / np.arange(1, NODES) ** 0.85, -1)
USELESS = np.full(NODES, -1.0)


class Network(Oracle):
    pace = "block"


def tiled(a_row):
    """A step costs as much as the next width."""
    return lambda bound, rows: 1 + a_row * next(width - 1 for width in (1, *WIDTHS) if width >= bound)


def simulate(scheduler, worths, steps, cycles, sequences=1, drafting=0.2, hinted=0):
    """Each cycle's rows, and the speed over them all as a multiple of plain decoding's."""
    batch = [Decoding([1, 2, 3], 1, GREEDY, 9999, Policy(), [NETWORK]) for _ in range(sequences)]
    widths, tokens, seconds = [], 0.0, 0.0
    for _ in range(cycles):
        plan = scheduler.plan(batch, sequences, max(31, 7 * sequences))
        own = worths if plan.drafters else USELESS
        count = min(int((own >= max(plan.floor, 0)).sum()), plan.spare // sequences)
        trees = Trees(*np.full((5, sequences, NODES), hinted), np.tile(own, (sequences, 1)))
        widths.append(sequences * (1 + count))
        step, asked = (
            steps(sequences + plan.spare, widths[-1]),
            {each.name: drafting for each in plan.drafters},
        )
        scheduler.review(plan, trees, np.array([Result(0, 1 + count, 0, 0, 7)] * sequences), asked, step)
        tokens, seconds = tokens + 1 + own[:count].sum(), seconds + step + sum(asked.values())
    return widths, tokens / seconds * steps(sequences, sequences)


NETWORK = Network()


@pytest.mark.parametrize(("a_row", "best"), [(0.002, 32), (0.03, 16), (0.06, 8)])
def test_the_width_follows_what_rows_cost(a_row, best):
    widths, _ = simulate(AheadScheduler(None), GOOD, tiled(a_row), 200)
    assert Counter(widths[50:])[best] > 120


def test_where_rows_read_more_experts_only_likely_guesses_get_one():
    def cost(rows):
        return 1 + 0.15 * (rows - 1)

    widths, speed = simulate(AheadScheduler(cost), GOOD, lambda bound, rows: cost(rows), 200)
    best = max((1 + GOOD[: rows - 1].sum()) / (0.2 + cost(rows)) for rows in range(1, NODES))
    assert fmean(widths[50:]) < 7 and speed > 0.97 * best


@pytest.mark.parametrize("sequences", [1, 32])
def test_a_useless_drafter_costs_under_three_percent_and_is_found_again(sequences):
    scheduler, steps = AheadScheduler(None), tiled(0.004)
    assert simulate(scheduler, USELESS, steps, 256, sequences)[1] > 0.97
    assert simulate(scheduler, GOOD, steps, 200, sequences)[1] > 1.3


def test_a_step_is_wide_as_soon_as_lookup_copies_and_at_a_replys_start():
    scheduler, steps = AheadScheduler(None), tiled(0.06)
    assert simulate(scheduler, GOOD, steps, 60)[0][-1] == 8
    assert scheduler.plan([Decoding([1, 2], 1, GREEDY, 99, Policy(), [NETWORK])], 1, 31).spare == 31
    assert simulate(scheduler, np.append(np.full(31, 0.9), -1), steps, 2, hinted=1)[0] == [8, 32]


def test_a_discredited_drafter_is_retried_without_rows():
    scheduler, steps = AheadScheduler(None), tiled(0.002)
    assert simulate(scheduler, GOOD, steps, 60)[0][-1] > 1
    while not scheduler.calibrations.discredited(NETWORK.name):
        scheduler.calibrations.settle(Draft([1], [0.9], [NETWORK.name]), [2])
    simulate(scheduler, USELESS, steps, 1)
    plan = scheduler.plan([Decoding([1, 2], 1, GREEDY, 99, Policy(), [NETWORK])], 1, 31)
    assert plan.drafters and not plan.spare
