"""A step over several devices: its stages, compiled and run in order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from forerun.backends.common import pytree
from forerun.backends.split.stages import Arrays, RemoteExperts, Replay, Stage, is_remote_experts
from forerun.backends.split.trace import Constant, Trace
from forerun.contracts.backend import Backend
from forerun.contracts.ops import Ops

Run = Callable[[Sequence[Sequence[Any]]], Sequence[Sequence[Any]]]
"""From each device's inputs to each one's outputs."""


def _alone(stage: Stage, backends: Sequence[Backend], largest: Arrays, experts: RemoteExperts) -> Run:
    [(device, inputs)] = stage.inputs.items()

    def step(ops: Ops, tensors: Sequence[Any]) -> list[Any]:
        replay = Replay(stage, backends, None, experts)
        replay.enter(device, ops, tensors)
        replay.run()
        return replay.outputs(device)

    program = backends[device].compile(step, [largest[value] for value in inputs])
    return lambda given: [program(given[0])]


def _linked(stage: Stage, backends: Sequence[Backend], largest: Arrays, experts: RemoteExperts) -> Run:
    """One compilation runs inside the other, so that both devices record the stage together."""
    from forerun.backends.split.link import Link

    card, host = stage.inputs
    link = Link(backends[card], backends[host], most_messages=4 * len(stage.nodes))
    replay, programs = Replay(stage, backends, link, experts), {}

    def step(device: int, ops: Ops, tensors: Sequence[Any]) -> list[Any]:
        replay.enter(device, ops, tensors)
        if device == card:
            compile_on(host)
        else:
            replay.run()
        return replay.outputs(device)

    def compile_on(device: int) -> None:
        inputs = [largest[value] for value in stage.inputs[device]]
        programs[device] = backends[device].compile(partial(step, device), inputs)

    compile_on(card)
    if not link.messages and all(node.device == card or is_remote_experts(node) for node in stage.nodes):
        return lambda given: [programs[card](given[0]), ()]  # the card has taken over the CPU's experts
    return lambda given: link.run(programs[card], programs[host], *given)


class SplitProgram:
    def __init__(
        self,
        trace: Trace,
        stages: Sequence[Stage],
        backends: Sequence[Backend],
        largest: Sequence[Any],
        experts: RemoteExperts,
    ) -> None:
        """`largest` has an array for each of the trace's inputs."""
        self._inputs, self._results = trace.inputs, trace.results
        self._capacities = [*map(len, largest)]
        self._stages: list[tuple[Run, list[list[Any]], list[list[Any]]]] = []
        known: Arrays = dict(zip(trace.inputs, largest, strict=True))
        for stage in stages:
            run = (_alone if len(stage.inputs) == 1 else _linked)(stage, backends, known, experts)
            inputs, outputs = [*stage.inputs.values()], [*stage.outputs.values()]
            self._stages.append((run, inputs, outputs))
            if stage is not stages[-1]:  # a call with no rows tells its outputs' widths and types
                empty = run([[known[value][:0] for value in values] for values in inputs])
                for value, array in zip(pytree.leaves(outputs), pytree.leaves(empty), strict=True):
                    rows = len(value.rows if isinstance(value.rows, Constant) else known[value.rows])
                    known[value] = np.zeros((rows, *array.shape[1:]), array.dtype)

    def takes(self, inputs: Sequence[Any]) -> bool:
        return all(map(int.__le__, map(len, inputs), self._capacities))

    def __call__(self, inputs: Sequence[Any]) -> Any:
        known: Arrays = dict(zip(self._inputs, inputs, strict=True))
        for run, needed, outputs in self._stages:
            results = run([[known[value] for value in values] for values in needed])
            for values, arrays in zip(outputs, results, strict=True):
                known.update(zip(values, arrays, strict=True))
        return pytree.apply(known.__getitem__, self._results)
