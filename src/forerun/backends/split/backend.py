"""`Backend` over several others. Models, drafters and the engine see one device."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.common.host import BlockingProgram
from forerun.backends.split.experts import Dense, HostExperts
from forerun.backends.split.placement import Site
from forerun.backends.split.program import SplitProgram
from forerun.backends.split.stages import cut, is_remote_experts
from forerun.backends.split.state import Resident, SplitState, by_device
from forerun.backends.split.trace import Constant, Trace
from forerun.contracts.backend import Backend, Capabilities, Program, StepSize
from forerun.contracts.ops import Ops
from forerun.contracts.profile import OpCost, Timing, Watch
from forerun.contracts.progress import Progress
from forerun.contracts.state import NO_RECURRENCE, Recurrence, State, StateSpec
from forerun.weights.stored import StoredTensor

_WAITS = ("receive", "read_ahead")


def shared_capabilities(backends: Sequence[Backend]) -> Capabilities:
    """What all of them can do. The host takes part in each step, so it is never free during one."""
    each = [backend.capabilities for backend in backends]
    switches = [field.name for field in fields(Capabilities) if field.type is bool]
    common: dict[str, Any] = {name: all(getattr(own, name) for own in each) for name in switches}
    common |= {"own_memory": each[0].own_memory, "asynchronous": False, "loop": False}
    return replace(each[0], weight_types=frozenset.intersection(*(c.weight_types for c in each)), **common)


class SplitBackend:
    def __init__(
        self,
        backends: Sequence[Backend],
        sites: Mapping[str, Site],
        description: str = "",
        experts: Sequence[HostExperts] = (),
    ) -> None:
        """`sites` is by the tensors' origins. Others go to the first backend, as do buffers.

        `experts` has one for each card. Each layer of a state names its own device.
        """
        self.backends, self._sites, self._description = backends, sites, description
        self.name, self.capabilities = backends[0].name, shared_capabilities(backends)
        self.experts = experts or [HostExperts() for _ in backends]
        self._unloaded: list[Resident] = []
        self._last: Resident | None = None
        """The matrix that was declared last. A network's down follows its gate and up."""
        self._watch: Watch | None = None
        self._costs: list[OpCost] = []

    def describe(self) -> str:
        return self._description or " + ".join(backend.describe() for backend in self.backends)

    def _site(self, tensor: StoredTensor) -> Site:
        """A tensor that was cut from another goes with it."""
        origin = tensor.origin
        while origin and origin not in self._sites:
            origin = origin.rpartition("|")[0]
        return self._sites.get(origin, Site())

    def matrix(self, *parts: StoredTensor) -> Resident:
        device, home = self._site(parts[0])
        last, matrix = self._last, Resident(self.backends[device].matrix(*parts), device, home, len(parts))
        if (
            device != home
            and last
            and (last.device, last.home, last.parts, len(parts)) == (device, home, 2, 1)
        ):
            self._unloaded.append(Resident(Dense(last.handle, matrix.handle), device, home))
        self._last = matrix
        return matrix

    def table(self, tensor: StoredTensor) -> Resident:
        device, home = self._site(tensor)
        return Resident(self.backends[device].table(tensor), device, home)

    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> Resident:
        device, home = self._site(down)
        bank = Resident(self.backends[device].bank(gate, up, down), device, home)
        self._unloaded += [bank] * (device != home)
        return bank

    def buffer(self, *arguments: Any, **named: Any) -> Resident:
        return Resident(self.backends[0].buffer(*arguments, **named), 0, 0)

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Constant:
        return Constant(values)

    def weight_bytes(self) -> int:
        """This and the other sizes are of all devices together."""
        return sum(backend.weight_bytes() for backend in self.backends)

    def page_bytes(self, spec: StateSpec) -> int:
        return sum(self.backends[n].page_bytes(layers) for n, layers in by_device(spec).items())

    def recurrent_bytes(self, spec: StateSpec, recurrence: Recurrence) -> int:
        return sum(self.backends[n].recurrent_bytes(own, recurrence) for n, own in by_device(spec).items())

    def scratch_bytes(self, step: StepSize) -> int:
        return sum(backend.scratch_bytes(step) for backend in self.backends if backend.weight_bytes())

    def available_bytes(self) -> int:
        return sum(backend.available_bytes() for backend in self.backends)

    def load(self, progress: Progress | None = None) -> None:
        for backend in self.backends:
            backend.load(progress)
        for home in sorted({bank.home for bank in self._unloaded}):
            self.experts[home].load([bank.handle for bank in self._unloaded if bank.home == home])
        self._unloaded = []

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> State:
        return SplitState(self.backends, spec, pages, recurrence)

    def _linked(self, card: int, host: int) -> bool:
        return self.backends[card].name in ("cuda", "rocm") and self.backends[host].name == "cpu"

    def compile(self, step: Callable[[Ops, Any], Any], largest: Any) -> Program:
        trace, arrays = Trace(step, largest), pytree.leaves(largest)
        stages = cut(trace, self._linked)

        def form(inputs: Sequence[Any], many: bool) -> SplitProgram:
            def experts(crossing: Any, *arguments: Any, **named: Any) -> Callable[[], Any]:
                own = self.experts[self.backends.index(crossing.link.card)]
                return own.record(crossing, *arguments, **named, many=many)

            return SplitProgram(trace, stages, self.backends, inputs, experts)

        capacities = dict(zip(trace.inputs, map(len, arrays), strict=True))
        rows = [capacities[node.results.rows] for node in trace.nodes if is_remote_experts(node)]
        few = self.experts[0].few_rows
        if few is None or max(rows, default=0) <= few:
            return BlockingProgram(partial(self._run, [form(arrays, many=False)]))
        short = [array[:few] if len(array) == max(rows) else array for array in arrays]
        longer = form(arrays, many=True)  # first, so that the other shares its scratch memory
        return BlockingProgram(partial(self._run, [form(short, many=False), longer]))

    def _run(self, forms: Sequence[SplitProgram], inputs: Any) -> Any:
        arrays, started = pytree.leaves(inputs), time.perf_counter()
        results = (forms[0] if len(forms) == 1 or forms[0].takes(arrays) else forms[1])(arrays)
        for each in self.experts:
            each.stepped()
        if self._watch:
            finished, costs, self._costs = time.perf_counter(), self._costs, []
            rest = finished - started - sum(cost.seconds for cost in costs)
            self._watch(Timing(started, finished, [*costs, OpCost("crossings", max(rest, 0), 0)]))
        return results

    def probes(self, nbytes: int) -> Sequence[Callable[[], object]]:
        return self.backends[0].probes(nbytes)

    def profile(self, watch: Watch | None) -> None:
        """A device's wait for another is left out, since the other's ops fill that time."""

        def note(name: str, timing: Timing) -> None:
            self._costs += [c._replace(op=f"{name}: {c.op}") for c in timing.ops if c.op not in _WAITS]

        for backend in self.backends:
            backend.profile(partial(note, backend.name) if watch else None)
        self._watch, self._costs = watch, []

    def close(self) -> None:
        for each in self.experts:
            each.close()
        for backend in self.backends:
            backend.close()
