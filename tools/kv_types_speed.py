"""Plain decoding after a long prompt with each K/V type, through the engine, with the types taking turns.

    python -m tools.kv_types_speed MODEL.gguf [--depth 8192] [--tokens 64] [--rounds 7]

Each type has its own copy of the model, and prefills the same random tokens once.
"""

import argparse
import time
from statistics import median

from forerun.bench.driving import PLAIN, prefill, random_tokens, without_drafters
from forerun.config.settings import Settings
from forerun.contracts.kv_types import BITS, KeyValueType
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from forerun.loading.backends import choose_backend
from forerun.loading.plan import LoadPlan

SPARE = 8
"""Tokens of a reply beyond those that are timed, since the engine may run ahead."""


class Decoder:
    def __init__(self, path: str, kv_type: str, depth: int, tokens: int) -> None:
        settings = without_drafters(Settings.resolve({"model": path, "kv_type": kv_type}))
        backend, architecture = choose_backend(settings)(), LoadPlan(settings).source.architecture
        context = depth + tokens + 2 * SPARE
        model = architecture.build(backend, context)
        backend.load()
        self._engine = Engine(backend, model, context=context, sequences=1)
        self._prompt, self._tokens = random_tokens(depth, architecture.vocab_size), tokens
        self.step_ms()

    def step_ms(self) -> float:
        engine = self._engine
        request = engine.submit(self._prompt, Sampling(), self._tokens + SPARE, policy=PLAIN)
        prefill(engine, request, "", None)
        engine.step()
        before, started = len(request.output), time.perf_counter()
        for _ in range(self._tokens):
            engine.step()
        milliseconds = 1000 * (time.perf_counter() - started) / (len(request.output) - before)
        engine.cancel(request)
        return milliseconds


def compare(decoders: dict[KeyValueType, Decoder], rounds: int) -> None:
    runs = [{name: decoder.step_ms() for name, decoder in decoders.items()} for _ in range(rounds)]
    for name in decoders:
        ratios = [run[name] / run["f16"] for run in runs]
        print(
            f"{name:5} {median(run[name] for run in runs):.3f} ms a token, "
            f"{median(ratios):.3f} of F16's ({min(ratios):.3f} to {max(ratios):.3f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    for name, default in ("--depth", 8192), ("--tokens", 64), ("--rounds", 7):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    decoders = {name: Decoder(options.model, name, options.depth, options.tokens) for name in BITS}
    compare(decoders, options.rounds)


if __name__ == "__main__":
    main()
