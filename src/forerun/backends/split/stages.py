"""Cuts a traced step into stages, and compiles each on its devices.

A stage is the ops that one device runs without a break, or that a card and the CPU run side by side.
Stages follow each other, and pass host arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.split.experts import Dense
from forerun.backends.split.state import Resident
from forerun.backends.split.trace import Constant, Node, Trace, Value
from forerun.contracts.backend import Backend
from forerun.contracts.ops import Ops

if TYPE_CHECKING:
    from forerun.backends.split.link import Crossing, Link

Arrays = dict[Value, NDArray[Any]]

RemoteExperts = Callable[..., Callable[[], Any]]
"""`HostExperts.record`, for one form of a program."""


@dataclass
class Stage:
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[int, list[Value]] = field(default_factory=dict)
    """By device, the card first. They are the step's inputs, or earlier stages' outputs."""
    outputs: dict[int, list[Value]] = field(default_factory=dict)


def is_remote_experts(node: Node) -> bool:
    """Experts on the CPU, in a layer that is elsewhere."""
    return node.op == "experts" and node.anchor is not None and node.anchor.device != node.anchor.home


def cut(trace: Trace, linked: Callable[[int, int], bool]) -> list[Stage]:
    """`linked(card, host)` says whether the two can share a stage."""
    stages = [Stage()]
    for node in trace.nodes:
        devices = sorted({*stages[-1].inputs, node.device})
        if len(devices) > 2 or (len(devices) == 2 and not linked(*devices)):
            stages.append(Stage())
            devices = [node.device]
        stages[-1].nodes.append(node)
        stages[-1].inputs = {device: [] for device in devices}
    stages[-1].inputs = stages[-1].inputs or {0: []}
    wanted = dict.fromkeys(pytree.leaves(trace.results))
    for stage in reversed(stages):
        _connect(stage, wanted, last=stage is stages[-1])
        wanted |= dict.fromkeys(each for values in stage.inputs.values() for each in values if each.node)
    return stages


def _connect(stage: Stage, wanted: Mapping[Value, None], last: bool) -> None:
    """Find the stage's inputs, and its outputs among the values that are `wanted` after it."""
    own, first = set(stage.nodes), min(stage.inputs)
    inputs: dict[int, dict[Value, None]] = {device: {} for device in stage.inputs}

    def device_of(node: Node) -> int:
        """Where its operands and results are."""
        return first if len(inputs) > 1 and is_remote_experts(node) else node.device

    def need(value: Value | Constant, device: int) -> None:
        if isinstance(value, Constant):
            return
        if value.node and value.everywhere:
            for operand in value.node.operands:
                need(operand, device)
        elif value.node not in own:
            inputs[device][value] = None
        elif value.node and device_of(value.node) != device:
            for each in inputs:
                need(value.rows, each)

    for node in stage.nodes:
        for operand in node.operands:
            need(operand, device_of(node))
        if device_of(node) != node.device:
            for device in inputs:
                need(node.results.rows, device)
    stage.outputs = {device: [] for device in inputs}
    for value in wanted:
        if value.node in own:
            stage.outputs[device_of(value.node)].append(value)
        elif value.node and value.everywhere and last:
            stage.outputs[first].append(value)
            need(value, first)
    stage.inputs = {device: [*values] for device, values in inputs.items()}


class Replay:
    """Makes a stage's calls on its devices' own ops, and takes each tensor to where it is needed."""

    def __init__(
        self, stage: Stage, backends: Sequence[Backend], link: "Link | None", experts: RemoteExperts
    ) -> None:
        self._stage, self._backends, self._link, self._experts = stage, backends, link, experts
        self._card, self._host = min(stage.inputs), max(stage.inputs)
        self._ops: dict[int, Ops] = {}
        self._tensors: dict[int, dict[Value, Any]] = {}
        self._awaited: dict[Value, Callable[[], Any]] = {}
        self._crossings: dict[Value | Constant, Crossing] = {}

    def enter(self, device: int, ops: Ops, inputs: Sequence[Any]) -> None:
        self._ops[device] = ops
        self._tensors[device] = dict(zip(self._stage.inputs[device], inputs, strict=True))

    def run(self) -> None:
        """Once each device has entered."""
        for node in self._stage.nodes:
            if self._link and is_remote_experts(node):
                self._start_experts(node)
            else:
                self._call(node, node.device)

    def outputs(self, device: int) -> list[Any]:
        self._fetch(self._stage.outputs[device], device)
        return [self._tensors[device][value] for value in self._stage.outputs[device]]

    def _call(self, node: Node, device: int) -> None:
        arguments, named = self._operands(node, device, constants=True)
        if node.anchor and isinstance(node.anchor.handle, Dense):
            results = node.anchor.handle.run(self._ops[device], arguments[0], arguments[-1])
        else:
            results = getattr(self._ops[device], node.op)(*arguments, **named)
        self._tensors[device].update(zip(pytree.leaves(node.results), pytree.leaves(results), strict=False))

    def _start_experts(self, node: Node) -> None:
        """Their result is taken when it is first needed, so the card goes on with any shared expert."""
        arguments, named = self._operands(node, self._card, constants=False)
        self._awaited[node.results] = self._experts(self._crossing(node.results.rows), *arguments, **named)

    def _operands(self, node: Node, device: int, constants: bool) -> tuple[Any, dict[str, Any]]:
        def local(leaf: Any) -> Any:
            if isinstance(leaf, Value) or (constants and isinstance(leaf, Constant)):
                return self._tensor(leaf, device)
            return leaf.handle if isinstance(leaf, Resident) else leaf

        self._fetch(node.operands, device)
        named = {name: pytree.apply(local, each) for name, each in node.named.items()}
        return pytree.apply(local, node.arguments), named

    def _tensor(self, leaf: Value | Constant, device: int) -> Any:
        return leaf.on(self._backends[device]) if isinstance(leaf, Constant) else self._tensors[device][leaf]

    def _fetch(self, values: Sequence[Value], device: int) -> None:
        """Those that have the same rows cross together."""
        here, crossing = self._tensors[device], dict[Value | Constant, list[Value]]()
        for value in dict.fromkeys(values):
            if value in self._awaited:
                self._tensors[self._card][value] = self._awaited.pop(value)()
            if value in here:
                continue
            if value.node and value.everywhere:
                self._call(value.node, device)
            else:
                crossing.setdefault(value.rows, []).append(value)
        for rows, group in crossing.items():
            there = self._tensors[self._host if device == self._card else self._card]
            move = self._crossing(rows).to_card if device == self._card else self._crossing(rows).to_host
            here.update(zip(group, move(*map(there.__getitem__, group)), strict=True))

    def _crossing(self, rows: Value | Constant) -> "Crossing":
        assert self._link, "only a linked stage has two devices"
        if rows not in self._crossings:
            sides = [(self._ops[n], self._tensor(rows, n)) for n in (self._card, self._host)]
            self._crossings[rows] = self._link.crossing(*sides)
        return self._crossings[rows]
