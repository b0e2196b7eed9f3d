"""The rollback modes of a recurrent model side by side, with a drafter whose acceptance is fixed.

    python tools/rollback_speed.py MODEL.gguf [--accepted 3] [--drafts 7]

Each round runs journal, then every other mode, then journal again: the two journal runs show the noise.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from forerun.config.settings import Settings
from forerun.contracts.backend import Backend
from forerun.contracts.drafter import Decoding, Draft, Drafter
from forerun.contracts.model import Model
from forerun.contracts.policy import Policy, Rollback, Rules
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine, Request
from forerun.loading.backends import choose_backend
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint

MODES = {
    "journal": Rollback(),
    "checkpoint F32, threshold 1": Rollback("checkpoint", True, 1),
    "checkpoint F16, threshold 5": Rollback("checkpoint", False, 5),
    "replay": Rollback("replay"),
    "journal again": Rollback(),
}
ROOM = 64
"""Context beyond a reply."""

VERIFY_ALL = Policy(scheduler="threshold", rules=Rules(dspark_confidence=0, pauses=False))
REPEATING = Sampling(presence_penalty=-100)
"""Makes the model repeat its first token, so that a drafter can know the text even with F16 checkpoints."""


def verifying_all(drafter: str) -> Policy:
    return replace(VERIFY_ALL, drafters=(drafter,))


class Scripted(Drafter):
    """Cycles accept `rows - 2` to `rows + 2` rows in turn, the anchor included."""

    name, pace = "scripted", "free"

    def __init__(self, rows: int, drafts: int) -> None:
        self._rows, self._drafts, self.cycle = rows, drafts, 0
        self.text: Sequence[int] = ()
        """What the model will write, prompt included. Past its end, the anchor is the guess."""

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        [sequence], right = sequences, self._rows - 3 + self.cycle % 5
        self.cycle, fed = self.cycle + 1, len(sequence.tokens)
        coming = [*self.text[fed : fed + self._drafts], *sequence.tokens[-1:] * self._drafts]
        tokens = [coming[place] ^ (place >= right) for place in range(self._drafts)]
        return [Draft(tokens, [1.0] * len(tokens), [self.name] * len(tokens))]


def answer(engine: Engine, tokens: int, policy: Policy) -> Request:
    request = engine.submit(range(100, 132), REPEATING, tokens, policy=policy)
    while not engine.idle:
        engine.step()
    return request


class Outcome(NamedTuple):
    name: str
    speed: float
    rows: float
    ratio: float
    """Of the journal's speed to this."""


def compare(
    backend: Backend, model: Model, accepted: int = 3, drafts: int = 7, tokens: int = 61, rounds: int = 5
) -> list[Outcome]:
    drafter, runs, outcomes = Scripted(accepted, drafts), defaultdict(list), []
    engines = {
        mode: Engine(backend, model, context=tokens + ROOM, drafters=[drafter], sequences=1, rollback=mode)
        for mode in dict.fromkeys(MODES.values())
    }
    for name, mode in [*MODES.items()] * (rounds + 1):
        drafter.cycle = 0
        runs[name].append(answer(engines[mode], tokens, VERIFY_ALL).stats)
    for name, (_warm_up, *stats) in runs.items():
        ratio = median(a.gen_tps / b.gen_tps for a, b in zip(runs["journal"][1:], stats, strict=True))
        outcomes.append(
            Outcome(name, median(each.gen_tps for each in stats), stats[0].tokens_per_cycle, ratio)
        )
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for name, default in {"accepted": 3, "drafts": 7, "tokens": 61, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    architecture = read_architecture(open_checkpoint(options.pop("model")))
    with closing(choose_backend(Settings.resolve())()) as backend:
        model = architecture.build(backend, options["tokens"] + ROOM)
        backend.load()
        for name, speed, rows, ratio in compare(backend, model, **options):
            print(f"{name}: {speed:.1f} t/s at {rows:.2f} rows a cycle; journal is {ratio:.2f} times that")


if __name__ == "__main__":
    main()
