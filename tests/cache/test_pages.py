"""The page pool against a model of its contents: each cell holds a hash of its whole prefix."""

from itertools import accumulate

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from forerun.cache.pages import PagePool
from forerun.contracts.batch import PAGE

PAGES = 7
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 31, 32, 63, 64])), min_size=1, max_size=4)
TOKENS = RUNS.map(lambda runs: [token for token, count in runs for _ in range(count)])


def contents(tokens):
    return list(accumulate([0, *tokens], lambda before, token: hash((before, token))))[1:]


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cells = [[None] * PAGE for _ in range(PAGES)]
        self.pool = PagePool(PAGES, self.copy)
        self.open = []

    def copy(self, source, target):
        self.cells[target] = self.cells[source].copy()

    @rule(tokens=TOKENS)
    def start(self, tokens):
        available = self.pool.available
        if slot := self.pool.open(tokens):
            assert slot.length < len(tokens) <= len(slot.pages) * PAGE
            self.open.append((slot, tokens))
        else:
            assert self.pool.available == available < -(-len(tokens) // PAGE)

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 9), more=TOKENS, fed=st.integers(1, 130), rejected=st.integers(0, 9))
    def feed(self, which, more, fed, rejected):
        slot, tokens = self.open[which % len(self.open)]
        tokens += more if slot.length + fed > len(tokens) else []
        end, pages = min(slot.length + fed, len(tokens)), slot.pages.copy()
        if not self.pool.reserve(slot, end + rejected):
            assert slot.pages == pages
            return
        written = contents(tokens[:end]) + ["rejected"] * rejected
        for cell in range(slot.length, len(written)):
            self.cells[slot.pages[cell // PAGE]][cell % PAGE] = written[cell]
        self.pool.commit(slot, tokens, end)

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 9), again=st.booleans())
    def close(self, which, again):
        slot, tokens = self.open.pop(which % len(self.open))
        kept = tokens[: slot.length]
        self.pool.close(slot, tokens)
        if again and (slot := self.pool.open([*kept, 0])):
            assert slot.length == len(kept)
            self.open.append((slot, [*kept, 0]))

    @invariant()
    def committed_cells_are_right(self):
        for slot, tokens in self.open:
            held = [value for page in slot.pages for value in self.cells[page]]
            assert held[: slot.length] == contents(tokens[: slot.length])

    @invariant()
    def no_page_is_lost_or_written_by_two(self):
        shared = {page for slot, _ in self.open for page in slot.pages[: len(slot.shared)]}
        own = [page for slot, _ in self.open for page in slot.pages[len(slot.shared) :]]
        assert len(shared) + len(own) == len(shared | set(own)) == PAGES - self.pool.available

    def teardown(self):
        for slot, tokens in self.open:
            self.pool.close(slot, tokens)
        assert sorted(self.pool.open([2] * PAGES * PAGE).pages) == list(range(PAGES))


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=120, stateful_step_count=40)


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pool = PagePool(5, lambda source, target: None)

    def use(tokens):
        slot = pool.open(tokens)
        cached = slot.length
        pool.commit(slot, tokens, len(tokens))
        pool.close(slot, tokens)
        return cached

    first, second = [1] * 2 * PAGE, [2] * 2 * PAGE
    assert [use(first), use(second), use(first)] == [0, 0, 2 * PAGE - 1]
    use([3] * 2 * PAGE)
    assert use([*second[:PAGE], 9]) == PAGE
