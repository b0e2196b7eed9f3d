"""A step as a list of its ops, each with the device that runs it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast, get_origin, get_type_hints

from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.split.experts import Dense
from forerun.backends.split.state import Resident, SplitState
from forerun.contracts.backend import Backend
from forerun.contracts.ops import Ops

_PARTS = {"convolve": 3, "hyper_gates": 3}
"""How many results these ops have. `linears` has as many as its matrix has parts."""

_INDEXED = ("take", "gather")
"""Their result has a row for each row of their last operand. Other ops' follows their first."""

_CLOSING = ("residual", "sample")
"""They end the work of a layer or of the head, and stay on its device."""


class Constant:
    """Copied to each device that uses it."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values.copy()
        self._copies: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._values)

    def on(self, backend: Backend) -> Any:
        if id(backend) not in self._copies:
            self._copies[id(backend)] = backend.constant(self._values)
        return self._copies[id(backend)]


class Value:
    """A tensor: an op's result, or one of the step's inputs."""

    def __init__(self, node: "Node | None" = None, rows: "Value | Constant | None" = None) -> None:
        self.node = node
        self.rows = self if rows is None else rows
        """The input or constant that has as many rows."""

    @property
    def everywhere(self) -> bool:
        """It follows from inputs and constants alone, so each device computes its own."""
        return self.node is None or self.node.everywhere


@dataclass(eq=False)
class Node:
    op: str
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    results: Any = ()
    anchor: Resident | None = None
    """The weights, cache or buffer that tie it to a device."""
    everywhere: bool = False
    device: int = 0
    operands: list[Value] = field(default_factory=list)


@cache
def _result_type(op: str) -> Any:
    return get_type_hints(getattr(Ops, op))["return"]


class _Tracer:
    """Has every op of `Ops`, and only notes the calls."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._note, op)

    def _note(self, op: str, *arguments: Any, **named: Any) -> Any:
        if isinstance(arguments[0], SplitState):
            for part in arguments[0].parts:
                self._note(op, part, *arguments[1:], **named)
            return None
        node, leaves = Node(op, arguments, named), pytree.leaves([arguments, [*named.values()]])
        node.operands = [leaf for leaf in leaves if isinstance(leaf, Value)]
        node.anchor = next((leaf for leaf in leaves if isinstance(leaf, Resident)), None)
        node.everywhere = not node.anchor and all(value.everywhere for value in node.operands)
        self.nodes.append(node)

        tensors = [leaf for leaf in leaves if isinstance(leaf, Value | Constant)]
        source = tensors[-1] if op in _INDEXED else (node.operands or tensors)[0]
        new = partial(Value, node, source.rows if isinstance(source, Value) else source)
        kind = get_origin(_result_type(op)) or _result_type(op)
        if kind is type(None):
            return None
        if kind is Sequence:
            node.results = [new() for _ in range(node.anchor.parts if op == "linears" else _PARTS[op])]  # type: ignore[union-attr]
        else:
            node.results = kind._make(new() for _ in kind._fields) if hasattr(kind, "_fields") else new()
        return node.results


class Trace:
    def __init__(self, step: Callable[[Ops, Any], Any], largest: Any) -> None:
        tracer, inputs = _Tracer(), pytree.apply(lambda _: Value(), largest)
        self.inputs: list[Value] = pytree.leaves(inputs)
        self.results = step(cast(Ops, tracer), inputs)
        self.nodes = _with_networks([node for node in tracer.nodes if not node.everywhere])
        """In the step's order. Those that run everywhere are reached only through their results."""
        for before, between, after in _gaps(self.nodes):
            _assign(before, between, after)
        for node in self.nodes:
            node.device = node.anchor.device if node.anchor else node.device


def _with_networks(nodes: Sequence[Node]) -> list[Node]:
    """A dense network away from its layer becomes one `experts` op, which a card may take over."""
    merged: list[Node] = []
    for node in nodes:
        merged.append(node)
        if [each.op for each in merged[-3:]] != ["linears", "glu", "linears"]:
            continue
        first, glu, last = merged[-3:]
        inputs, down = cast(Resident, first.anchor), cast(Resident, last.anchor)
        chained = glu.operands == first.results and last.operands == [glu.results] and down.parts == 1
        if chained and inputs.device == down.device != down.home:
            bank, (result,) = (
                Resident(Dense(inputs.handle, down.handle), down.device, down.home),
                last.results,
            )
            arguments = *first.operands, bank, None, glu.arguments[2]
            result.node = Node("experts", arguments, {}, result, bank, operands=first.operands)
            merged[-3:] = [result.node]
    return merged


def _gaps(nodes: Sequence[Node]) -> Iterator[tuple[Resident, list[Node], Resident]]:
    """The ops that have no device of their own, with the anchors on either side."""
    before, between = None, []
    for node in nodes:
        if not node.anchor:
            between.append(node)
            continue
        yield before or node.anchor, between, node.anchor
        before, between = node.anchor, []
    if before:
        yield before, between, Resident(None, before.home, before.home)


def _assign(before: Resident, between: Sequence[Node], after: Resident) -> None:
    """A layer keeps all up to its residual sum, so only the stream crosses and the same ops are fused.

    Between two products of one feed-forward network, ops go where its weights are.
    """
    closed = max((count for count, node in enumerate(between, 1) if node.op in _CLOSING), default=0)
    inside = not closed and (before.device, before.home) == (after.device, after.home)
    for index, node in enumerate(between):
        node.device = after.device if inside else before.home if index < closed else after.home
