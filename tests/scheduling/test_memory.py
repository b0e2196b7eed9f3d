"""What outlasts a request: lookup's history of replies, and the cost scheduler's saved state."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.drafters.history import CANDIDATES, END, History
from forerun.drafters.lookup import LookupDrafter
from forerun.scheduling import learnt
from tests.scheduling.test_cost import TEXT, Paid, sometimes, speed_up, steep
from tests.support.engines import EVERYTHING, Clock, ScriptedEngine, answer


@pytest.mark.parametrize(("history", "least", "most"), [(0, 1, 1), (1000, 20, 32), (100, 1.3, 2.2)])
def test_a_reply_like_an_earlier_one_is_drafted_from_it_as_far_as_that_is_kept(history, least, most):
    engine = ScriptedEngine(TEXT, steep, Clock(), [LookupDrafter(history)])
    first, second = (answer(engine, [n, *TEXT[1:10]], max_tokens=200, policy=EVERYTHING) for n in (1, 3))
    assert first.output == second.output == TEXT[10:210]
    assert first.stats.tokens_per_cycle == 1
    assert least <= second.stats.tokens_per_cycle <= most


def test_an_earlier_prompt_is_not_kept():
    engine = ScriptedEngine(TEXT, steep, Clock(), [LookupDrafter(1000)])
    answer(engine, TEXT[:200], max_tokens=5)
    assert not answer(engine, TEXT[:10], max_tokens=150, policy=EVERYTHING).stats.proposed


@given(st.integers(0, 40), st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), max_size=6))
def test_the_history_finds_only_what_followed_in_a_reply_that_it_still_holds(size, replies):
    history = History(size)
    for reply in replies:
        history.add(reply, 0)
    held = [token for reply in replies for token in (*reply, END)][-size:]
    runs = {tuple(held[at : at + 4]) for at in range(len(held))}
    for context in {run[:3] for run in runs if len(run) == 4 and END not in run[:3]} if history.added else ():
        places = history.places(context)
        assert len(places) <= CANDIDATES and all(place < -1 for place in places)
        assert all((*context, history.tokens[place]) in runs for place in places)
        assert END not in [history.tokens[place] for place in places]


def engine_with_a_useless_drafter(saved=None):
    clock = Clock()
    engine = ScriptedEngine(TEXT, steep, clock, [Paid(clock, 0.15, TEXT, sometimes(0))])
    if saved:
        learnt.restore(engine.speculator.cost_scheduler, saved)
    return engine


def test_a_restarted_scheduler_does_not_pay_to_learn_again():
    first = engine_with_a_useless_drafter()
    cold = speed_up(first, 64)
    second = engine_with_a_useless_drafter(learnt.dump(first.speculator.cost_scheduler))
    assert second.speculator.curve.steps(8) == first.speculator.curve.steps(8)
    assert cold < 0.93 and speed_up(second, 64) > 0.97
    assert max(second.row_counts[1:]) == 1 < max(first.row_counts[1:])


def test_a_drafter_that_was_useless_before_a_restart_can_come_good():
    first = engine_with_a_useless_drafter()
    speed_up(first, 500)
    second = engine_with_a_useless_drafter(learnt.dump(first.speculator.cost_scheduler))
    second.speculator.drafters["oracle"].wrong = sometimes(1)
    assert speed_up(second, 256) > 1.3


def test_another_versions_state_is_ignored():
    fresh = engine_with_a_useless_drafter().speculator.cost_scheduler
    other = engine_with_a_useless_drafter(json.dumps({"version": learnt.VERSION + 1}).encode())
    assert learnt.dump(other.speculator.cost_scheduler) == learnt.dump(fresh)
