"""The pool of windowed pages against a model of its contents, and what it saves."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from forerun.backends.cpu import CpuBackend
from forerun.cache.windows import PoolSize, WindowPool
from forerun.contracts.batch import PAGE
from forerun.drafters.source import Footprint
from forerun.models.architecture import read_config
from tests.cache.test_pages import TOKENS, contents

SIZE = PoolSize(40 * PAGE, sequences=2, rows=140)

GEMMA3_27B = {
    "model_type": "gemma3",
    "text_config": {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 168}
    | {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
}


class Cells:
    """A pool, and for each cell of a window page a hash of its whole prefix."""

    def __init__(self, window, size=SIZE):
        self.window, self.cells = window, [[None] * PAGE for _ in range(size.window_pages(window))]
        self.pool = WindowPool(size, window, lambda source, target: None, self.copy)

    def copy(self, source, target):
        self.cells[target] = self.cells[source].copy()

    def feed(self, slot, tokens, end, rejected=0):
        first, pages = self.pool.window_pages(slot, end + rejected)
        written = contents(tokens[:end]) + ["rejected"] * rejected
        for cell in range(slot.length, len(written)):
            self.cells[pages[cell // PAGE - first]][cell % PAGE] = written[cell]
        self.pool.commit(slot, tokens, end)

    def check(self, slot, tokens):
        first, pages = self.pool.window_pages(slot, slot.length)
        seen = range(max(0, slot.length + 1 - self.window), slot.length)
        held = [self.cells[pages[cell // PAGE - first]][cell % PAGE] for cell in seen]
        assert held == contents(tokens[: slot.length])[seen.start :]

    def read(self, tokens, marks=()):
        """Feeds a whole text, and returns how much of it was cached."""
        slot = self.pool.open(tokens, marks)
        cached = slot.length
        while slot.length < len(tokens):
            self.check(slot, tokens)
            self.feed(slot, tokens, min(slot.length + 128, len(tokens)))
        self.pool.close(slot, tokens)
        return cached


class Pool(RuleBasedStateMachine):
    @initialize(window=st.sampled_from([1, 24, 64, 65, 130]))
    def make(self, window):
        self.model, self.open, self.texts = Cells(window), [], [[]]

    @rule(which=st.integers(0, 99), cut=st.integers(0, 300), more=TOKENS, mark=st.integers(1, 300))
    def start(self, which, cut, more, mark):
        earlier = self.texts[which % len(self.texts)]
        tokens = earlier[: len(earlier) - cut % (len(earlier) + 1)] + more
        expected = self.model.pool.cached(tokens)
        if slot := self.model.pool.open(tokens, [mark]):
            assert slot.length == expected < len(tokens)
            self.open.append((slot, tokens))

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 9), more=TOKENS, fed=st.integers(1, 130), rejected=st.integers(0, 9))
    def feed(self, which, more, fed, rejected):
        slot, tokens = self.open[which % len(self.open)]
        tokens += more if slot.length + fed > len(tokens) else []
        end = min(slot.length + fed, len(tokens))
        if self.model.pool.reserve(slot, end + rejected):
            self.model.feed(slot, tokens, end, rejected)

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 9))
    def close(self, which):
        slot, tokens = self.open.pop(which % len(self.open))
        self.texts.append(tokens[: slot.length])
        self.model.pool.close(slot, tokens)

    @invariant()
    def every_window_holds_its_own_text_and_no_page_is_lost(self):
        pool, own = self.model.pool, []
        for slot, tokens in self.open:
            self.model.check(slot, tokens)
            first, pages = pool.window_pages(slot, 0)
            own += pages[len(slot.shared) - first :]
        assert sorted([*own, *pool._unused, *pool._beside.values()]) == [*range(len(self.model.cells))]


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=60, stateful_step_count=60)


def text(length, seed):
    return np.random.default_rng(seed).integers(0, 1000, length).tolist()


def test_a_long_conversation_resumes_at_each_turn_and_leaves_its_system_prompt():
    model, tokens = Cells(130, PoolSize(200 * PAGE, 1, 140)), text(500, 0)
    assert len(model.cells) == 20
    for turn in range(1, 6):
        before, tokens = len(tokens), tokens + text(1500, turn)
        assert model.read(tokens, [500]) == (before if turn > 1 else 0)
    assert model.read(tokens[:500] + text(50, 9), [500]) == 500


def test_a_text_that_parts_where_no_window_was_kept_leaves_one_there():
    model, tokens = Cells(130, PoolSize(200 * PAGE, 1, 140)), text(4000, 0)
    model.read(tokens)
    assert [model.read(tokens[:1000] + text(2000, seed)) for seed in (1, 2)] == [0, 1000]


@pytest.mark.parametrize("sequences", [1, 8])
def test_gemma_3_27b_keeps_a_quarter_of_its_key_values_at_128k(sequences):
    backend, (_, config) = CpuBackend(1), read_config(GEMMA3_27B, "")
    size = PoolSize(1 << 17, sequences, rows=512 + 64)
    whole = backend.page_bytes(config.state) * size.pages
    assert whole == 62 * 2 * 16 * 128 * 2 * (1 << 17)
    assert Footprint.of_model(backend, config, 1, 1)._replace(scratch=0).key_values(size) <= whole / 4
