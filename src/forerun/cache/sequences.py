"""A model's state on a backend, with the pool that says who holds which part of it."""

from forerun.cache.pages import PagePool, Slot
from forerun.cache.recurrent import RecurrentPool
from forerun.cache.windows import PoolSize, WindowPool, longest_window, window_of
from forerun.contracts.backend import Backend
from forerun.contracts.batch import PAGE, Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.policy import Rollback
from forerun.contracts.state import Pooled, Recurrent, Ring, StateSpec


class SequenceCache:
    """A page holds the model's K/V, and then the drafters'. Windowed layers may have pages of their own."""

    def __init__(
        self, backend: Backend, model: StateSpec, drafters: StateSpec, size: PoolSize, rollback: Rollback
    ) -> None:
        recurrent = any(isinstance(layer, Recurrent | Ring) for layer in (*model, *drafters))
        self.rollback = rollback if recurrent else None
        """None for a model whose state is all in pages."""
        latent = any(isinstance(layer, Ring | Pooled) for layer in (*model, *drafters))
        self.takes_trees = backend.capabilities.trees and not latent
        """Whether rows may have `paths`. Rings and pooled rows hold only chains."""
        window = 0 if recurrent else longest_window(model)
        apart = [size.window_pages(window) < size.pages and window_of(layer) > 0 for layer in model]
        whole = tuple(layer for layer, is_apart in zip(model, apart, strict=True) if not is_apart)
        self.state = backend.state((*whole, *drafters), size.pages, rollback.storage(size.sequences))
        self.pool: PagePool

        caches = windowed = iter(self.state.caches)
        if any(apart):
            self._windowed = backend.state(tuple(filter(window_of, model)), size.window_pages(window))
            self._whole_bytes, windowed = backend.page_bytes((*whole, *drafters)), iter(self._windowed.caches)
            self.pool = WindowPool(size, window, self.state.copy_page, self._windowed.copy_page)
        elif recurrent:
            self.pool = RecurrentPool(size.pages, self.state.copy_page, size.sequences, rollback)
        else:
            self.pool = PagePool(size.pages, self.state.copy_page)
        self.model_caches = [next(windowed if is_apart else caches) for is_apart in apart]
        self.drafter_caches = [*caches]

    def keep_path(self, ops: Ops, rows: Rows[Tensor], ends: Tensor) -> None:
        """`Ops.keep_path` for all layers. It must run before the accepted cells are committed or read."""
        ops.keep_path(self.state, rows, ends)
        if isinstance(self.pool, WindowPool):
            ops.keep_path(self._windowed, rows.for_window(), ends)

    def read_page(self, slot: Slot, index: int) -> bytes | None:
        """All layers' part of the slot's page `index`. None if the windowed layers' has gone."""
        data = self.state.read_page(slot.pages[index])
        if not isinstance(self.pool, WindowPool):
            return data
        page = self.pool.window_page(slot, index)
        return None if page is None else data + self._windowed.read_page(page)

    def write_page(self, slot: Slot, index: int, data: bytes) -> None:
        """Fill a page of the slot's own. With a window, it must be the next after the committed ones."""
        if isinstance(self.pool, WindowPool):
            first, pages = self.pool.window_pages(slot, (index + 1) * PAGE)
            self._windowed.write_page(pages[index - first], data[self._whole_bytes :])
            data = data[: self._whole_bytes]
        self.state.write_page(slot.pages[index], data)
