"""The rollback modes of a recurrent model side by side, with a drafter whose acceptance is fixed.

    python tools/rollback_speed.py MODEL.gguf [--accepted 3] [--drafts 7]

Each round runs journal, then every other mode, then journal again: the two journal runs show the noise.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from statistics import median

from forerun.api.plan import choose_backend
from forerun.core.drafter import Decoding, Draft, Drafter
from forerun.core.policy import Policy, Rollback, Rules
from forerun.core.sampling import Sampling
from forerun.core.settings import Settings
from forerun.engine import Engine, Request
from forerun.formats import open_checkpoint
from forerun.models import read_architecture

MODES = {
    "journal": Rollback(),
    "checkpoint F32, threshold 1": Rollback("checkpoint", True, 1),
    "checkpoint F16, threshold 5": Rollback("checkpoint", False, 5),
    "replay": Rollback("replay"),
    "journal again": Rollback(),
}
VERIFY_ALL = Policy(scheduler="threshold", rules=Rules(dspark_confidence=0, pauses=False))
REPEATING = Sampling(presence_penalty=-100)
"""Makes the model repeat its first token, so that a drafter can know the text even with F16 checkpoints."""


class Scripted(Drafter):
    """Cycles accept `rows - 2` to `rows + 2` rows in turn, the anchor included."""

    name, pace = "scripted", "free"

    def __init__(self, rows: int, drafts: int) -> None:
        self._rows, self._drafts, self.cycle = rows, drafts, 0

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        [sequence], right = sequences, self._rows - 3 + self.cycle % 5
        self.cycle += 1
        tokens = [sequence.tokens[-1] ^ (place >= right) for place in range(self._drafts)]
        return [Draft(tokens, [1.0] * len(tokens), [self.name] * len(tokens))]


def answer(engine: Engine, tokens: int, policy: Policy) -> Request:
    request = engine.submit(range(100, 132), REPEATING, tokens, policy=policy)
    while not engine.idle:
        engine.step()
    return request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for name, default in {"accepted": 3, "drafts": 7, "tokens": 61, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    context, drafter = options.tokens + 64, Scripted(options.accepted, options.drafts)
    with closing(choose_backend(Settings.resolve())()) as backend:
        model = read_architecture(open_checkpoint(options.model)).build(backend, context)
        backend.load()
        engines = {
            name: Engine(backend, model, context=context, drafters=[drafter], sequences=1, rollback=mode)
            for name, mode in MODES.items()
        }
        runs = defaultdict(list)
        for name in [*MODES] * (options.rounds + 1):
            drafter.cycle = 0
            runs[name].append(answer(engines[name], options.tokens, VERIFY_ALL).stats)
    for name, (_warm_up, *stats) in runs.items():
        ratio = median(a.gen_tps / b.gen_tps for a, b in zip(runs["journal"][1:], stats, strict=True))
        speed, rows = median(each.gen_tps for each in stats), stats[0].tokens_per_cycle
        print(f"{name}: {speed:.1f} t/s at {rows:.2f} rows a cycle; journal is {ratio:.2f} times that")


if __name__ == "__main__":
    main()
