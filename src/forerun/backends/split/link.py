"""A card and the CPU in one step: one graph and one replay list, which pass rows through pinned memory.

A *message* is some tensors with the same rows. Its sender copies them into a mailbox and counts the rows in
the message's flag. Its receiver spins until the flag has them all, and copies them out. Either side gives
up after a minute or so, or as soon as the word `failed` is set, and then goes on with zeros.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from forerun.backends.common.memory import round_up
from forerun.backends.cpu import mailbox as host_side
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE
from forerun.backends.gpu import mailbox as card_side
from forerun.backends.gpu.backend import GpuBackend
from forerun.contracts.backend import Backend, Program
from forerun.contracts.errors import BackendError

_TURN = threading.Lock()
"""Models share the card's queue and the CPU's threads. Two steps that each held one would wait for ever."""

_LEADER = ThreadPoolExecutor(1, "forerun-host")
"""Runs the CPU's part, so that nothing which holds up the card's caller can keep the card waiting."""

CHECK_SECONDS = 1.0
"""After so long, the caller waits for the card rather than the CPU, and so hears of a fault on it."""


class _Mailbox(NamedTuple):
    memory: torch.Tensor
    to_host: bool


class Link:
    def __init__(self, card: Backend, host: Backend, most_messages: int) -> None:
        self.card, self.host, self.device = card, host, cast(GpuBackend, card).device
        self._lines = self.device.pinned(LINE * (1 + most_messages)).view(-1, LINE)
        """`failed`, and then the flags, a cache line each."""
        self._words = self._lines.numpy().view(np.int64)[:, 0]
        self.messages = 0

    def crossing(self, card: tuple[Any, Any], host: tuple[Any, Any]) -> "Crossing":
        return Crossing(self, *card, *host)

    def new_flag(self) -> tuple[torch.Tensor, torch.Tensor]:
        """With `failed`."""
        self.messages += 1
        return self._lines[self.messages], self._lines[0]

    def run(
        self, card: Program, host: Program, card_inputs: Sequence[Any], host_inputs: Sequence[Any]
    ) -> list[Any]:
        with _TURN:
            self._words[: self.messages + 1] = 0
            work = _LEADER.submit(self._run_host, host, host_inputs)
            try:
                card.start(card_inputs)
                wait([work], CHECK_SECONDS)
                results = card.finish()
            except BaseException:
                self._words[0] = 1
                wait([work])
                self.device.wait()
                raise
            on_host = work.result()
            if self._words[0]:
                raise BackendError(f"{self.device.card.name} and the CPU waited too long for each other")
            return [results, on_host]

    def _run_host(self, host: Program, inputs: Sequence[Any]) -> Any:
        try:
            return host(inputs)
        except BaseException:
            self._words[0] = 1
            raise


class Crossing:
    """Records the messages of tensors that have one number of rows."""

    def __init__(self, link: Link, card: Any, card_rows: Any, host: Any, host_rows: Any) -> None:
        self.link, self.card, self.host = link, card, host
        """`card` and `host` are the two devices' `Ops`."""
        self._card_length, self._host_length = card_rows.length, host_rows.length
        self._unread: list[_Mailbox] = []
        self._free: list[_Mailbox] = []
        self._shared: dict[int, tuple[Any, Any]] = {}

    def to_host(self, *tensors: Any, upcoming: Any = None) -> list[Any]:
        """While it waits, the CPU starts to read its `upcoming` matrix."""
        parcels, (flag, failed) = self._parcels(tensors, to_host=True), self.link.new_flag()
        card_side.send(self.card, self.link.device, tensors, parcels, flag, self._card_length)
        kinds = [(x.width, np.float32 if x.dtype == torch.float32 else np.int32, x.flat) for x in tensors]
        arrays = [parcel.numpy() for parcel in parcels]
        if upcoming:
            threads = cast(Any, self.link.host).threads
            host_side.read_ahead(self.host, upcoming, threads, flag.numpy(), self._host_length)
        return host_side.receive(self.host, kinds, arrays, flag.numpy(), failed.numpy(), self._host_length)

    def to_card(self, *tensors: Any) -> list[Any]:
        parcels, (flag, failed) = self._parcels(tensors, to_host=False), self.link.new_flag()
        host_side.send(self.host, tensors, [parcel.numpy() for parcel in parcels], flag.numpy())
        kinds = [(x.width, torch.float32 if x.dtype == np.float32 else torch.int32, x.flat) for x in tensors]
        return card_side.receive(self.card, kinds, parcels, flag, failed, self._card_length)

    def shared_rows(self, width: int) -> tuple[Any, Any]:
        """The same float rows, as the card's tensor and the CPU's. A message must say when they are ready.

        They are the same each time, so their reader must be done before it sends anything else.
        """
        if width not in self._shared:
            memory = self.link.device.pinned(4 * max(self._card_length.capacity, 1) * width)
            on_card = card_side.rows_in(memory, width, self._card_length)
            self._shared[width] = on_card, host_side.rows_in(memory.numpy(), width, self._host_length)
        return self._shared[width]

    def _parcels(self, tensors: Sequence[Any], to_host: bool) -> list[torch.Tensor]:
        """`[rows, bytes]` for each. A message shows that its sender has read all that it was sent before."""
        self._free += [box for box in self._unread if box.to_host != to_host]
        self._unread = [box for box in self._unread if box.to_host == to_host]
        rows = max(self._card_length.capacity, 1)
        sizes = [4 * rows * round_up(x.width, LANES) for x in tensors]
        fitting = (
            n for n, box in enumerate(self._free) if box.to_host == to_host and len(box.memory) >= sum(sizes)
        )
        index = next(fitting, None)
        box = (
            _Mailbox(self.link.device.pinned(sum(sizes)), to_host) if index is None else self._free.pop(index)
        )
        self._unread.append(box)
        return [part.view(rows, -1) for part in box.memory[: sum(sizes)].split(sizes)]
