"""Where replies end, and what they leave behind. The model is scripted: it counts."""

import pytest

from forerun.contracts.errors import ContextError, PromptError, SettingsError
from forerun.contracts.policy import Policy
from tests.support.engines import EVERYTHING, GREEDY, Clock, Oracle, ScriptedEngine, answer, drain

TEXT = list(range(0, 4000, 2))  # a spoilt guess is odd
PROMPT = TEXT[:10]


def counting(drafter=None, **options):
    return ScriptedEngine(TEXT, lambda rows: 0.01, Clock(), [drafter or Oracle(TEXT)], **options)


@pytest.mark.parametrize("length", range(1, 12))
@pytest.mark.parametrize("cause", ["stop token", "watch", "max_tokens"])
def test_an_end_inside_an_accepted_block_cuts_there(cause, length):
    engine, last, seen = counting(), TEXT[9 + length], []
    options = {
        "stop token": {"stop_tokens": {last}},
        "watch": {"watch": lambda token: seen.append(token) or token == last},
        "max_tokens": {"max_tokens": length},
    }[cause]
    request = answer(engine, PROMPT, policy=EVERYTHING, **options)
    assert request.output == TEXT[10 : 10 + length]
    assert request.finish_reason == ("length" if cause == "max_tokens" else "stop")
    assert seen == (request.output if cause == "watch" else [])
    assert request.stats.cycle_tokens == length - 1
    # The cache holds what was fed, and none of the block's later rows.
    assert answer(engine, TEXT[:40], max_tokens=1).stats.cached_tokens == 9 + length


def test_a_rejected_stop_token_ends_nothing():
    engine = counting(Oracle(TEXT, lambda position, k: position == 13))
    request = answer(engine, PROMPT, max_tokens=20, stop_tokens={TEXT[13] + 1}, policy=EVERYTHING)
    assert (request.output, request.finish_reason) == (TEXT[10:30], "length")
    assert request.stats.partial == 1


@pytest.mark.parametrize("context", [64, 65, 70])
def test_drafts_shrink_at_the_end_of_the_context(context):
    engine = counting(Oracle(TEXT, length=31), context=context)
    request = answer(engine, PROMPT, policy=EVERYTHING)
    assert (request.tokens, request.finish_reason) == (TEXT[:context], "length")
    assert engine.row_counts == [10, 32, context - 43]


@pytest.mark.parametrize("foreign", [-1, 1 << 20])
def test_a_guess_outside_the_vocabulary_is_never_fed(foreign):
    engine = counting(Oracle([*TEXT[:14], foreign, *TEXT[15:]]))
    assert answer(engine, PROMPT, max_tokens=9, policy=EVERYTHING).output == TEXT[10:19]
    assert engine.row_counts[1] == 4


def test_the_draft_rows_of_a_step_are_bounded():
    engine = counting(Oracle(TEXT, length=31))
    for number in range(8):
        engine.submit([number + 1, *PROMPT[1:]], GREEDY, 200, policy=EVERYTHING if number % 2 else Policy())
    drain(engine)
    assert max(engine.row_counts[1:]) == engine.max_draws
    assert engine.stats.cycle_tokens == 8 * 199


@pytest.mark.parametrize("steps", range(6))
def test_cancelling_while_queued_prefilling_or_decoding(steps):
    engine = counting(context=512, chunk=50, sequences=1)
    first, second = (engine.submit(TEXT[:140], GREEDY, 50) for _ in range(2))
    for _ in range(steps):
        engine.step()
    output = first.output.copy()
    for request in (second, first, first):
        engine.cancel(request)
    assert engine.idle and engine.runner.pool.available == 8
    assert (first.finish_reason, first.output, second.output) == ("cancelled", output, [])
    assert answer(engine, TEXT[:140], max_tokens=1).stats.cached_tokens == min(139, 50 * steps)


def test_when_pages_run_out_the_youngest_waits():
    engine = counting(context=256)
    requests = [engine.submit([number + 1, *PROMPT[1:]], GREEDY, 200) for number in range(4)]
    finished = []
    while not engine.idle:
        engine.step()
        finished += [each for each in requests if each.finish_reason and each not in finished]
    assert finished == requests
    assert all(request.output == TEXT[10:210] for request in requests)
    assert engine.runner.pool.available == 4


def test_a_long_prompt_does_not_hold_up_a_reply():
    engine = counting(chunk=32)
    running = engine.submit(PROMPT, GREEDY, policy=Policy(drafters=()))
    engine.step()
    engine.step()
    engine.submit(TEXT[1:300], GREEDY, 1)
    for _ in range(9):
        engine.step()
    assert len(running.output) == 11
    assert engine.row_counts[2:] == [33] * 9


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([], {}, PromptError, "empty"),
        ([1, -1], {}, PromptError, "id -1"),
        ([1 << 20], {}, PromptError, "outside"),
        ([1.0], {}, PromptError, "whole numbers"),
        ([1] * 64, {}, ContextError, "64 tokens"),
        ([1], {"max_tokens": -1}, SettingsError, "negative"),
        ([1], {"policy": Policy(drafters=("dspark",))}, SettingsError, "dspark is not loaded"),
    ],
)
def test_a_bad_request_is_refused_and_queues_nothing(prompt, options, error, message):
    engine = counting(context=64)
    with pytest.raises(error, match=message):
        engine.submit(prompt, GREEDY, **options)
    assert engine.idle
