"""Rows to and from the CPU, through pinned memory. Each program takes whole rows, in turn with the others."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, await_inputs

THREADS = tl.constexpr(128)


class Parcel(NamedTuple):
    """One tensor's rows, on the card and in the mailbox."""

    own: Pointer
    stride: int
    pinned: Pointer
    pinned_stride: int
    width: Fixed
    piece: Fixed


@triton.jit
def _publish(word: Pointer, PTX: tl.constexpr) -> None:
    """All that this program has written or seen reaches the host before what it writes next."""
    tl.debug_barrier()
    if PTX:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    else:
        tl.atomic_add(word, 0, sem="acq_rel", scope="sys")


@triton.jit
def _write(parcel: Parcel, row: tl.tensor) -> None:
    for start in range(0, parcel.width, parcel.piece):
        columns = start + tl.arange(0, parcel.piece)
        values = tl.load(parcel.own + row * parcel.stride + columns, columns < parcel.width)
        tl.store(parcel.pinned + row * parcel.pinned_stride + columns, values, columns < parcel.width)


@triton.jit
def _read(parcel: Parcel, row: tl.tensor, arrived: tl.tensor) -> None:
    for start in range(0, parcel.width, parcel.piece):
        columns = start + tl.arange(0, parcel.piece)
        inside = columns < parcel.width
        values = tl.load(parcel.pinned + row * parcel.pinned_stride + columns, inside, volatile=True)
        tl.store(parcel.own + row * parcel.stride + columns, tl.where(arrived, values, 0), inside)


@triton.jit
def send(
    parcels: tl.tuple,
    flag: Pointer,
    finished: Pointer,
    length: Pointer,
    PARCELS: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The last program to finish raises the flag. `finished` counts them, and is left at zero."""
    count, programs = tl.load(length), tl.num_programs(0)
    await_inputs(CHAINED)
    for row in range(tl.program_id(0), count, programs):
        for index in tl.static_range(PARCELS):
            _write(parcels[index], row)
    _publish(finished, PTX)
    if programs == 1:
        tl.store(flag, count.to(tl.int64))
    elif tl.atomic_add(finished, 1) == programs - 1:
        tl.store(finished, 0)
        _publish(finished, PTX)
        tl.store(flag, count.to(tl.int64))


@triton.jit
def receive(
    parcels: tl.tuple,
    flag: Pointer,
    failed: Pointer,
    length: Pointer,
    PARCELS: tl.constexpr,
    PATIENCE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each warp polls for itself, so any thread that gives up sets `failed`."""
    count = tl.load(length)
    await_inputs(CHAINED)
    if tl.program_id(0) < count:
        polls = 0
        arrived = tl.load(flag, volatile=True) >= count
        while ~arrived & (polls < PATIENCE):
            arrived = tl.load(flag, volatile=True) >= count
            polls = tl.where(tl.load(failed, volatile=True) != 0, PATIENCE, polls + 1)
        tl.store(failed + tl.zeros((THREADS,), tl.int32), 1, ~arrived)
        for row in range(tl.program_id(0), count, tl.num_programs(0)):
            for index in tl.static_range(PARCELS):
                _read(parcels[index], row, arrived)
