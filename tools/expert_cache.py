"""How often a card's cache of experts would miss, by replaying a real mixture's choices. It needs no card.

    python -m tools.expert_cache MODEL.gguf [--tokens 96]

The model answers the twelve built-in prompts in turn, on the CPU. A miss is a reply token's choice of an
expert that the cache lacks. It learns from prompts too, and acts as late as it does on a card.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

import forerun
from forerun.backends.cpu import CpuBackend
from forerun.backends.gpu.offload import policy
from forerun.bench.compare import WORKLOADS
from forerun.models.source import Source
from tools.gpu_figures.experts import chosen_experts

CONTEXT = 2048

Step = tuple[NDArray[np.intp], bool]
"""How often it chose each expert of each layer, and whether it was a reply's."""


def steps_of(path: str, tokens: int) -> Iterator[Step]:
    with forerun.load(path, backend="cpu", context=CONTEXT, max_tokens=tokens, temperature=0) as llm:
        lines = WORKLOADS.read_text().splitlines()
        chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
        prompts = [llm.tokenizer.encode_chat(chat) for chat in chats]
        replies = llm.generate_many(prompts)
    architecture = Source(path).architecture
    experts = architecture.config.mixture.experts
    with closing(CpuBackend()) as backend:
        model = architecture.build(backend, CONTEXT)
        backend.load()
        for prompt, reply in zip(prompts, replies, strict=True):
            layers = chosen_experts(backend, model, [*prompt, *reply.tokens])
            rows = np.hstack([chosen + number * experts for number, chosen in enumerate(layers)])
            for number, part in enumerate(np.split(rows, range(len(prompt), len(rows)))):
                yield np.bincount(part.ravel(), minlength=len(layers) * experts), number > 0


def missed(steps: Sequence[Step], pools: Sequence[policy.Pool], moving: bool) -> float:
    """A look takes three steps: to fetch the counts, to fetch the experts, and to enter them."""
    popularity, cached = policy.Popularity(pools, len(steps[0][0])), np.zeros(len(steps[0][0]), bool)
    for pool in pools:
        cached[pool.experts[: pool.slots]] = True
    misses, counts, arriving, wait = 0, 0 * steps[0][0], np.arange(0), 0
    for uses, replying in steps:
        misses += replying * uses[~cached].sum()
        cached[arriving], wait = True, wait - 1
        if moving and wait <= 0:
            popularity.add(counts)
            arriving, leaving = popularity.swaps(cached, policy.SWAP_BYTES)
            calm = len(arriving) <= policy.CALM_SHARE * cached.sum()
            cached[leaving], counts, wait = False, 0 * counts, 3 + calm * policy.CALM_STEPS
        counts = counts + uses
    return misses / sum(uses.sum() for uses, replying in steps if replying)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    steps, architecture = [*steps_of(options.model, options.tokens)], Source(options.model).architecture
    experts = architecture.config.mixture.experts
    layers = len(steps[0][0]) // experts
    size = sum(x.nbytes for name, x in architecture.weights.items() if "_exps" in name) // (layers * experts)
    totals = np.sort(sum(uses for uses, replying in steps if replying))
    for share in 0.25, 0.5, 0.75:
        pools = policy.pools_for([size] * layers, [experts] * layers, int(share * size * len(totals)))
        fixed, moving = (missed(steps, pools, moving) for moving in (False, True))
        best = totals[: -pools[0].slots].sum() / totals.sum()
        print(f"{share:.0%} on the card: {moving:.1%} miss; {fixed:.1%} if none moves,", end=" ")
        print(f"and {best:.1%} with the fixed set that is best in hindsight")


if __name__ == "__main__":
    main()
