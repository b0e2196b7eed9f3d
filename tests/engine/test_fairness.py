"""Who gets the prompt rows of a step, and who waits. The model and the clock are scripted."""

import sys

import pytest

from forerun.contracts.policy import Policy, Rollback
from forerun.contracts.state import Recurrent
from tests.support.engines import GREEDY, Clock, ScriptedEngine, answer, drain

TEXT = list(range(0, 20000, 2))
LONG = TEXT[:3000]
RECURRENT = {"state": [Recurrent(1, 1, 1, 1, 1, False)], "rollback": Rollback(snapshots=4)}


def processor(rows):
    return 0.015 + 0.005 * rows


def card(rows):
    return 0.001 * (1 + 0.004 * rows)


def prompt(number, length):
    """It shares no token with another number's."""
    return [2 * number + 1, *TEXT[1:length]]


def run_until(engine, request):
    while not request.finish_reason:
        engine.step()


@pytest.mark.parametrize("scheduler", ["cost", "threshold"])
def test_a_short_request_is_answered_while_a_long_prompt_is_read(scheduler):
    clock, policy = Clock(), Policy(scheduler=scheduler)
    engine = ScriptedEngine(TEXT, processor, clock)
    long = engine.submit(LONG, GREEDY, 1, policy=policy)
    engine.step()
    asked, short = clock.now, engine.submit(prompt(0, 30), GREEDY, 40, policy=policy)
    engine.step()
    assert len(short.output) == 1
    run_until(engine, short)
    waited = clock.now - asked + processor(128) / 2  # on average it comes in the middle of a step
    run_until(engine, long)
    assert waited < clock.now / 10
    assert engine.row_counts[-5:-1] == [128] * 4  # once it has gone, steps are whole again


def test_a_latecomer_with_a_long_reply_lets_the_prompt_go_on():
    engine = ScriptedEngine(TEXT, processor, Clock())
    long = engine.submit(LONG, GREEDY, 1)
    engine.step()
    late = engine.submit(prompt(0, 30), GREEDY, 1000)
    run_until(engine, long)
    assert 64 < len(late.output) < 300


def test_prompts_that_nobody_waits_beside_fill_every_step():
    engine = ScriptedEngine(TEXT, processor, Clock())
    answer(engine, LONG, max_tokens=1)
    assert engine.row_counts == [128] * 23 + [56]
    engine.row_counts.clear()
    for number in range(20):
        engine.submit(prompt(number, 50), GREEDY, 1)
    drain(engine)
    assert engine.row_counts == [128] * 7 + [104]


@pytest.mark.parametrize(("seconds", "chunk", "share"), [(processor, 128, 16), (card, 512, 512)])
def test_the_share_beside_a_reply_follows_what_rows_cost(seconds, chunk, share):
    engine = ScriptedEngine(TEXT, seconds, Clock(), chunk=chunk)
    engine.submit(prompt(0, 20), GREEDY, 500)
    engine.submit(LONG, GREEDY, 1)
    for _ in range(5):
        engine.step()
    assert engine.row_counts[-2:] == [1 + share] * 2


def test_a_queue_of_long_prompts_is_read_at_full_speed():
    engine = ScriptedEngine(TEXT, processor, Clock(), context=1 << 15)
    for number in range(16):
        engine.submit(prompt(number, 1000), GREEDY, 100)
    for _ in range(30):
        engine.step()
    assert min(engine.row_counts[12:]) >= 128


def test_no_stream_of_shorter_prompts_starves_a_long_one():
    engine = ScriptedEngine(TEXT, processor, Clock())
    first, second = (engine.submit(prompt(number, 600), GREEDY, 1) for number in (0, 1))
    for number in range(2, 220):
        engine.submit(prompt(number, 125), GREEDY, 1)
        engine.step()
    assert first.output and second.output


def test_a_small_request_passes_one_that_waits_for_pages_but_not_for_ever():
    engine = ScriptedEngine(TEXT, processor, Clock(), context=1024)
    first, large = engine.submit(prompt(0, 500), GREEDY, 30), engine.submit(prompt(1, 1000), GREEDY, 1)
    small = engine.submit(prompt(2, 10), GREEDY, 3)
    run_until(engine, small)
    assert not first.finish_reason and not large.output
    for number in range(3, 250):
        engine.submit(prompt(number, 10), GREEDY, 3)
        engine.step()
    assert large.output


@pytest.mark.parametrize("options", [{}, RECURRENT], ids=["pages", "snapshots"])
@pytest.mark.parametrize("shared", [100, 640, 1000])
def test_prompts_that_start_alike_feed_their_common_part_once(options, shared):
    engine, turn_ends = ScriptedEngine(TEXT, processor, Clock(), **options), {TEXT[shared - 1]}
    prompts = [[*TEXT[:shared], *prompt(number, 300 - 90 * number)] for number in range(3)]
    requests = [engine.submit(each, GREEDY, 2, turn_ends=turn_ends) for each in prompts]
    other = engine.submit(prompt(9, 10), GREEDY, 1)
    engine.step()
    engine.step()  # a snapshot cuts a prompt in two
    assert other.output
    drain(engine)
    assert [request.stats.cached_tokens for request in requests] == [0, shared, shared]


def test_a_prompt_that_is_only_read_is_cached():
    engine = ScriptedEngine(TEXT, processor, Clock())
    request = answer(engine, TEXT[:300], max_tokens=0)
    assert (request.output, request.finish_reason) == ([], "length")
    assert answer(engine, TEXT[:300], max_tokens=1).stats.cached_tokens == 299


def calls_made_by(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("length", [20, 400], ids=["sequences full", "pages full"])
def test_the_work_of_a_step_does_not_grow_with_the_queue(length):
    def work(queued):
        engine = ScriptedEngine(TEXT, processor, Clock(), context=1024)
        for number in range(queued):
            engine.submit(prompt(number, length), GREEDY, 5)
        return calls_made_by(lambda: [engine.step() for _ in range(30)])

    assert work(1000) == pytest.approx(work(200), rel=0.01)
