"""The card's end of the messages that `backends/split/link.py` describes."""

from collections.abc import Sequence

import torch

from forerun.backends.common.memory import power_of_two
from forerun.backends.gpu.device import Device
from forerun.backends.gpu.kernels import mailbox
from forerun.backends.gpu.kernels.common import Read, fixed_all
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.recorder import Recorder
from forerun.backends.gpu.tensor import Length, Tensor

PATIENCE = 1 << 27
"""Polls before a wait fails. Each crosses the bus, which takes about a microsecond."""

MOST_PROGRAMS = 32
PIECE = 4096


def rows_in(pinned: torch.Tensor, width: int, length: Length) -> Tensor:
    return Tensor(Read(Place.of(pinned, torch.float32), width), length, width)


def _parcel(x: Tensor, pinned: torch.Tensor) -> mailbox.Parcel:
    sizes = fixed_all(x.width, min(power_of_two(x.width), PIECE))
    return mailbox.Parcel(x.node.at, x.node.stride, Place.of(pinned, x.dtype), pinned.shape[1] // 4, *sizes)


def send(
    ops: Recorder,
    device: Device,
    tensors: Sequence[Tensor],
    pinned: Sequence[torch.Tensor],
    flag: torch.Tensor,
    length: Length,
) -> None:
    parcels = tuple(_parcel(ops.schedule.stored(x), own) for x, own in zip(tensors, pinned, strict=True))
    arguments = parcels, Place.of(flag, torch.int64), Place.of(device.zeros(256), torch.int32), length.place
    options = {"PARCELS": len(parcels), "PTX": device.tuning.ptx}
    ops.schedule.launch(mailbox.send, arguments, length, lambda rows: ((min(rows, MOST_PROGRAMS),), options))


def receive(
    ops: Recorder,
    kinds: Sequence[tuple[int, torch.dtype, bool]],
    pinned: Sequence[torch.Tensor],
    flag: torch.Tensor,
    failed: torch.Tensor,
    length: Length,
) -> list[Tensor]:
    """`kinds` has each tensor's width and type, and whether it is flat."""
    tensors = [Tensor.new(length, *kind) for kind in kinds]
    parcels = tuple(map(_parcel, tensors, pinned))
    arguments = parcels, Place.of(flag, torch.int64), Place.of(failed, torch.int64), length.place
    options = {"PARCELS": len(parcels), "PATIENCE": PATIENCE, "num_warps": 4}
    ops.schedule.launch(
        mailbox.receive, arguments, length, lambda rows: ((min(rows, MOST_PROGRAMS),), options)
    )
    return tensors
