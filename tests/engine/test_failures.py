"""A failure ends one request. Its neighbours get the bits that they would have got anyway."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from forerun.backends.common.host import BlockingProgram
from forerun.contracts.errors import CapacityError
from forerun.contracts.policy import Rollback
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from tests.support.engines import EVERYTHING, GPU, PLAIN, Oracle, answer, drain, new_backend, random_tokens
from tests.support.hybrid import hybrid_architecture

SAMPLED = Sampling(temperature=1, seed=5, logprobs=5)
PROMPT, OTHER = random_tokens(70), random_tokens(20, seed=1)


@pytest.fixture(scope="module", params=["cpu", GPU])
def scene(request):
    """A recurrent model, whose state a step changes in place, and its plain reply."""
    with closing(new_backend(request.param)) as backend:
        model = hybrid_architecture().build(backend, 512)
        backend.load()

        def new_engine(*drafters):
            return Engine(backend, model, context=512, drafters=drafters, rollback=Rollback(snapshots=4))

        expected = answer(new_engine(), PROMPT, SAMPLED, 40, policy=PLAIN)
        yield lambda: new_engine(Oracle(expected.tokens, lambda position, k: k == 3)), expected


def failing(function, at, error):
    """Call number `at` does its work, and then fails."""
    calls = []

    def call(*arguments):
        result = function(*arguments)
        calls.append(result)
        if len(calls) == at:
            raise error
        return result

    return call


def assert_only_the_second_fails(engine, expected, error, **options):
    first = engine.submit(PROMPT, SAMPLED, 40, policy=EVERYTHING)
    second = engine.submit(OTHER, SAMPLED, 40, policy=EVERYTHING, **options)
    drain(engine)
    assert (second.finish_reason, second.error) == ("error", error)
    assert (first.finish_reason, first.logprobs) == ("length", expected.logprobs)
    assert engine.runner.pool.available == 8
    assert answer(engine, PROMPT, SAMPLED, 40, policy=PLAIN).logprobs == expected.logprobs


@pytest.mark.parametrize("at", [1, 2, 5])
@pytest.mark.parametrize("place", ["step", "drafter"])
def test_running_out_of_memory_fails_the_youngest(scene, place, at):
    new_engine, expected = scene
    engine = new_engine()
    if place == "step":
        error = CapacityError("the card is full")
        engine.runner._step = BlockingProgram(failing(engine.runner._step, at, error))
    else:
        oracle = engine.speculator.drafters["oracle"]
        oracle.propose = failing(oracle.propose, at, error := MemoryError())
    assert_only_the_second_fails(engine, expected, error)


@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.parametrize("callback", ["watch", "masks", "forced"])
def test_a_failing_callback_fails_its_own_request(scene, callback, at):
    new_engine, expected = scene
    engine, error = new_engine(), ZeroDivisionError()
    words = -(-engine.runner.vocab_size // 32)
    callbacks = {
        "watch": lambda token: False,
        "masks": lambda draft: np.full((1 + len(draft), words), -1, np.int32),
        "forced": lambda: (),
    }
    callbacks[callback] = failing(callbacks[callback], at, error)
    watch = callbacks.pop("watch")
    assert_only_the_second_fails(engine, expected, error, watch=watch, grammar=SimpleNamespace(**callbacks))
