"""Several backends as one. Where they are alike, the split must not change a bit."""

import os
import threading
from contextlib import closing

import numpy as np
import pytest

from forerun.backends.split.backend import SplitBackend
from forerun.backends.split.experts import HostExperts
from forerun.backends.split.placement import Site
from forerun.contracts.errors import BackendError
from forerun.weights.stored import StoredTensor
from tests.support.engines import new_backend, random_tokens
from tests.support.logits import model_logits, relative_error
from tests.support.split import PLACEMENTS, converted, split_model

TOKENS = random_tokens(21, vocabulary=200)
FAMILIES = "qwen35moe", "deepseek4", "gemma4-e", "gemma4-moe", "gpt-oss", "glm4moe", "granite"


def alone(name, architecture, tokens=TOKENS):
    with closing(new_backend(name)) as backend:
        model = architecture.build(backend, 512)
        backend.load()
        return model_logits(backend, model, tokens, chunk=8)


def split(architecture, placed, *names, tokens=TOKENS, chunk=8, **options):
    backend, model = split_model(architecture, placed, *names, **options)
    with closing(backend):
        return model_logits(backend, model, tokens, chunk=chunk)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_placement_on_like_backends_gives_the_bits_of_one(family):
    architecture = converted(family)
    expected = alone("reference", architecture)
    for placed in PLACEMENTS:
        assert np.array_equal(split(architecture, placed, "reference", "reference"), expected), placed


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_two_parts_of_a_card_give_the_bits_of_one(family):
    architecture = converted(family)
    assert np.array_equal(split(architecture, "cards", "gpu"), alone("gpu", architecture))


@pytest.mark.gpu
@pytest.mark.parametrize("placed", ["feed-forward", "layers", "cards and CPU"])
@pytest.mark.parametrize("family", ["granitemoe", "qwen35moe", "deepseek4", "gpt-oss", "granite"])
def test_a_card_and_the_cpu_side_by_side_give_the_bits_that_they_give_in_turn(family, placed, monkeypatch):
    architecture, tokens = converted(family), TOKENS[: 3 if os.environ.get("TRITON_INTERPRET") else None]
    linked = split(architecture, placed, "gpu", tokens=tokens)
    assert relative_error(linked, alone("reference", architecture, tokens)) < 0.1
    monkeypatch.setattr(SplitBackend, "_linked", lambda *_: False)
    assert np.array_equal(linked, split(architecture, placed, "gpu", tokens=tokens))


@pytest.mark.gpu
def test_a_long_step_has_two_forms():
    class Counting(HostExperts):
        few_rows, forms = 2, []

        def record(self, crossing, x, *arguments, many):
            self.forms.append((many, x.length.capacity))
            return super().record(crossing, x, *arguments, many=many)

    architecture, tokens = converted("granitemoe"), TOKENS[:5]
    logits = split(architecture, "feed-forward", "gpu", tokens=tokens, chunk=4, experts=[Counting()])
    assert set(Counting.forms) == {(False, 2), (True, 4)}
    assert np.array_equal(logits, split(architecture, "feed-forward", "gpu", tokens=tokens, chunk=5))


@pytest.fixture
def there_and_back():
    """A program that takes rows from the card to the CPU and back, twice, and the rows' expected result."""
    random = np.random.default_rng(0)
    weights = [StoredTensor.from_floats("w", random.normal(0, 0.2, (40, 40))) for _ in range(5)]
    sites = {each.origin: Site(1, 1) for each in weights[1::2]}
    with closing(SplitBackend([new_backend("gpu"), new_backend("cpu")], sites)) as backend:
        matrices = [*map(backend.matrix, weights)]
        backend.load()

        def step(ops, x):
            for matrix in matrices:
                x = ops.linear(x, matrix)
            return x

        x = random.normal(0, 1, (3, 40)).astype(np.float32)
        yield backend, step, x, x @ np.linalg.multi_dot([each.floats().T for each in weights])


@pytest.mark.gpu
@pytest.mark.interpreted
@pytest.mark.parametrize("side", ["card", "cpu"])
def test_when_one_side_fails_the_other_stops_waiting(there_and_back, monkeypatch, side):
    backend, step, x, expected = there_and_back
    program = backend.compile(step, x)

    def fail(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        failing = "gpu.program.RecordedProgram.start" if side == "card" else "cpu.pool.ThreadPool.run"
        patch.setattr(f"forerun.backends.{failing}", fail)
        with pytest.raises(MemoryError):
            program(x)
    assert relative_error(program(x), expected) < 0.01
    assert program(x[:0]).shape == (0, 40)


@pytest.mark.gpu
@pytest.mark.interpreted
@pytest.mark.parametrize(("impatient", "late"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_a_wait_that_lasts_too_long_fails_the_step(there_and_back, monkeypatch, impatient, late):
    """The late side starts only once the other has ended."""
    backend, step, x, _ = there_and_back
    monkeypatch.setattr(f"forerun.backends.{impatient}.mailbox.PATIENCE", 3)
    program, ended = backend.compile(step, x), threading.Event()
    from forerun.backends.cpu.program import RecordedProgram as OnCpu
    from forerun.backends.gpu.program import RecordedProgram as OnCard

    run, start, finish = OnCpu.__call__, OnCard.start, OnCard.finish
    if late == "cpu":
        monkeypatch.setattr(OnCpu, "__call__", lambda *given: ended.wait(60) and run(*given))
        monkeypatch.setattr(OnCard, "finish", lambda self: (finish(self), ended.set())[0])
        monkeypatch.setattr("forerun.backends.split.link.CHECK_SECONDS", 0)
    else:
        monkeypatch.setattr(OnCpu, "__call__", lambda *given: (run(*given), ended.set())[0])
        monkeypatch.setattr(OnCard, "start", lambda *given: ended.wait(60) and start(*given))
    with pytest.raises(BackendError, match="waited too long"):
        program(x)
