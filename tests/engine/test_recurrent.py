"""Recurrent models in the engine: rollback in every mode, and prefix reuse through snapshots."""

import logging
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError
from forerun.contracts.policy import Rollback
from forerun.contracts.sampling import Sampling
from forerun.drafters.model import ModelDrafter
from forerun.engine import Engine
from tests.support.engines import EVERYTHING, GPU, PLAIN, Oracle, answer, drain, new_backend, random_tokens
from tests.support.hybrid import hybrid_architecture, hybrid_folder

EXACT = {
    "journal": Rollback(snapshots=4),
    "checkpoint": Rollback("checkpoint", True, 1, snapshots=4),
    "checkpoint from 3": Rollback("checkpoint", True, 3, snapshots=4),
    "replay": Rollback("replay", snapshots=4),
}
SAMPLED = Sampling(temperature=1, seed=5, logprobs=20)  # the 20 logprobs stand for the logits' bits
PROMPT = random_tokens(70)
END = 2


@pytest.fixture(scope="module", params=["cpu", GPU])
def engine_with(request):
    with closing(new_backend(request.param)) as backend:
        model = hybrid_architecture().build(backend, 2200)
        backend.load()

        def engine_with(rollback=EXACT["journal"], *drafters, context=2200, **options):
            return Engine(backend, model, context=context, drafters=drafters, rollback=rollback, **options)

        engine_with.backend, engine_with.model = backend, model
        yield engine_with


def last_state(engine):
    text, state = [*engine.runner.pool.snapshots.items()][-1]
    return text, engine.runner.state.read_recurrent(state)


@pytest.mark.parametrize("mode", EXACT)
@pytest.mark.parametrize("wrong_at", range(8))
def test_a_rejection_at_each_position_leaves_plain_decodings_bits(engine_with, mode, wrong_at):
    plain = engine_with()
    expected = answer(plain, PROMPT, SAMPLED, 42, policy=PLAIN)
    # No draft is right at the end, so that the last state covers the same tokens.
    oracle = Oracle(expected.tokens, lambda position, k: k == wrong_at or position > len(PROMPT) + 37)
    engine = engine_with(EXACT[mode], oracle)
    request = answer(engine, PROMPT, SAMPLED, 42, policy=EVERYTHING)
    assert request.logprobs == expected.logprobs
    assert last_state(engine) == last_state(plain)
    fast = mode != "replay" and wrong_at + 1 >= (3 if "3" in mode else 1)
    assert (request.stats.restored if fast else request.stats.replayed)[wrong_at + 1] >= 3
    assert request.stats.cycle_tokens + request.stats.late_tokens == 41


@pytest.mark.parametrize("mode", ["journal", "checkpoint from 3", "replay"])
def test_2000_tokens_in_a_mixed_batch(engine_with, mode):
    expected = answer(engine_with(), PROMPT, SAMPLED, 2000, policy=PLAIN)
    oracle = Oracle(expected.tokens, lambda position, k: (position * 7919 + k) % 11 == 0, length=20)
    engine = engine_with(EXACT[mode], oracle, sequences=3, chunk=37)
    long = engine.submit(PROMPT, SAMPLED, 2000, policy=EVERYTHING)
    shorter = [engine.submit(expected.tokens[:n], SAMPLED, 90, policy=EVERYTHING) for n in (80, 400, 99, 700)]
    drain(engine)
    assert long.logprobs == expected.logprobs and long.stats.accepted_draft > 1000
    for request in shorter:
        start = request.prompt_length - len(PROMPT)
        assert request.logprobs == expected.logprobs[start : start + 90]
    assert engine.runner.pool.available == 35


def test_f16_checkpoints_come_close_and_leave_no_snapshot(engine_with):
    expected = answer(engine_with(), PROMPT, SAMPLED, 12, policy=PLAIN)
    engine = engine_with(Rollback("checkpoint", snapshots=4), Oracle(expected.tokens, lambda _, k: k == 5))
    request = answer(engine, PROMPT, SAMPLED, 12, policy=EVERYTHING)
    assert request.logprobs != expected.logprobs
    assert np.allclose(*([each.logprob for each in r.logprobs] for r in (request, expected)), atol=0.1)
    assert max(map(len, engine.runner.pool.snapshots)) < len(PROMPT)


def turn(length, seed):
    return [*random_tokens(length, seed), END]


SYSTEM, OPENING = turn(90, 1), [5, 6, 7]


def test_later_turns_start_from_the_nearest_snapshot(engine_with):
    engine = engine_with(Rollback(snapshots=8))

    def cached(prompt):
        request = answer(engine, prompt, SAMPLED, 30, turn_ends={END})
        assert request.logprobs == answer(engine_with(), prompt, SAMPLED, 30).logprobs
        assert request.stats.prefill_tokens == len(prompt) - request.stats.cached_tokens
        return request.stats.cached_tokens, request.tokens

    asked = SYSTEM + turn(40, 2)
    first, whole = cached(asked + OPENING)
    assert first == 0
    assert cached(whole + turn(9, 3) + OPENING)[0] == len(whole) - 1
    without_reasoning = asked + OPENING[:1] + whole[-8:]
    assert cached(without_reasoning + turn(9, 3) + OPENING)[0] == len(asked)
    assert cached(SYSTEM + turn(20, 4) + OPENING)[0] == len(SYSTEM)
    assert cached(asked + OPENING)[0] == len(asked)


def test_the_system_prompts_snapshot_outlasts_a_long_conversation(engine_with):
    engine, text = engine_with(Rollback(snapshots=4)), SYSTEM
    for number in range(5):
        text = text + turn(9, number)
        answer(engine, text + OPENING, SAMPLED, 3, turn_ends={END})
    other = answer(engine, SYSTEM + turn(9, 7) + OPENING, SAMPLED, 1, turn_ends={END})
    assert other.stats.cached_tokens == len(SYSTEM)


def test_texts_that_part_without_a_turn_get_a_snapshot_there(engine_with):
    engine, shared = engine_with(Rollback(snapshots=8)), random_tokens(150)
    replies = [answer(engine, shared + [10 + n] * 9, SAMPLED, 2) for n in range(3)]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 0, 150]


STEPS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(1, 30), st.integers(0, 6), st.booleans()), max_size=8
)


@settings(max_examples=25)
@given(STEPS, st.integers(0, 3), st.sampled_from(list(EXACT)))
def test_few_pages_few_snapshots_and_cancellations_change_nothing(engine_with, steps, snapshots, mode):
    engine = engine_with(
        EXACT[mode]._replace(snapshots=snapshots),
        Oracle(random_tokens(300)),
        context=256,
        sequences=2,
        chunk=50,
    )
    requests, cold = [], engine_with(Rollback(), context=256)
    for turns, tokens, pause, cancel in steps:
        prompt = [*SYSTEM[40:], *(token for n in range(turns) for token in turn(35, n)), *OPENING]
        requests.append(engine.submit(prompt, SAMPLED, tokens, policy=EVERYTHING, turn_ends={END}))
        for _ in range(pause):
            engine.step()
        if cancel:
            engine.cancel(requests[len(requests) // 2])
    drain(engine)
    for request in requests:
        expected = answer(cold, request.tokens[: request.prompt_length], SAMPLED, len(request.output))
        assert request.logprobs == expected.logprobs
    assert len(engine.runner.pool.snapshots) <= snapshots and engine.runner.pool.available == 4


def test_a_recurrent_model_can_be_the_drafter(engine_with):
    drafter = ModelDrafter(engine_with.backend, engine_with.model, context=300, sequences=8)
    request = answer(engine_with(EXACT["journal"], drafter), PROMPT, SAMPLED, 60, policy=EVERYTHING)
    assert request.logprobs == answer(engine_with(), PROMPT, SAMPLED, 60).logprobs
    assert request.stats.accepted_draft == request.stats.proposed > 40


F32, THRESHOLD = "DFLASH_SINGLE_CHAIN_CHECKPOINT_F32", "DFLASH_FAST_ROLLBACK_THRESHOLD"


@pytest.mark.parametrize(
    ("variables", "expected", "notice"),
    [
        ({}, ("journal", False, 5), ""),
        ({F32: "1"}, ("checkpoint", True, 5), ""),
        ({F32: "false"}, ("journal", False, 5), ""),
        ({F32: "1", THRESHOLD: "1"}, ("checkpoint", True, 1), ""),
        ({THRESHOLD: "2"}, ("journal", False, 2), "only to --rollback checkpoint"),
        ({"FORERUN_ROLLBACK": "checkpoint"}, ("checkpoint", False, 5), "can change the text"),
    ],
)
def test_luceboxs_variables(tmp_path, monkeypatch, caplog, variables, expected, notice):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(logging.getLogger("forerun"), "propagate", True)
    with forerun.load(hybrid_folder(tmp_path), backend="reference", context=64) as llm:
        assert llm.settings.rollback_policy[:3] == expected
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert [notice in warning for warning in warnings] == [True] * bool(notice)


@pytest.mark.parametrize("value", ["0", "6", "2x"])
def test_a_threshold_out_of_range_is_an_error(monkeypatch, value):
    monkeypatch.setenv(THRESHOLD, value)
    with pytest.raises(SettingsError, match=f"{THRESHOLD} must be a whole number from 1 to 5"):
        Settings.resolve()
