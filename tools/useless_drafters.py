"""What a drafter that is always wrong costs, as a share of plain decoding's speed.

    python tools/useless_drafters.py MODEL SMALL_MODEL PROMPTS.jsonl

SMALL_MODEL may be `none`. Settings such as the placement come from the environment.

A free drafter, the shipped DSpark drafter and a small model each do their real work, claim their real
confidence, and have their tokens replaced. The engines take turns step by step, so that drift hits all;
on a GPU, where an engine starts a step ahead, they take turns by the reply.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from forerun.cli.prompts import read_prompts
from forerun.config.settings import Settings
from forerun.contracts.backend import Backend
from forerun.contracts.drafter import Decoding, Draft, Drafter
from forerun.contracts.loop import NODES, Trees
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from forerun.loading.plan import LoadPlan

NEVER_DRAWN = 5


def spoil(drafter: Drafter) -> None:
    honest = drafter.propose

    def propose(sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        return [d._replace(tokens=[NEVER_DRAWN] * len(d.tokens)) for d in honest(sequences, limits, floor)]

    drafter.propose = propose


def spoil_the_loop(backend: Backend) -> None:
    """A GPU's own loop never calls `propose`."""
    from forerun.backends.gpu.ops import GpuOps

    honest, never = GpuOps.grow_trees, backend.constant(np.full((1, NODES), NEVER_DRAWN, np.int32))

    def grow_trees(*arguments: Any) -> Trees:
        trees = honest(*arguments)
        return trees._replace(tokens=replace(trees.tokens, node=never.node))

    GpuOps.grow_trees = grow_trees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "model", "small", "prompts":
        parser.add_argument(name)
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    ratios = defaultdict(list)
    with ExitStack() as stack:
        given = {"model": options.model, "context": 2048, "lookup_history": 0}
        plan = LoadPlan(
            Settings.resolve(given | ({} if options.small == "none" else {"draft_model": options.small}))
        )
        backend = stack.enter_context(closing(plan.new_backend()))
        architecture = plan.source.architecture
        model = architecture.build(backend, 2048)
        traffic = plan.split.traffic(architecture) if plan.split else architecture.bytes_read
        if plan.split:
            model.state = plan.split.placement.state(architecture.config)
        new_engine = partial(Engine, backend, model, context=2048, sequences=1, traffic=traffic)
        declared = [source.declare(backend, model, 2048, 1) for source in plan.drafter_sources.values()]
        backend.load()
        if ahead := backend.capabilities.runs_ahead:
            spoil_the_loop(backend)
        drafters = [build() for build in declared]
        engines = {"none": new_engine()}
        for drafter in drafters:
            spoil(drafter)
            engines[drafter.name] = new_engine(drafters=[drafter])
        tokenizer = plan.source.tokenizer
        for entry in read_prompts(Path(options.prompts)):
            ids, seconds = tokenizer.encode_chat([{"role": "user", "content": entry.prompt}]), Counter()
            replies = {
                n: e.submit(ids, Sampling(), options.tokens, tokenizer.stop_ids) for n, e in engines.items()
            }
            while not replies["none"].finish_reason:
                for name, engine in engines.items():
                    decoding, start = bool(replies[name].output), time.perf_counter()
                    engine.step()
                    while ahead and decoding and not engine.idle:
                        engine.step()
                    seconds[name] += (time.perf_counter() - start) * decoding
            for name, reply in replies.items():
                assert reply.output == replies["none"].output and not reply.stats.accepted_draft
                ratios[name].append(seconds["none"] / seconds[name])
    for name in list(engines)[1:]:
        print(f"{name}: {geometric_mean(ratios[name]):.3f}")


if __name__ == "__main__":
    main()
