"""Every row of a draft tree has the bits that it has in a chain, and so has whatever follows a kept path."""

from typing import NamedTuple

import numpy as np
import pytest

from forerun.contracts.batch import PAGE, TREE_DRAFTS, Delta, Rows, Run, drafts_on
from forerun.contracts.kv_types import KeyValueTypes
from forerun.contracts.state import KeyValues, Recurrence, Recurrent
from tests.support.ops import REFERENCE, assert_same_bits, compiled, examples, ints, normal, on_fewer_paths

NEIGHBOUR = (0b1, 0b10, 0b101)
"""The tree of another sequence in the same step, whose text starts there."""


def random_paths(random, drafts):
    """From bushes to near chains."""
    paths, bushy = [], random.choice([0.15, 0.5, 1])
    for draft in range(drafts):
        parent = random.integers(-1, draft) if random.random() < bushy else draft - 1
        paths.append((paths[parent] if parent >= 0 else 0) | 1 << draft)
    return paths


class Feed(NamedTuple):
    """One sequence's rows: after `start` cells, the `sure` ones and then the drafts."""

    start: int
    sure: int
    paths: tuple = ()
    source: int = -1
    target: int = 0
    kept: int = 0


class Mixer:
    """One layer of a state, compiled with and without paths. Slot 0 is the neighbour."""

    def __init__(self, backend, spec, recurrence, mix, widths, longest):
        pages = longest // PAGE + 2
        self.table = ints(np.random.default_rng(0).permutation(2 * pages).reshape(2, pages))
        self.state, self.cuts = backend.state(spec, 2 * pages, recurrence), np.cumsum(widths)
        self.text = normal(longest + 2 * PAGE, self.cuts[-1])

        def declare(backend):
            layer = mix(backend)

            def step(ops, inputs, rows, ends):
                result = layer(ops, self.state.caches[-1], rows, *inputs)
                if not isinstance(rows.paths, tuple):
                    ops.keep_path(self.state, rows, ends)
                return [result]

            return step

        inputs, rows, ends = self._inputs(self.text[: longest + PAGE], Feed(0, longest + PAGE), 0)
        self._tree = compiled(backend, declare, inputs, rows, ends)
        self._chain = compiled(backend, declare, inputs, rows._replace(paths=()), ends)

    def _inputs(self, x, feed, end):
        columns, runs = [], []
        for slot, (start, sure, paths, *states, kept) in enumerate([Feed(0, 1, NEIGHBOUR, -1, 2), feed]):
            runs.append(Run(len(columns), sure + len(paths), sure, *states, slot, kept))
            for row, path in enumerate([0] * sure + [*paths]):
                position = start + (sure + path.bit_count() - 1 if path else row)
                columns.append((0, position, slot, start + row, position + 1, path))
        *where, paths = ints(columns).T
        x = np.concatenate([-self.text[: 1 + len(NEIGHBOUR)], x])
        ends = ints([len(NEIGHBOUR), -1 if end is None else runs[1].first + end])
        return np.split(x, self.cuts[:-1], axis=1), Rows(*where, self.table, ints(runs), paths=paths), ends

    def tree(self, x, feed, end=None):
        return self._tree(*self._inputs(x, feed, end))[0][1 + len(NEIGHBOUR) :]

    def chain(self, x, feed):
        inputs, rows, ends = self._inputs(x, feed, None)
        return self._chain(inputs, rows._replace(paths=()), ends)[0][1 + len(NEIGHBOUR) :]

    def check(self, random, start, sure, paths):
        """State 1 holds the text before `start`, and is only read."""
        self.chain(self.text[:start], Feed(0, start, target=1))
        x = self.text[start : start + sure + len(paths)]
        end, after = int(random.integers(len(x))), self.text[-2:]
        whole = self.tree(x, Feed(start, sure, paths, source=1), end)
        accepted = drafts_on(paths[end - sure]) if end >= sure else []
        length = start + sure + len(accepted)
        following = self.tree(after, Feed(length, 2, source=0, kept=len(accepted)))
        leaves = [path for path in paths if not any(other > path == other & path for other in paths)]
        for drafts in (*map(drafts_on, leaves), accepted):
            rows = [*range(sure), *(sure + draft for draft in drafts)]
            chain = self.chain(np.concatenate([x[rows], after]), Feed(start, len(rows) + 2, source=1))
            assert_same_bits(whole[rows], chain[:-2])
        assert_same_bits(following, chain[-2:])


def attention(backend, spec, group, longest, **options):
    def mix(_):
        def layer(ops, cache, rows, q, k, v):
            ops.store(cache, k, v, rows)
            return ops.attention(q, cache, rows, spec.head_dim**-0.5, spec.window, **options)

        return layer

    width = spec.heads * spec.head_dim
    return Mixer(backend, (KeyValues(1, 8), spec), Recurrence(), mix, (group * width, width, width), longest)


def deltanet(backend, spec, entries):
    def mix(backend):
        filters = backend.constant(normal(spec.taps, sum(spec.widths)))
        unit = backend.constant(np.full(spec.key_dim, spec.key_dim**-0.5, np.float32))
        rates = backend.constant(-np.abs(normal(spec.value_heads)) / 4)

        def layer(ops, cache, rows, x, alpha, beta):
            q, k, v = ops.convolve(x, filters, cache, rows)
            inputs = Delta(q, ops.rms_norm(k, unit, 1e-6), v, ops.decay(alpha, rates), ops.sigmoid(beta))
            return ops.delta_rule(inputs, cache, rows)

        return layer

    widths = sum(spec.widths), spec.value_heads, spec.value_heads
    return Mixer(backend, (spec,), Recurrence(3, 2, TREE_DRAFTS, entries), mix, widths, 8)


ATTENTION = {
    "plain": (KeyValues(2, 64), 3),
    "window": (KeyValues(1, 80, window=40), 2),
    "narrow window": (KeyValues(2, 18, window=3), 1),
    "wide heads": (KeyValues(1, 256), 6),
    "q8_0 and q4_0": (KeyValues(2, 96, types=KeyValueTypes("q8_0", "q4_0")), 2),
    "q4_0 and q8_0": (KeyValues(9, 64, window=70, types=KeyValueTypes("q4_0", "q8_0")), 1),
}
RECURRENT = {
    "tiled": (Recurrent(2, 6, 16, 8, 4, True), "journal"),
    "grouped": (Recurrent(2, 4, 10, 70, 3, False), "journal"),
    "long keys": (Recurrent(1, 2, 128, 16, 4, True), "journal"),
    "checkpoints": (Recurrent(1, 2, 16, 8, 4, True), "f32"),
}


def check_attention(backend, case, edges, count):
    """Each tree lies across one of the edges."""
    random, mixer = np.random.default_rng(1), attention(backend, *ATTENTION[case], max(edges))
    for number in range(count):
        drafts, sure = (5, TREE_DRAFTS, 15)[number % 3], int(random.integers(1, 3))
        start = max(0, edges[number % len(edges)] - sure - int(random.integers(0, drafts // 2 + 1)))
        mixer.check(random, start, sure, random_paths(random, drafts))


def check_deltanet(backend, case, count):
    random, mixer = np.random.default_rng(2), deltanet(backend, *RECURRENT[case])
    for number in range(count):
        paths = random_paths(random, (7, TREE_DRAFTS, 15)[number % 3])
        mixer.check(random, int(random.integers(0, 6)), int(random.integers(1, 3)), paths)


@pytest.mark.parametrize("case", ATTENTION)
def test_the_reference_attends_along_paths(case):
    check_attention(REFERENCE, case, (PAGE, 0), 3)


@pytest.mark.parametrize("case", RECURRENT)
def test_the_reference_recurs_along_paths(case):
    check_deltanet(REFERENCE, case, 3)


@pytest.mark.parametrize("case", ATTENTION)
@on_fewer_paths
def test_attention_along_paths(backend, case):
    """The edges are those of pages, of the GPU's tails and of the CPU's spans."""
    count = examples(backend, 10)
    check_attention(backend, case, (PAGE, 0, 96, 256, 2112)[:count], count)


@pytest.mark.parametrize("case", RECURRENT)
@on_fewer_paths
def test_deltanet_along_paths(backend, case):
    check_deltanet(backend, case, examples(backend, 10))
