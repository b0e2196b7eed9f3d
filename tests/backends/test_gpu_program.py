"""Calling a recorded step: starting it apart from waiting for it, and running out of memory."""

from contextlib import closing
from itertools import pairwise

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


def test_a_second_call_may_start_before_the_first_is_finished(program):
    inputs = [normal(rows, 9) * rows for rows in (3, 5, 2, 4)]
    program.start((inputs[0],))
    for x, following in pairwise(inputs):
        program.start((following,))
        np.testing.assert_allclose(program.finish()[0], np.tanh(x), atol=1e-3)
        assert program.seconds > 0
    np.testing.assert_allclose(program.finish()[0], np.tanh(inputs[-1]), atol=1e-3)


@pytest.mark.parametrize(("words", "error"), [("out of memory", CapacityError), ("misaligned", RuntimeError)])
def test_only_a_want_of_memory_is_a_capacity_error(program, monkeypatch, words, error):
    def refuse():
        raise RuntimeError(f"CUDA error: {words}")

    with monkeypatch.context() as patch, pytest.raises(error, match=words):
        patch.setattr(program, "_graphs", dict.fromkeys(program._graphs, refuse))
        program((normal(2, 9),))
    x = normal(4, 9)
    np.testing.assert_allclose(program((x,))[0], np.tanh(x), atol=1e-3)
