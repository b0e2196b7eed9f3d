"""Drafts that branch: whichever path is accepted, tokens and logprobs are those of plain decoding."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from forerun.contracts.policy import Policy, Rollback
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from tests.support.engines import (
    EVERYTHING,
    GPU,
    PLAIN,
    TreeOracle,
    answer,
    drain,
    new_backend,
    random_tokens,
)
from tests.support.hybrid import hybrid_architecture
from tests.support.tiny import tiny_model

PROMPT = random_tokens(50)
GREEDY = Sampling(logprobs=3)
SAMPLED = Sampling(
    temperature=0.7,
    top_k=30,
    repeat_penalty=1.3,
    frequency_penalty=0.2,
    presence_penalty=0.3,
    seed=7,
    logprobs=3,
)


def outcome(request):
    return request.output, request.logprobs


@pytest.fixture(scope="module", params=["cpu", GPU])
def backend(request):
    with closing(new_backend(request.param)) as backend:
        yield backend


@pytest.mark.parametrize(("sampling", "seed"), [(GREEDY, 2), (SAMPLED, 12)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", ["qwen2", "mistral", "journal", "checkpoint", "replay"])
def test_every_path_of_a_random_tree(backend, kind, sampling, seed):
    """The replies cross page edges, and Mistral's window has pages of its own."""
    options, nodes = {"context": 2048, "sequences": 1, "chunk": 64}, 31
    if kind in ("qwen2", "mistral"):
        model = tiny_model(backend, kind, context=2048)
    else:
        model, nodes = hybrid_architecture().build(backend, 2048), 15
        backend.load()
        options["rollback"] = Rollback(kind, True, 2)
    oracle = TreeOracle((), nodes, seed)
    length = sum(1 + path.bit_count() for path in oracle.paths) * (2 if nodes < 31 else 1) + 2 + nodes
    engine = Engine(backend, model, drafters=[oracle], **options)
    expected = answer(Engine(backend, model, **options), PROMPT, sampling, length)
    oracle.text = expected.tokens
    request = answer(engine, PROMPT, sampling, length, policy=replace(EVERYTHING, trace=True))
    assert outcome(request) == outcome(expected) and len(request.tokens) > 128
    assert max(request.stats.draft_depths) == max(path.bit_count() for path in oracle.paths) < nodes
    ends = {cycle.path[-1] for cycle in request.cycles if cycle.path}
    assert ends == {*range(nodes)} and request.stats.miss_first and request.stats.branch_cycles > 3


def test_trees_in_a_batch_beside_a_prompt_and_then_from_the_cache(new_engine):
    expected = answer(new_engine(), PROMPT, SAMPLED, 60)
    engine = new_engine(drafters=[TreeOracle(expected.tokens, 20, 4)], chunk=16)
    requests = [
        engine.submit(PROMPT, SAMPLED, 60, policy=policy) for policy in (EVERYTHING, PLAIN, EVERYTHING)
    ]
    while not requests[0].output:
        engine.step()
    engine.submit(random_tokens(90, 1), SAMPLED, 2, policy=PLAIN)
    drain(engine)
    assert all(outcome(request) == outcome(expected) for request in requests)
    assert requests[0].stats.branch_cycles and requests[2].stats.branch_cycles
    warm, cold = (answer(each, expected.tokens, SAMPLED, 3, policy=PLAIN) for each in (engine, new_engine()))
    assert outcome(warm) == outcome(cold) and warm.stats.prefill_tokens == 1


class Alternating:
    """A grammar in which even and odd tokens take turns."""

    last = 0

    def advance(self, token):
        self.last = token

    def forced(self):
        return ()

    def masks(self, draft):
        for before, token in zip([self.last, *draft], [*draft, None], strict=True):
            yield np.full(9, 0x55555555 << 1 - before % 2, np.uint32).view(np.int32)
            if token is None or token % 2 == before % 2:
                return


def test_a_grammar_is_followed_along_each_branch(new_engine):
    def constrained(engine, policy):
        grammar = Alternating()
        return answer(engine, PROMPT, SAMPLED, 60, policy=policy, grammar=grammar, watch=grammar.advance)

    expected = constrained(new_engine(), Policy())
    request = constrained(new_engine(drafters=[TreeOracle(expected.tokens, 20, 5)]), EVERYTHING)
    assert outcome(request) == outcome(expected) and [token % 2 for token in request.output] == [1, 0] * 30
    assert request.stats.branch_cycles and max(request.stats.draft_lengths) < 20
