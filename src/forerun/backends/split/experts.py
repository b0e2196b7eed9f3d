"""How a card's layer gets the result of experts whose weights are on the CPU."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun.backends.common import pytree
from forerun.contracts.backend import Backend
from forerun.contracts.batch import Matrix
from forerun.contracts.ops import NO_AFFINES, SILU, Activation, Affine, Bank, Choice, Ops

if TYPE_CHECKING:
    from forerun.backends.split.link import Crossing

FEW_ROWS, FEW_DENSE_ROWS = 128, 48
"""Up to so many, the CPU is done with its weights sooner than the bus could carry them all."""


class Dense(NamedTuple):
    """A dense feed-forward network. It counts as a bank of one expert, for which no choice is made."""

    inputs: Matrix
    down: Matrix

    def run(self, ops: Ops, x: Any, activation: Activation) -> Any:
        gate, up = ops.linears(x, self.inputs)
        return ops.linears(ops.glu(gate, up, activation), self.down)[0]


def affines_on(backend: Backend, affines: Sequence[Affine]) -> Any:
    """They hold `trace.Constant`s, and the result holds that backend's copies."""
    return pytree.apply(lambda table: None if table is None else table.on(backend), affines)


class HostExperts:
    """The rows go to the CPU, and their sums come back. A subclass must give the same bits.

    There is one for each card.
    """

    few_rows: int | None = None
    """If set, a step that may have more rows is compiled twice: for up to so many, and for `many`."""

    def load(self, banks: Sequence[Bank]) -> None:
        """Called once the CPU has loaded these, which are in their layers' order."""

    def record(
        self,
        crossing: "Crossing",
        x: Any,
        bank: Bank,
        choice: Choice[Any] | None,
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
        *,
        many: bool,
    ) -> Callable[[], Any]:
        """Start `Ops.experts`. The result records the rest, and gives the card's tensor.

        `x` and `choice` are the card's, `bank` is the CPU's, and `affines` hold `trace.Constant`s.
        """
        if choice is None:
            result = bank.run(crossing.host, *crossing.to_host(x, upcoming=bank.inputs), activation)
            return lambda: crossing.to_card(result)[0]
        x, *chosen = crossing.to_host(x, *choice)
        affines = affines_on(crossing.link.host, affines)
        summed = crossing.host.experts(x, bank, Choice(*chosen), activation, affines)
        return lambda: crossing.to_card(summed)[0]

    def stepped(self) -> None:
        """Called after each step."""

    def close(self) -> None:
        """Called before the devices close."""
