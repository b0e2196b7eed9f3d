"""What the cost scheduler learns from: the cost curve, calibration, lookup and its blend with a block."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.contracts.drafter import Decoding, Draft
from forerun.contracts.policy import Policy
from forerun.drafters.lookup import LookupDrafter
from forerun.scheduling.blend import blend
from forerun.scheduling.calibration import Calibration, Calibrations
from forerun.scheduling.curve import CostCurve
from forerun.scheduling.odds import chance_of, log_odds
from tests.support.engines import GREEDY


@pytest.mark.parametrize("a_row", [0.01, 0.08, 0.4])
def test_the_curve_finds_the_price_of_rows_through_drift_noise_and_stalls(a_row):
    rolls, curve = random.Random(0), CostCurve()
    for step in range(1500):
        rows, level = rolls.choice([1, 2, 4, 8, 12]), 0.01 * (1.3 + 0.3 * math.sin(step / 50))
        stall = 30 if step % 100 == 50 else 1
        curve.record(rows, level * (1 + a_row * (rows - 1)) * rolls.gauss(1, 0.04) * stall)
    assert [curve.steps(rows) for rows in (1, 4, 8)] == pytest.approx(
        [1, 1 + 3 * a_row, 1 + 7 * a_row], rel=0.06
    )
    assert curve.step_seconds == pytest.approx(level, rel=0.12)


@given(st.lists(st.tuples(st.integers(1, 600), st.floats(0, 100)), max_size=20))
def test_more_rows_never_look_cheaper(steps):
    curve = CostCurve()
    for rows, seconds in steps:
        curve.record(rows, seconds)
    costs = [curve.steps(rows) for rows in (*range(1, 40), 500, 600)]
    assert costs == sorted(costs) and costs[0] == 1 and 0 < curve.step_seconds < math.inf


@pytest.mark.parametrize(("shift", "slope"), [(0, 1), (-2, 1), (1, 0.5)])
def test_calibration_finds_the_true_chances(shift, slope):
    rolls, calibration = random.Random(0), Calibration()
    errors = []
    for _ in range(3000):
        claimed = rolls.uniform(0.05, 0.95)
        true = chance_of(shift + slope * log_odds(claimed))
        errors.append(abs(calibration.chance(claimed) - true))
        calibration.learn(claimed, rolls.random() < true)
    assert sum(errors[500:]) / 2500 < 0.05


def test_only_guesses_that_were_reached_are_judged():
    calibrations, draft = Calibrations(), Draft([1, 2, 3], [0.5] * 3, ["right", "wrong", "unreached"])
    calibrations.settle(draft, [1, 9, 3])
    right, wrong, unreached = (
        calibrations.survivals(Draft([1], [0.5], [name]), 0)[0] for name in draft.sources
    )
    assert wrong < unreached == 0.5 < right


def observed(tokens, prompt_length=None, drafter=None):
    drafter = drafter or LookupDrafter()
    sequence = Decoding(list(tokens), prompt_length or len(tokens), GREEDY, 9999, Policy(), [drafter])
    drafter.observe(sequence)
    drafter.run_deferred()
    return drafter, sequence


def looked_up(tokens, limit=4, **options):
    drafter, sequence = observed(tokens, **options)
    return drafter.propose([sequence], [limit], 0.0)[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcdef", ""),
        ("abcdefg.ab", "cdef"),
        ("abc1234 xbc5678 abc", "1234"),  # the longer match, though it is older
        ("1ab-... 2ab+... 3ab-... 4ab+... 5ab-... 6ab+... 7ab+... 8ab-... 9ab+... 0ab", "+..."),
        ("aaaa", "aaaa"),
        ("abab", "abab"),
    ],
)
def test_lookup_continues_the_best_match(text, expected):
    assert bytes(looked_up(text.encode()).tokens).decode() == expected


def test_lookup_learns_how_far_to_trust_a_match():
    rolls = random.Random(0)
    noise, probe = [rolls.randrange(40) for _ in range(1500)], [100, 101, 102, 103, 100, 101]
    wary, _ = observed(noise, prompt_length=1)
    fresh = looked_up(probe, prompt_length=1).chances[0]
    assert looked_up(probe, prompt_length=1, drafter=wary).chances[0] < fresh / 2


@given(st.lists(st.integers(0, 3), min_size=3, max_size=60), st.integers(1, 9))
def test_lookup_is_the_same_however_the_tokens_arrive(tokens, stride):
    drafter, sequence = observed(tokens[:2], prompt_length=1)
    for start in range(2, len(tokens), stride):
        drafter.propose([sequence], [5], 0.0)
        sequence.tokens += tokens[start : start + stride]
        drafter.observe(sequence)
    assert drafter.propose([sequence], [4], 0.0) == [looked_up(tokens, prompt_length=1)]


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=14), min_size=2, max_size=4), st.data())
def test_lookup_is_the_same_in_text_that_repeats_itself(phrases, data):
    text = data.draw(st.lists(st.sampled_from(phrases), min_size=4, max_size=12))
    tokens = [token for phrase in text for token in phrase]
    drafter, sequence = observed(tokens[:2], prompt_length=1)
    while len(sequence.tokens) < len(tokens):
        drafter.propose([sequence], [31], 0.0)
        sequence.tokens += tokens[len(sequence.tokens) :][: data.draw(st.integers(1, 20))]
    assert drafter.propose([sequence], [9], 0.0) == [looked_up(tokens, 9, prompt_length=1)]


def blended(guesses, chance, limit=6, branches=False):
    drafter, sequence = observed(b"the quick brown fox jumps over it; the quick brown fox")
    draft = Draft(list(guesses), [chance] * len(guesses), ["block"] * len(guesses))
    return blend(draft, drafter.hint(sequence), "lookup", limit, 0.0, branches)


def test_agreement_raises_chances_and_lookup_goes_on():
    draft = blended(b" ju", 0.6)
    assert (bytes(draft.tokens), draft.sources) == (b" jumps", ["block"] * 3 + ["lookup"] * 3)
    assert min(draft.chances[:3]) > 0.8


def test_a_long_match_overrules_a_doubtful_block_but_not_a_sure_one():
    doubtful, sure = blended(b" ran", 0.3), blended(b" ran", 0.99, limit=4)
    assert (bytes(doubtful.tokens), doubtful.sources) == (b" jumps", ["block"] + ["lookup"] * 5)
    assert bytes(sure.tokens) == b" ran" and sure.chances[1] < 0.99


def test_in_a_tree_lookup_is_a_branch_beside_the_block():
    draft = blended(b" ran", 0.8, limit=31, branches=True)
    ours, theirs = draft.follow(b" ra"), draft.follow(b" jumps")
    assert [draft.sources[guess] for guess in ours] == ["block"] * 3
    assert [draft.sources[guess] for guess in theirs] == ["block"] + ["lookup"] * 5


def test_a_tree_is_ranked_and_learnt_from_along_the_path_that_came_true():
    names = ["wrong", "unreached", "right", "wrong"]
    calibrations, draft = Calibrations(), Draft([1, 2, 3, 4], [0.5, 0.9, 0.4, 0.9], names, (), [-1, 0, -1, 2])
    assert calibrations.ranked(draft, 0.39) == (draft, pytest.approx([0.5, 0.45, 0.4]))
    for _ in range(3):
        calibrations.settle(draft, [3, 2])
    ranked, worths = calibrations.ranked(draft, 0)
    assert ranked.tokens[0] == 3 and worths == sorted(worths, reverse=True) and ranked.follow([3, 4])[0] == 0
    assert calibrations.correction("unreached") == (0, 1) and len(ranked.follow([1, 2])) == 2
