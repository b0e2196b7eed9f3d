"""The promise: nothing but the model, prompt, settings and seed decides a token, or a logprob's bits."""

from dataclasses import replace
from functools import cache

import pytest

from forerun.contracts.policy import Policy, Rollback, Rules
from forerun.contracts.sampling import Sampling
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.engine import Engine
from tests.support.drafters import random_drafter, target_architecture
from tests.support.engines import EVERYTHING, PLAIN, Oracle, answer, drain, random_tokens
from tests.support.hybrid import hybrid_architecture
from tests.support.tiny import tiny_model

PROMPT = random_tokens(70)
SAMPLINGS = {
    "greedy": Sampling(logprobs=2),
    "sampled": Sampling(
        temperature=0.3,
        top_k=40,
        top_p=0.95,
        min_p=0.01,
        repeat_penalty=1.1,
        frequency_penalty=0.02,
        presence_penalty=0.1,
        logit_bias=((5, 0.4), (17, -100.0), (200, 0.3)),
        seed=7,
        logprobs=2,
    ),
}
SAMPLED = SAMPLINGS["sampled"]


@pytest.fixture(scope="module")
def plain(new_engine):
    @cache
    def run(name):
        return answer(new_engine(), PROMPT, SAMPLINGS[name], 520)

    return run


def outcome(request, length=None):
    return request.output[:length], request.logprobs[:length]


def small_model(backend, context=1024, **options):
    """The target, rounded more coarsely: right often, but not always."""
    model = tiny_model(backend, "qwen2", context=context, quant="q4_0", **options)
    return ModelDrafter(backend, model, context=context, sequences=8)


def block_drafter(backend, model, context=1024):
    network = read_dspark(random_drafter(), target_architecture()).build(backend, model, 1024)
    backend.load()
    return BlockDrafter(backend, network, context=context, sequences=8)


@pytest.mark.parametrize("chunk", [1, 7, 64, 69])
def test_prefill_in_any_chunks(new_engine, plain, chunk):
    assert outcome(answer(new_engine(chunk=chunk), PROMPT, SAMPLED, 8)) == outcome(plain("sampled"), 8)


@pytest.mark.parametrize("name", SAMPLINGS)
@pytest.mark.parametrize("kind", ["lookup", "model", "oracle"])
def test_each_drafter_over_512_tokens(backend, new_engine, plain, name, kind):
    expected = plain(name)
    drafter = {
        "lookup": LookupDrafter,
        "model": lambda: small_model(backend),
        "oracle": lambda: Oracle(expected.tokens, lambda position, k: position % 37 == 0, length=31),
    }[kind]()
    # The cost scheduler reads the clock, so only the last policy is sure to verify any draft.
    for policy in [Policy(), EVERYTHING] if kind == "lookup" else [EVERYTHING]:
        request = answer(new_engine(drafters=[drafter]), PROMPT, SAMPLINGS[name], 520, policy=policy)
        assert outcome(request) == outcome(expected)
    assert (0 if kind == "lookup" else 200) < request.stats.accepted_draft < request.stats.proposed


def test_drafts_from_another_requests_reply(new_engine, plain):
    engine = new_engine(drafters=[LookupDrafter(history=4096)])
    answer(engine, PROMPT, replace(SAMPLED, seed=8), 40, policy=EVERYTHING)
    answer(engine, PROMPT, SAMPLED, 40, policy=EVERYTHING)
    request = answer(engine, PROMPT, SAMPLED, 60, policy=EVERYTHING)
    assert outcome(request) == outcome(plain("sampled"), 60)
    assert request.stats.accepted_draft > 30


@pytest.mark.parametrize("wrong_at", range(8))
def test_a_rejection_at_each_position(new_engine, plain, wrong_at):
    drafter = Oracle(plain("sampled").tokens, lambda position, k: k == wrong_at)
    request = answer(
        new_engine(drafters=[drafter]), PROMPT, SAMPLED, 1 + 6 * (wrong_at + 1), policy=EVERYTHING
    )
    assert outcome(request) == outcome(plain("sampled"), len(request.output))
    assert request.stats.accepted_lengths == {wrong_at: 6}


def test_rejections_under_a_sliding_window(backend):
    model = tiny_model(backend, "mistral")
    expected = answer(Engine(backend, model, context=512), PROMPT, SAMPLED, 80)
    drafter = Oracle(expected.tokens, lambda position, k: position % 5 == 0, length=30)
    engine = Engine(backend, model, context=512, drafters=[drafter])
    assert outcome(answer(engine, PROMPT, SAMPLED, 80, policy=EVERYTHING)) == outcome(expected)


@pytest.mark.parametrize("context", [1024, 256], ids=["roomy", "preempting"])
def test_a_mixed_batch_with_every_drafter_and_scheduler(backend, model, new_engine, context):
    policies = [
        Policy(),
        PLAIN,
        replace(EVERYTHING, drafters=("dspark",)),
        replace(EVERYTHING, drafters=("model",)),
        Policy(scheduler="threshold", drafters=("lookup",)),
        Policy(drafters=("dspark", "lookup")),
    ]
    jobs = [
        (PROMPT[: 11 * n] + random_tokens(3 + 4 * n, n), replace(SAMPLED, seed=n, temperature=n % 2), 50 - n)
        for n in range(len(policies))
    ]
    alone = [outcome(answer(new_engine(), *job)) for job in jobs]
    drafters = [LookupDrafter(), small_model(backend, context), block_drafter(backend, model, context)]
    engine = new_engine(context=context, drafters=drafters, chunk=24, sequences=5)
    requests = []
    for job, policy in zip(jobs, policies, strict=True):
        requests.append(engine.submit(*job, policy=policy))
        engine.step()
    drain(engine)
    assert [*map(outcome, requests)] == alone
    assert requests[1].stats.proposed == 0
    assert [*requests[2].stats.proposed_by, *requests[3].stats.proposed_by] == ["dspark", "model"]
    assert engine.runner.pool.available == context // 64


@pytest.mark.parametrize("kept", [1, 63, 64, 65, 69, 70, 100])
def test_a_cache_hit_of_any_length(new_engine, plain, kept):
    text = plain("sampled").tokens
    engine = new_engine(drafters=[Oracle(text, lambda position, k: k == 3)])
    answer(engine, PROMPT, SAMPLED, 40, policy=EVERYTHING)
    answer(engine, random_tokens(20, 5), SAMPLED, 4)  # another conversation in between
    prompt = [*text[:kept], text[kept] ^ 1, 9]
    warm = answer(engine, prompt, SAMPLED, 6)
    assert outcome(warm) == outcome(answer(new_engine(), prompt, SAMPLED, 6))
    assert (warm.stats.cached_tokens, warm.stats.prefill_tokens) == (kept, 2)


def test_the_same_prompt_again_and_side_by_side(new_engine, plain):
    engine = new_engine()
    requests = [engine.submit(PROMPT, SAMPLED, 70) for _ in range(2)]
    drain(engine)
    requests.append(answer(engine, PROMPT, SAMPLED, 70))
    assert all(outcome(request) == outcome(plain("sampled"), 70) for request in requests)
    assert requests[-1].stats.prefill_tokens == 1


@pytest.mark.parametrize(
    ("options", "max_tokens"),
    [({}, 0), ({"chunk": 7}, 6), ({"context": 192, "sequences": 2, "chunk": 24}, 6)],
    ids=["alone", "chunked", "preempted"],
)
def test_a_prompts_logprobs_are_those_that_its_tokens_had_when_drawn(new_engine, plain, options, max_tokens):
    expected = plain("sampled")
    engine = new_engine(drafters=[Oracle(expected.tokens, lambda position, k: k == 3)], **options)
    answer(engine, expected.tokens[:120], SAMPLED, 0)  # cached rows have no logits, so they must be fed again
    if max_tokens:
        engine.submit(random_tokens(60, 3), SAMPLED, 30, policy=EVERYTHING)
    request = answer(engine, expected.tokens[:120], SAMPLED, max_tokens, score_prompt=True)
    assert [each.token for each in request.prompt_logprobs] == expected.tokens[1:120]
    assert request.prompt_logprobs[69:] == expected.logprobs[:50]
    unscored = answer(new_engine(), expected.tokens[:120], SAMPLED, max_tokens)
    assert (outcome(request), request.finish_reason) == (outcome(unscored), "length")


@pytest.mark.parametrize("state", ["recurrent", "windowed"])
def test_a_prompts_logprobs_where_the_cache_resumes_only_at_marks(backend, state):
    if state == "recurrent":
        model = hybrid_architecture().build(backend, 2048)
        backend.load()
    else:
        model = tiny_model(backend, "mistral", context=2048)
    engine = Engine(backend, model, context=2048, sequences=2, chunk=40, rollback=Rollback(snapshots=2))
    drawn = answer(engine, PROMPT, SAMPLED, 30)
    scored = answer(engine, drawn.tokens[:-1], SAMPLED, 1, score_prompt=True)
    assert [*scored.prompt_logprobs[69:], *scored.logprobs] == drawn.logprobs


def test_a_draft_model_with_a_shorter_context_and_vocabulary(backend, new_engine, plain):
    drafter = small_model(backend, context=90, vocab_size=267)
    request = answer(new_engine(drafters=[drafter]), PROMPT, SAMPLED, 60, policy=EVERYTHING)
    assert max(request.tokens[:90]) >= 267
    assert outcome(request) == outcome(plain("sampled"), 60)
    assert request.stats.proposed and request.stats.no_draft >= 38


def test_the_target_as_its_own_drafter_is_never_wrong(backend, model, new_engine):
    """So the drafter has the target's noise and penalties, and its K/V survives pauses and cuts."""
    drafter = ModelDrafter(backend, model, context=1024, sequences=8)
    rules = Rules(dspark_confidence=0.12, min_avg_milli=9000, review_skip=5)
    policy = Policy(scheduler="threshold", rules=rules)
    stats = answer(new_engine(drafters=[drafter]), PROMPT, SAMPLED, 120, policy=policy).stats
    assert stats.accepted_draft == stats.proposed > 20
    assert stats.scheduler_skips
