"""Offloaded layers on the GPU backend, beside the CPU backend that holds their weights."""

import os
from contextlib import closing, contextmanager

import numpy as np

from forerun.backends.cpu import CpuBackend
from forerun.backends.cpu.tensor import Tensor
from forerun.backends.gpu.offload.bus import Bus
from forerun.backends.gpu.offload.cache import ExpertCache
from forerun.backends.gpu.offload.layers import HostLayer, streaming_bytes
from forerun.backends.gpu.offload.ops import OffloadRecorder
from forerun.backends.split.offload import OffloadedExperts
from forerun.contracts.ops import NO_AFFINES, SILU, Affine, Choice
from tests.support.engines import new_backend
from tests.support.split import split_model

INTERPRETING = bool(os.environ.get("TRITON_INTERPRET"))


class HostBus:
    """For Triton's interpreter. A call beside the step runs as early as it may, or else as late."""

    def __init__(self, early=True):
        self._early, self._forked = early, []

    def lock(self, buffers):
        return {buffer: buffer.bytes.ctypes.data for buffer in buffers}

    def unlock(self):
        pass

    def beside(self, start):
        def join():
            while start in self._forked:
                self._forked.pop(0)()

        return start if self._early else lambda: self._forked.append(start), join

    def mark(self, beside=False):
        def done():
            while beside and self._forked:
                self._forked.pop(0)()
            return True

        return done


def new_bus(early=True):
    return HostBus(early) if INTERPRETING else Bus()


class _Share(OffloadedExperts):
    """Its cache holds this share of the experts, and it streams steps of more than two rows."""

    few_rows = 2

    def __init__(self, card, share):
        self._arguments = card, share

    def load(self, banks):
        (card, share), layers = self._arguments, [HostLayer.of(*bank[-2:]) for bank in banks]
        room = int(share * sum(layer.experts * layer.expert_bytes for layer in layers))
        super().__init__(card, streaming_bytes(layers) + room, new_bus)
        super().load(banks)


def offloaded_model(architecture, share):
    """As `split_model`. With no `share`, the CPU computes all its experts."""
    experts = None if share is None else lambda card: _Share(card, share)
    return split_model(architecture, "feed-forward", "gpu", new_experts=experts)


class Offloaded:
    """`stacks` has a gate, an up and a down for each layer, and `tables` the arrays of their affines."""

    def __init__(self, cpu, stacks, share, activation=SILU, tables=NO_AFFINES, early=True):
        self.cpu, self.gpu, self.activation = cpu, new_backend("gpu"), activation
        self.banks = [
            cpu.bank(*each) if len(each[0].shape) == 3 else (1, cpu.matrix(*each[:2]), cpu.matrix(each[2]))
            for each in stacks
        ]
        cpu.load()
        self.layers = [HostLayer.of(*bank[1:]) for bank in self.banks]
        room = int(share * sum(layer.experts * layer.expert_bytes for layer in self.layers))
        bus = new_bus(early)
        self.cache = ExpertCache(self.gpu.device, bus, self.layers, room)
        self.affines = {
            side: [Affine(*(None if x is None else side.constant(x) for x in each)) for each in tables]
            for side in (cpu, self.gpu)
        }

    def _run(self, side, step, *inputs):
        return [np.array(x) for x in side.compile(lambda ops, given: step(ops, *given), inputs)(inputs)]

    def recorder(self, ops):
        return OffloadRecorder(ops.schedule, self.cache, self.gpu.device.tuning.ptx)

    def on_cpu(self, x, *choice):
        def step(ops, x, *choice):
            if not choice:
                return tuple(
                    ops.linear(ops.glu(*ops.linears(x, inputs), self.activation), down)
                    for _, inputs, down in self.banks
                )
            options = self.activation, self.affines[self.cpu]
            return tuple(ops.experts(x, bank, Choice(*choice), *options) for bank in self.banks)

        return self._run(self.cpu, step, x, *choice)

    def streamed(self, x, *choice):
        def step(ops, x, *choice):
            recorder, options = self.recorder(ops), (self.activation, self.affines[self.gpu])
            chosen = Choice(*choice) if choice else None
            return tuple(recorder.streamed(x, layer, chosen, *options) for layer in self.layers)

        return self._run(self.gpu, step, x, *choice)

    def shared(self, x, chosen, shares):
        """Each layer's result, with the CPU computing what the cache lacks; and each layer's misses."""

        def find(ops, chosen):
            return tuple(self.recorder(ops).misses(layer, chosen) for layer in self.layers)

        def compute(ops, x, *misses):
            options = self.activation, self.affines[self.cpu]
            outs = tuple(Tensor.new(x.length, misses[0].width * x.width) for _ in misses)
            for out, *each in zip(outs, self.banks, misses, strict=True):
                ops.each_expert(out, x, *each, *options)
            return outs

        def finish(ops, x, chosen, shares, misses, theirs):
            recorder, options = self.recorder(ops), (self.activation, self.affines[self.gpu])
            return tuple(
                recorder.combine(layer, shares, recorder.cached_experts(x, layer, chosen, *options), *others)
                for layer, *others in zip(self.layers, misses, theirs, strict=True)
            )

        misses = tuple(self._run(self.gpu, find, chosen))
        theirs = tuple(self._run(self.cpu, compute, x, *misses))
        return self._run(self.gpu, finish, x, chosen, shares, misses, theirs), misses


@contextmanager
def offloaded(*arguments, **options):
    with closing(CpuBackend(2)) as cpu:
        pair = Offloaded(cpu, *arguments, **options)
        with closing(pair.cache):  # pages that stay locked would fail later tests' copies
            yield pair
