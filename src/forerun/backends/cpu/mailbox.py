"""The CPU's end of the messages that `backends/split/link.py` describes."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.backends.cpu import calls
from forerun.backends.cpu.memory import Buffer, Place
from forerun.backends.cpu.recorder import Phase, Recorder
from forerun.backends.cpu.tensor import Length, Tensor
from forerun.backends.cpu.weights import PackedMatrix
from forerun.weights.quant import Bytes

PATIENCE = 1 << 32
"""Polls before a wait fails. Each takes some tens of nanoseconds."""

READ_AHEAD_BYTES = 5 << 18
"""For each thread: what a core's second-level cache can keep."""


def _place(memory: Bytes) -> Place:
    return Place(Buffer(memory.nbytes, memory.reshape(-1)))


def rows_in(pinned: Bytes, width: int, length: Length) -> Tensor:
    return Tensor(_place(pinned), width, width, length)


def _view(parcel: Bytes, like: Tensor) -> calls.Floats:
    return calls.View(_place(parcel), parcel.shape[1] // 4, like.width, like.length.place)


def send(ops: Recorder, tensors: Sequence[Tensor], parcels: Sequence[Bytes], flag: Bytes) -> None:
    for number, (x, parcel) in enumerate(zip(tensors, parcels, strict=True), 1):
        arguments = calls.Send(_view(parcel, x), x.view, _place(flag), int(number == len(tensors)))
        ops._rowwise("mailbox.send", x.length, arguments)


def read_ahead(ops: Recorder, matrix: PackedMatrix, threads: int, flag: Bytes, length: Length) -> None:
    """Until a message has come, each thread fetches the start of its share of the matrix into its cache."""
    slab = matrix.slabs[0]
    streams = slab.layout.streams
    nbytes = min(READ_AHEAD_BYTES // streams, slab.weights.stream_bytes // threads)
    arguments = calls.ReadAhead(slab.weights, streams, nbytes, threads, _place(flag), length.place)
    ops._need_scratch(1)
    ops._alone("mailbox.read_ahead", arguments)


def receive(
    ops: Recorder,
    kinds: Sequence[tuple[int, type, bool]],
    parcels: Sequence[Bytes],
    flag: Bytes,
    failed: Bytes,
    length: Length,
) -> list[Tensor]:
    """`kinds` has each tensor's width and type, and whether it is flat.

    The wait has a phase to itself, or a row could wait for the card while the card waits for a later row.
    """
    tensors = [replace(Tensor.new(length, width, dtype), flat=flat) for width, dtype, flat in kinds]
    ops.phases.append(Phase([], length))
    for out, parcel in zip(tensors, parcels, strict=True):
        arguments = calls.Receive(out.view, _view(parcel, out), _place(flag), _place(failed), PATIENCE)
        ops._rowwise("mailbox.receive", length, arguments)
    ops.phases.append(Phase([], length))
    return tensors
