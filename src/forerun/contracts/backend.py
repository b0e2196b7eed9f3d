"""What the engine asks of a device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import Matrix, Tensor
from forerun.contracts.errors import BackendError
from forerun.contracts.ops import Bank, Buffer, Ops
from forerun.contracts.profile import Watch
from forerun.contracts.progress import Progress
from forerun.contracts.state import NO_RECURRENCE, Recurrence, State, StateSpec

if TYPE_CHECKING:
    from forerun.weights.stored import StoredTensor


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """All that callers may know of how backends differ. Every backend has every one of `Ops`."""

    weight_types: frozenset[str]
    """By GGUF's names."""
    own_memory: bool = False
    """Its memory is not the host's."""
    asynchronous: bool = False
    """The host is free between a program's `start` and `finish`."""
    prefill_rows: int = 128
    """Enough rows in a step for reading the weights to be a small part of it."""
    trees: bool = False
    """Its attention and recurrent layers take `Rows.paths`."""
    loop: bool = False
    """It has `LoopOps`, and its programs are `LoopProgram`s. That is of use only if it is `asynchronous`."""
    untested: str | None = None
    """Set where the tests have never run its kernels: the device and compiler, then lines of detail."""

    @property
    def runs_ahead(self) -> bool:
        return self.loop and self.asynchronous

    def lacking(self, weights: Iterable["StoredTensor"]) -> list[str]:
        """The types among these weights that it cannot multiply."""
        return sorted({tensor.kind for tensor in weights} - self.weight_types)


class StepSize(NamedTuple):
    """The most that a step holds."""

    rows: int
    draws: int
    vocabulary: int
    queries: int
    """The width of paged attention's queries, or 0."""
    experts: int = 1
    """Used by each row."""


class Program(Protocol):
    """A compiled step: host arrays in, host arrays out. The results are valid until its next start.

    What need not cross to the host goes through a `Backend.buffer`.
    """

    def start(self, inputs: Any) -> None:
        """An `asynchronous` backend only queues the work. `finish` must come before the next start."""

    def finish(self) -> Any:
        """Wait for the results."""

    def __call__(self, inputs: Any) -> Any:
        """Both at once."""


class LoopProgram(Program, Protocol):
    """Two calls may be under way. `finish` waits for the older, whose results last until the next start."""

    seconds: float
    """The device's time for the call that was last finished."""

    def start(self, inputs: Any, times: int = 1) -> None:
        """Run the step so many times on end."""


class Backend(Protocol):
    """Owns a device's memory and runs steps on it."""

    name: str

    @property
    def capabilities(self) -> Capabilities: ...

    def describe(self) -> str:
        """The device and how it is used, in a few words."""

    def matrix(self, *parts: "StoredTensor") -> Matrix:
        """Declare `[out, in]` weights that share an input. Nothing is read before `load`."""

    def table(self, tensor: "StoredTensor") -> Matrix:
        """As `matrix`, but only for `Ops.embed`, so it may be kept in a cheaper place."""

    def bank(self, gate: "StoredTensor", up: "StoredTensor", down: "StoredTensor") -> Bank:
        """Declare experts' weights, each `[experts, out, in]`. Otherwise like `matrix`."""

    def buffer(self, rows: int, width: int) -> Buffer:
        """Zeros at first. Any of this backend's programs may read and write it."""

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Tensor:
        """A vector or a table, copied to the device."""

    def weight_bytes(self) -> int:
        """The memory that all the matrices declared so far take once loaded."""

    def page_bytes(self, spec: StateSpec) -> int:
        """The memory that one page of `spec` takes."""

    def recurrent_bytes(self, spec: StateSpec, recurrence: Recurrence) -> int:
        """The memory that the states and logs of `spec`'s recurrent layers take."""

    def scratch_bytes(self, step: StepSize) -> int:
        """A bound on what one step over the matrices declared so far needs for its own results."""

    def available_bytes(self) -> int:
        """The device's free memory."""

    def load(self, progress: Progress | None = None) -> None:
        """Read the matrices declared since the last call, and get ready to run steps on them."""

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> State: ...

    def compile(self, step: Callable[[Ops, Any], Any], largest: Any) -> Program:
        """Turn `step(ops, inputs)` into a program.

        Inputs and results are arrays in nested tuples (named or not). `largest` has each input at its
        greatest length; a call may pass any shorter one, down to no rows. `step` may be run just once, to
        record it, so it must not depend on anything that changes.
        """

    def probes(self, nbytes: int) -> Sequence[Callable[[], object]]:
        """Calls that each read one new buffer of whole MiB once, in the ways that may be the fastest."""

    def profile(self, watch: Watch | None) -> None:
        """Have each call of its programs end with a call of `watch`; None stops that, and what it costs.

        Profiling changes no result. The ops' times add up to the device's, near enough.
        """

    def close(self) -> None:
        """Stop the backend's threads. Its programs may not be called afterwards."""


def require(backend: Backend, weights: Iterable["StoredTensor"]) -> None:
    if missing := backend.capabilities.lacking(weights):
        raise BackendError(
            f"the {backend.name} backend does not support {', '.join(missing)} weights; use --backend cpu"
        )
