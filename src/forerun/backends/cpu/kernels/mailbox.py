"""Rows to and from a card, through memory that both see. Integers travel as the floats of their bits."""

from forerun.backends.cpu.calls import ReadAhead, Receive, Send
from forerun.backends.cpu.kernels.atomics import fetch_add, pause, peek
from forerun.backends.cpu.kernels.language import Pointer, helper, kernel
from forerun.backends.cpu.kernels.vectors import load, row, spread, store
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE


@kernel(Send)
def send(a: Send, task: int, _scratch: Pointer) -> None:
    parcel, x = row(a.parcel, task), row(a.x, task)
    for i in range(0, a.x.width, LANES):
        store(parcel, i, load(x, i))
    if a.last:
        fetch_add(a.flag, 1)


@kernel(Receive)
def receive(a: Receive, task: int, _scratch: Pointer) -> None:
    polls = 0
    while peek(a.flag) < a.out.length[0] and not peek(a.failed):
        pause()
        polls += 1
        if polls == a.patience:
            fetch_add(a.failed, 1)
    out, parcel = row(a.out, task), row(a.parcel, task)
    if peek(a.failed):  # what lies there may be no valid expert or token
        for i in range(0, a.out.width, LANES):
            store(out, i, spread(0))
    else:
        for i in range(0, a.out.width, LANES):
            store(out, i, load(parcel, i))


@helper
def _shares(a: ReadAhead) -> int:
    return a.shares


@kernel(ReadAhead, _shares)
def read_ahead(a: ReadAhead, task: int, scratch: Pointer) -> None:
    """One byte of each line. Their sum is stored, or the compiler would leave the loads out."""
    first, seen = task * a.weights.stream_bytes // a.shares, 0
    for start in range(first, first + a.nbytes, 16 * LINE):
        if peek(a.flag) >= a.length[0]:
            break
        for offset in range(start, min(start + 16 * LINE, first + a.nbytes), LINE):
            for stream in range(a.streams):
                seen += a.weights.data[stream * a.weights.stream_bytes + offset]
    scratch[0] = seen
