"""Who holds which page of K/V. Pages that nobody holds stay on as a prefix cache until they are needed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from forerun.contracts.batch import PAGE


def pool_pages(context: int) -> int:
    """Pages for `context` cells. All sequences and the prefix cache share them."""
    return -(-context // PAGE)


@dataclass(eq=False)
class Node:
    """A page whose contents follow from its own tokens and its ancestors'. Only leaves are partly filled."""

    page: int
    tokens: tuple[int, ...]
    parent: "Node | None"
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    holders: int = 0


@dataclass(eq=False)
class Slot:
    """One sequence's pages. The first `len(shared)` are full and read-only; the rest are its own."""

    pages: list[int]
    shared: list[Node]
    length: int
    """Committed cells. A forward pass writes only beyond them, so undoing one takes no work."""


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class PagePool:
    def __init__(self, pages: int, copy_page: Callable[[int, int], None]) -> None:
        self.size = pages
        self._copy_page = copy_page
        self._free = list(reversed(range(pages)))
        self._root = Node(-1, (), None)
        self._idle: dict[Node, None] = {}  # least recently used first, and so children before parents

    @property
    def available(self) -> int:
        """Pages that no slot holds."""
        return len(self._free) + len(self._idle)

    def cached(self, tokens: Sequence[int]) -> int:
        """How many of the tokens, bar the last, have their cells in the cache."""
        shared, _, matched = self._match(tokens, len(tokens) - 1)
        return len(shared) * PAGE + matched

    def open(self, tokens: Sequence[int], marks: Collection[int] = ()) -> Slot | None:
        """A slot with room for `tokens`, holding the cached ones. None if there is no room.

        `marks` are lengths at which other texts are likely to part from this one. Pages can be cut anywhere.
        """
        return self._open(tokens, len(tokens) - 1)

    def stride(self, slot: Slot, count: int) -> int:
        """How many of its next `count` tokens the slot should be fed in one step."""
        return count

    def _match(self, tokens: Sequence[int], end: int) -> tuple[list[Node], Node, int]:
        """The full pages of the tokens below `end`; the page that has most of the rest; and how many."""
        shared: list[Node] = []
        node, start = self._root, 0
        while start + PAGE <= end and (child := node.children.get(tuple(tokens[start : start + PAGE]))):
            shared.append(child)
            node, start = child, start + PAGE
        rest = tokens[start : min(start + PAGE, end)]
        nearest = max(
            node.children.values(),
            key=lambda child: (_common(child.tokens, rest), self._is_whole(child)),
            default=self._root,
        )
        return shared, nearest, _common(nearest.tokens, rest)

    def _is_whole(self, node: Node) -> bool:
        """Whether all layers' K/V of that page is there."""
        return True

    def _open(self, tokens: Sequence[int], end: int) -> Slot | None:
        shared, nearest, matched = self._match(tokens, end)
        if pool_pages(len(tokens)) - len(shared) > self.available - sum(n.holders == 0 for n in shared):
            return None
        for held in shared:
            self._hold(held)
        slot = Slot([held.page for held in shared], shared, len(shared) * PAGE + matched)
        self.reserve(slot, len(tokens))
        if matched:
            # Reserving may have evicted that page, but nothing has written to it since.
            self._copy_page(nearest.page, slot.pages[len(shared)])
        return slot

    def reserve(self, slot: Slot, cells: int) -> bool:
        """Make room for `cells` in all, or change nothing and return False."""
        needed = pool_pages(cells) - len(slot.pages)
        if needed > self.available:
            return False
        for _ in range(needed):
            if not self._free:
                self._evict(next(iter(self._idle)))
            slot.pages.append(self._free.pop())
        return True

    def commit(self, slot: Slot, tokens: Sequence[int], length: int) -> None:
        """The first `length` cells are final, and hold `tokens`. Full pages become shareable at once."""
        slot.length = length
        for index in range(len(slot.shared), length // PAGE):
            node = self._publish(slot, index, tuple(tokens[index * PAGE : (index + 1) * PAGE]))
            self._hold(node)
            slot.shared.append(node)
            slot.pages[index] = node.page

    def close(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Leave the committed cells to the cache, and free the rest."""
        index = len(slot.shared)
        if rest := tuple(tokens[index * PAGE : slot.length]):
            leaf = self._publish(slot, index, rest)
            if not leaf.holders and not leaf.children:
                self._idle.pop(leaf, None)
                self._idle[leaf] = None
            index += 1
        self._free += reversed(slot.pages[index:])
        for node in reversed(slot.shared):
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None
        slot.pages, slot.shared, slot.length = [], [], 0

    def _publish(self, slot: Slot, index: int, tokens: tuple[int, ...]) -> Node:
        """File the slot's page under its tokens. If a page that covers them is there, keep that one."""
        parent = slot.shared[-1] if slot.shared else self._root
        for sibling in list(parent.children.values()):
            if sibling.tokens[: len(tokens)] == tokens:
                self._free.append(slot.pages[index])
                return sibling
            if tokens[: len(sibling.tokens)] == sibling.tokens:
                self._evict(sibling)
        parent.children[tokens] = Node(slot.pages[index], tokens, parent)
        return parent.children[tokens]

    def _hold(self, node: Node) -> None:
        node.holders += 1
        self._idle.pop(node, None)

    def _evict(self, node: Node) -> None:
        assert node.parent and not node.children
        del self._idle[node], node.parent.children[node.tokens]
        self._free.append(node.page)
