"""Engines around tiny or scripted models, and drafters whose guesses a test decides."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from forerun.backends.reference import ReferenceBackend
from forerun.contracts.backend import Capabilities
from forerun.contracts.batch import Drawn
from forerun.contracts.drafter import Draft, Drafter
from forerun.contracts.loop import Fed
from forerun.contracts.policy import Policy, Rules
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine

GREEDY = Sampling()
PLAIN = Policy(drafters=())
EVERYTHING = Policy(scheduler="threshold", rules=Rules(dspark_confidence=0, pauses=False))
"""Verifies whatever the first drafter proposes."""

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
"""For a fixture that calls `new_backend`."""


def new_backend(name, **options):
    if name == "reference":
        return ReferenceBackend(**options)
    if name == "ahead":  # the reference, with the engine running a step behind it
        backend = ReferenceBackend(**options)
        backend.capabilities = replace(backend.capabilities, asynchronous=True)
        return backend
    if name == "metal":
        pytest.importorskip("mlx.core")
        from forerun.backends.metal.backend import MetalBackend

        return MetalBackend()
    if name == "gpu":
        pytest.importorskip("triton")
        from forerun.backends.gpu.backend import GpuBackend
        from tests.support.gpu import interpreted_backend

        return interpreted_backend(**options) if os.environ.get("TRITON_INTERPRET") else GpuBackend(**options)
    from forerun.backends.cpu import CpuBackend

    return CpuBackend(1, **options)


def random_tokens(length, seed=0, vocabulary=288):
    return np.random.default_rng(seed).integers(3, vocabulary, length).tolist()


def drain(engine):
    while not engine.idle:
        engine.step()


def answer(engine, prompt, sampling=GREEDY, max_tokens=None, **options):
    request = engine.submit(prompt, sampling, max_tokens, **options)
    drain(engine)
    return request


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Oracle(Drafter):
    """Knows each sequence's `text`, and spoils the guesses for which `wrong(position, k)` holds."""

    name, pace = "oracle", "free"

    def __init__(self, text=(), wrong=lambda position, k: False, length=7, chance=0.9):
        self.text, self.wrong, self.length, self.chance = text, wrong, length, chance
        self.calls = 0

    def propose(self, sequences, limits, floor):
        self.calls += 1
        return [self.draft(len(sequence.tokens)) for sequence in sequences]

    def draft(self, start):
        truth = self.text[start : start + self.length]
        tokens = [token ^ bool(self.wrong(start + k, k)) for k, token in enumerate(truth)]
        chances = [self.chance] * len(tokens)
        return Draft(tokens, chances, [self.name] * len(tokens), chances)


class TreeOracle(Oracle):
    """Drafts one random tree, whose right path ends at the anchor, and then at each guess in turn.

    Below a wrong guess, the first child has the right token for its position, and must still be rejected.
    """

    def __init__(self, text, nodes, seed):
        super().__init__(text)
        random = np.random.default_rng(seed)
        self.parents = [int(random.integers(max(-1, n - 1 - seed % 7), n)) for n in range(nodes)]
        self.paths = Draft(self.parents, parents=self.parents).paths()

    def draft(self, start):
        right, tokens = [0, *self.paths][(self.calls - 1) % (1 + len(self.paths))], []
        for guess, (parent, path) in enumerate(zip(self.parents, self.paths, strict=True)):
            decoy = parent >= 0 and not right >> parent & 1 and self.parents.index(parent) == guess
            true = self.text[min(start + path.bit_count(), len(self.text)) - 1]
            tokens.append(true if right >> guess & 1 or decoy else (true + 1 + guess) % 256)
        chances = [self.chance] * len(tokens)
        return Draft(tokens, chances, [self.name] * len(tokens), chances, self.parents)


class ScriptedEngine(Engine):
    """Its model answers with `text`, whatever it is fed, and a step moves `clock` on by `seconds(rows)`."""

    def __init__(self, text, seconds, clock, drafters=(), context=8192, state=(), **options):
        self.text, self.row_counts = text, []

        def program(inputs):
            rows = inputs.rows
            self.row_counts.append(len(rows.tokens))
            clock.now += seconds(len(rows.tokens))
            return Drawn([self.text[at + 1] for at in rows.positions[inputs.wanted].tolist()], None, None)

        backend = SimpleNamespace(
            state=lambda *_: SimpleNamespace(
                caches=[None] * len(state), copy_page=lambda source, target: None
            ),
            capabilities=Capabilities(weight_types=frozenset(), trees=True),
            compile=lambda step, largest: program if isinstance(largest, Fed) else lambda inputs: (),
        )
        model = SimpleNamespace(state=state, vocab_size=1 << 20)
        super().__init__(backend, model, context=context, drafters=drafters, clock=clock, **options)
