"""DeltaNet's ops against the reference backend, and their bits after any pattern of rejected drafts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.contracts.batch import Delta, Rows, Run
from forerun.contracts.state import Recurrence, Recurrent
from tests.support.engines import GPU
from tests.support.ops import REFERENCE, assert_conforms, assert_same_bits, compiled, examples, ints, normal

SPECS = {
    "tiled": Recurrent(2, 6, 16, 8, 4, True),
    "grouped": Recurrent(2, 4, 10, 70, 3, False),
    "wide": Recurrent(1, 3, 128, 128, 4, True),
    "one tap": Recurrent(1, 1, 4, 4, 1, True),
}
DEPTH, LENGTH = 5, 24


class Layer:
    """Convolution and delta rule. Each row of `text` is a token's inputs, then its decays and strengths."""

    def __init__(self, backend, spec, entries="journal", room=2 * LENGTH):
        self.spec, self.cuts = spec, np.cumsum([sum(spec.widths), spec.value_heads])
        self.text = normal(LENGTH, self.cuts[1] + spec.value_heads)
        self.state = backend.state((spec, spec), 0, Recurrence(3, 2, DEPTH, entries))

        def declare(backend):
            filters = backend.constant(normal(spec.taps, sum(spec.widths)))
            unit = backend.constant(np.full(spec.key_dim, spec.key_dim**-0.5, np.float32))
            rates = backend.constant(-np.abs(normal(spec.value_heads)) / 4)

            def step(ops, x, alpha, beta, runs):
                rows, cache = Rows(*[None] * 6, runs), self.state.caches[1]
                q, k, v = ops.convolve(x, filters, cache, rows)
                inputs = Delta(q, ops.rms_norm(k, unit, 1e-6), v, ops.decay(alpha, rates), ops.sigmoid(beta))
                return [ops.delta_rule(inputs, cache, rows)]

            return step

        largest = np.split(np.resize(self.text, (room, self.text.shape[1])), self.cuts, axis=1)
        self._step = compiled(backend, declare, *largest, np.zeros((2, 7), np.int32))

    def feed(self, rows, *runs):
        return self._step(*np.split(rows, self.cuts, axis=1), ints(runs))[0]

    def plain(self):
        return self.feed(self.text, Run(0, LENGTH, LENGTH, -1, 2, 0, 0))

    def speculate(self, cycles):
        """Each cycle is `(sure, accepted, rejected)` rows, beside another sequence's."""
        results, done, source, kept = [], 0, -1, 0
        for number, (sure, accepted, rejected) in enumerate([*cycles, (LENGTH, 0, 0)]):
            sure = min(sure, LENGTH - done)
            accepted = min(accepted, LENGTH - done - sure)
            true = self.text[done : done + sure + accepted]
            rows, target = np.concatenate([-self.text[:3], true, 5 * self.text[:rejected]]), number // 2 % 2
            own = Run(3, len(rows) - 3, sure, source, target, 1, kept)
            results.append(self.feed(rows, Run(0, 3, 1, -1, 2, 0, 0), own)[3 : 3 + len(true)])
            done, source, kept = done + len(true), target, accepted
        return np.concatenate(results), self.state.read_recurrent(source)


@pytest.mark.parametrize("entries", ["journal", "f16"])
@pytest.mark.parametrize("spec", SPECS)
def test_results_are_the_references(backend, spec, entries):
    cycles = [(2, 3, 2), (1, 0, 4), (0, 5, 0), (1, 1, 9)]
    actual, expected = (
        Layer(each, SPECS[spec], entries).speculate(cycles)[0] for each in (backend, REFERENCE)
    )
    np.testing.assert_allclose(
        actual, expected, 0, np.abs(expected).max() * (1e-3 if "16" in entries else 1e-5)
    )


CYCLES = st.lists(st.tuples(st.integers(0, 3), st.integers(0, DEPTH), st.integers(0, 7)), max_size=5)


@pytest.mark.parametrize("entries", ["journal", "f32"])
@pytest.mark.parametrize("spec", ["tiled", "grouped"])
def test_rolling_back_leaves_the_bits_of_plain_decoding(backend, spec, entries):
    for layer in (Layer(each, SPECS[spec], entries) for each in (backend, REFERENCE)):

        @settings(max_examples=examples(backend, 15))
        @given(st.just(layer), CYCLES)
        def check(layer, cycles):
            expected, state = layer.plain(), layer.state.read_recurrent(2)
            actual, rolled_back = layer.speculate(cycles)
            assert_same_bits(actual, expected)
            assert rolled_back == state

        check()


@pytest.mark.parametrize("spec", ["tiled", "grouped", "wide"])
@pytest.mark.parametrize("backend", [GPU], indirect=True, scope="session")
def test_the_unrolled_loop_of_a_long_step_has_the_bits_of_single_rows(backend, spec):
    layer = Layer(backend, SPECS[spec], room=128)
    filler = np.tile(layer.text, (3, 1))[:63]
    long = layer.feed(
        np.concatenate([layer.text[:7], filler]), Run(0, 7, 5, -1, 0, 0, 0), Run(7, 63, 63, -1, 2, 1, 0)
    )
    for row in range(7):
        alone = layer.feed(layer.text[row : row + 1], Run(0, 1, 1, 1 if row else -1, 1, 1, 0))
        assert_same_bits(alone, long[row : row + 1])
        assert (layer.state.read_recurrent(1) == layer.state.read_recurrent(0)) == (row == 4)


def test_a_state_can_be_saved_and_is_not_changed_by_being_a_source(backend):
    layer = Layer(backend, SPECS["tiled"])
    expected = layer.plain()[9:]
    layer.feed(layer.text[:9], Run(0, 9, 9, -1, 0, 0, 0))
    layer.state.write_recurrent(1, layer.state.read_recurrent(0))
    for _ in range(2):
        assert_same_bits(layer.feed(layer.text[9:], Run(0, 15, 15, 1, 2, 0, 0)), expected)


def test_decay_over_its_whole_range(backend):
    def declare(backend):
        rates = backend.constant(np.float32([-1e-3, -1, -300]))
        return lambda ops, x: [ops.decay(x, rates)]

    assert_conforms(
        backend, declare, np.float32([-200, -12, -7, -1, -0.5, 0, 3, 30, 2000])[:, None].repeat(3, 1)
    )
