"""Pages for a model some of whose layers see only a window: those layers keep little more than that.

Their K/V lies in a second, smaller pool. A page of the prefix tree has a *window page* beside it for as long
as a sequence's window covers it, and then until the room is needed. So a cached prefix can be resumed only
where the whole window before it is still there. The windows at texts' ends and marks go last.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.cache.pages import Node, PagePool, Slot, pool_pages
from forerun.contracts.batch import PAGE
from forerun.contracts.state import KeyValues, LayerState, Recurrent, Ring, StateSpec

SPARE_WINDOWS = 3
"""For the prefix cache, even while every sequence runs: a system prompt's, a last turn's, and its reply's."""


def window_of(layer: LayerState) -> int:
    return layer.window if isinstance(layer, KeyValues) else 0


def longest_window(spec: StateSpec) -> int:
    """0 if no layer can drop its pages. Recurrent state is resumed from snapshots, which hold no window."""
    recurrent = any(isinstance(layer, Recurrent | Ring) for layer in spec)
    return 0 if recurrent else max(map(window_of, spec), default=0)


class PoolSize(NamedTuple):
    tokens: int
    sequences: int
    rows: int
    """The most in a step."""

    @property
    def pages(self) -> int:
        return pool_pages(self.tokens)

    def window_pages(self, window: int) -> int:
        """So many that no step ever lacks one. If that is all the pages, the layers share the one pool."""
        spanned = pool_pages(window) + 1
        needed = self.sequences * (spanned + 1) + pool_pages(self.rows) + SPARE_WINDOWS * spanned
        return min(needed, self.pages) if window else self.pages


@dataclass
class _Window:
    """One slot's window pages. Those beside its shared pages are shared too, and the rest are its own."""

    first: int
    """The index, among the slot's pages, of the first that has one."""
    pages: list[int]
    marked: set[int]
    """The indices that resuming at one of the slot's marks would need."""


class WindowPool(PagePool):
    def __init__(
        self,
        size: PoolSize,
        window: int,
        copy_page: Callable[[int, int], None],
        copy_window_page: Callable[[int, int], None],
    ) -> None:
        super().__init__(size.pages, copy_page)
        self._window, self._sequences, self._copy_window_page = window, size.sequences, copy_window_page
        self._unused = list(reversed(range(size.window_pages(window))))
        self._beside: dict[Node, int] = {}
        self._holders: Counter[Node] = Counter()
        # Nodes whose window page nobody holds, least recently used first. The passed ones go before the kept.
        self._passed: dict[Node, None] = {}
        self._kept: dict[Node, None] = {}
        self._windows: dict[Slot, _Window] = {}

    def cached(self, tokens: Sequence[int]) -> int:
        return self._resumable(*self._match(tokens, len(tokens) - 1))

    def open(self, tokens: Sequence[int], marks: Collection[int] = ()) -> Slot | None:
        """Windows are kept at the `marks`, and where the text parts from one that was seen before."""
        if len(self._windows) == self._sequences:
            return None
        path, nearest, matched = self._match(tokens, len(tokens) - 1)
        length, source = self._resumable(path, nearest, matched), self._beside.get(nearest)
        slot = self._open(tokens, length)
        if slot is None:
            return None
        parting = len(path) * PAGE + matched
        marked = {index for mark in (*marks, parting) for index in range(self._first(mark), pool_pages(mark))}
        for index in sorted(marked):
            if index < len(path) and path[index] in self._beside and not self._holders[path[index]]:
                self._set_aside(path[index], self._kept)
        first = self._first(length)
        self._windows[slot] = _Window(first, [*map(self._hold_beside, slot.shared[first:])], marked)
        if length % PAGE:
            assert source is not None  # making room may have freed it, but nothing has written to it since
            self._copy_window_page(source, self.window_pages(slot, length)[1][-1])
        return slot

    def window_pages(self, slot: Slot, cells: int) -> tuple[int, list[int]]:
        """Make room for `cells` in all. Returns the index of the slot's first window page, and the pages."""
        window = self._windows[slot]
        while window.first + len(window.pages) < pool_pages(cells):
            if not self._unused:
                self._drop_beside(next(iter(self._passed or self._kept)))
            window.pages.append(self._unused.pop())
        return window.first, window.pages

    def window_page(self, slot: Slot, index: int) -> int | None:
        """The one beside the slot's page `index`, if it is still there."""
        window = self._windows[slot]
        return (
            window.pages[index - window.first]
            if index >= window.first
            else self._beside.get(slot.shared[index])
        )

    def commit(self, slot: Slot, tokens: Sequence[int], length: int) -> None:
        window, published = self._windows[slot], len(slot.shared)
        super().commit(slot, tokens, length)
        for index in range(published, len(slot.shared)):
            self._offer(slot.shared[index], window.pages[index - window.first])
            window.pages[index - window.first] = self._hold_beside(slot.shared[index])
        while window.first < self._first(length):
            self._release(
                slot.shared[window.first], self._kept if window.first in window.marked else self._passed
            )
            window.first, window.pages = window.first + 1, window.pages[1:]

    def close(self, slot: Slot, tokens: Sequence[int]) -> None:
        window, shared = self._windows.pop(slot), slot.shared
        own, rest = (
            window.pages[len(shared) - window.first :],
            tuple(tokens[len(shared) * PAGE : slot.length]),
        )
        for node in shared[window.first :]:
            self._release(node, self._kept)
        super().close(slot, tokens)
        if rest and (leaf := (shared[-1] if shared else self._root).children.get(rest)):
            self._offer(leaf, own.pop(0))
            self._set_aside(leaf, self._kept)
        self._unused += own

    def _is_whole(self, node: Node) -> bool:
        return node in self._beside

    def _first(self, length: int) -> int:
        """The index of the first page that the row after `length` cells attends to."""
        return max(0, length + 1 - self._window) // PAGE

    def _resumable(self, path: list[Node], nearest: Node, matched: int) -> int:
        """The greatest length, within what `_match` found, whose window is all there."""
        best, run_start, most = 0, 0, len(path) * PAGE + matched
        for index, node in enumerate([*path, nearest] if matched else path):
            length = min((index + 1) * PAGE, most)
            if not self._is_whole(node):
                run_start = index + 1
            elif run_start <= self._first(length):
                best = length
        return best

    def _offer(self, node: Node, page: int) -> None:
        """If the node has a window page already, that one has the same contents."""
        if self._beside.setdefault(node, page) != page:
            self._unused.append(page)

    def _hold_beside(self, node: Node) -> int:
        self._holders[node] += 1
        self._set_aside(node, None)
        return self._beside[node]

    def _release(self, node: Node, queue: dict[Node, None]) -> None:
        self._holders[node] -= 1
        if not self._holders[node]:
            del self._holders[node]
            self._set_aside(node, queue)

    def _set_aside(self, node: Node, queue: dict[Node, None] | None) -> None:
        """Put the node last in this queue, and in no other."""
        self._passed.pop(node, None)
        self._kept.pop(node, None)
        if queue is not None:
            queue[node] = None

    def _drop_beside(self, node: Node) -> None:
        self._set_aside(node, None)
        self._unused.append(self._beside.pop(node))

    def _evict(self, node: Node) -> None:
        if node in self._beside:
            self._drop_beside(node)
        super()._evict(node)
