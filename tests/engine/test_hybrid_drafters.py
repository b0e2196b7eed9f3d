"""Every drafter on a recurrent model, with too few pages for its requests."""

from contextlib import closing
from dataclasses import replace

import pytest

from forerun.contracts.policy import Policy, Rollback, Rules
from forerun.contracts.sampling import Sampling
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.mtp import MtpDrafter
from forerun.engine import Engine
from forerun.layers.mtp import Mtp
from tests.support.drafters import random_drafter
from tests.support.engines import EVERYTHING, answer, drain, new_backend, random_tokens
from tests.support.hybrid import hybrid_architecture

SAMPLED = Sampling(temperature=1, seed=3, logprobs=2)
ROOM = {"context": 128, "sequences": 2}


@pytest.fixture(scope="module")
def new_engine():
    architecture = hybrid_architecture(mtp=True)
    file = random_drafter(hidden_size=64, num_target_layers=4, target_layer_ids=[0, 2], block_size=16)
    with closing(new_backend("cpu")) as backend:
        model = architecture.build(backend, 128)
        head = Mtp(backend, architecture.mtp, model)
        block = read_dspark(file, architecture).build(backend, model, 128)
        backend.load()
        drafters = {
            "lookup": LookupDrafter,
            "mtp": lambda: MtpDrafter(backend, head, **ROOM),
            "dspark": lambda: BlockDrafter(backend, block, **ROOM),
            "model": lambda: ModelDrafter(backend, model, **ROOM),
        }

        def new_engine(*names, mode="journal"):
            own, rollback = [drafters[name]() for name in names], Rollback(mode, True, 2, snapshots=8)
            return Engine(backend, model, drafters=own, rollback=rollback, **ROOM)

        yield new_engine


@pytest.mark.parametrize("mode", ["journal", "checkpoint", "replay"])
@pytest.mark.parametrize("name", ["lookup", "mtp", "dspark", "model"])
def test_a_request_that_waited_for_pages_goes_on_as_if_alone(new_engine, name, mode):
    """The second gives up its page, finds it still cached, and then runs to the end of the context."""
    jobs = (random_tokens(5, 1), SAMPLED, 50), (random_tokens(62, 2), SAMPLED)
    engine = new_engine(name, mode=mode)
    requests = [engine.submit(*job, policy=replace(EVERYTHING, trace=True)) for job in jobs]
    drain(engine)
    for request, job in zip(requests, jobs, strict=True):
        assert request.logprobs == answer(new_engine(), *job).logprobs
        assert [token for cycle in request.cycles for token in cycle.tokens] == request.output[1:]
    assert requests[1].stats.late_tokens and requests[1].stats.proposed


@pytest.mark.parametrize("name", ["mtp", "model"])
def test_no_token_is_drafted_beyond_the_thresholds_cut(new_engine, name):
    policy = Policy(scheduler="threshold", rules=Rules(dspark_confidence=0.2, pauses=False), trace=True)
    request = answer(new_engine(name), random_tokens(9), SAMPLED, 60, policy=policy)
    assert {len(cycle.proposal.draft.tokens) - cycle.proposal.length for cycle in request.cycles} <= {0, 1}
    assert request.stats.proposed and request.stats.no_draft
