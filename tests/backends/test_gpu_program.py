"""Calling a recorded step: starting it apart from waiting for it, and running out of memory."""

from contextlib import closing

import numpy as np
import pytest

from forerun.contracts.errors import CapacityError
from tests.support.engines import new_backend
from tests.support.ops import normal

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def program():
    with closing(new_backend("gpu")) as backend:
        yield backend.compile(lambda ops, inputs: [ops.tanh(inputs[0])], (normal(5, 9),))


def test_the_host_works_between_the_start_and_the_wait(program, monkeypatch):
    events, wait, x = [], program._device.wait, normal(3, 9)
    monkeypatch.setattr(program._device, "wait", lambda: (events.append("wait"), wait()))
    program.start((x,))
    events.append("work")
    [result] = program.finish()
    assert events == ["work", "wait"]
    np.testing.assert_allclose(result, np.tanh(x), atol=1e-3)


@pytest.mark.parametrize(("words", "error"), [("out of memory", CapacityError), ("misaligned", RuntimeError)])
def test_only_a_want_of_memory_is_a_capacity_error(program, monkeypatch, words, error):
    def refuse():
        raise RuntimeError(f"CUDA error: {words}")

    with monkeypatch.context() as patch, pytest.raises(error, match=words):
        patch.setattr(program, "_graphs", dict.fromkeys(program._graphs, refuse))
        program((normal(2, 9),))
    x = normal(4, 9)
    np.testing.assert_allclose(program((x,))[0], np.tanh(x), atol=1e-3)
