"""The `cost` scheduler in the real loop, on a scripted model and a clock that only the script moves."""

import random

import pytest

from forerun.contracts.drafter import Draft
from forerun.contracts.policy import Policy, Rollback
from forerun.contracts.state import Recurrent
from forerun.drafters.lookup import LookupDrafter
from tests.support.engines import EVERYTHING, GREEDY, Clock, Oracle, ScriptedEngine, answer, drain

TEXT = list(range(0, 16000, 2))
STEP = 0.01


def gentle(rows):
    return STEP * (1 + 0.07 * (rows - 1))


def steep(rows):
    return STEP * (1 + 0.5 * (rows - 1))


class Paid(Oracle):
    """Takes `steps` of the clock to draft, and `late` for each token that it has not yet read."""

    pace = "block"

    def __init__(self, clock, steps, *arguments, late=0.0, **options):
        super().__init__(*arguments, **options)
        self.clock, self.steps, self.late, self.read = clock, steps, late, {}

    def backlog(self, sequence):
        return len(sequence.tokens) - self.read.get(sequence, 0) if self.late else 0

    def propose(self, sequences, limits, floor):
        self.clock.now += STEP * (self.steps + self.late * sum(map(self.backlog, sequences)))
        self.read |= {sequence: len(sequence.tokens) + self.length for sequence in sequences}
        return super().propose(sequences, limits, floor)


def speed_up(engine, tokens=256, prompt=10, **options):
    request = answer(engine, engine.text[:prompt], max_tokens=tokens, **options)
    assert request.tokens == engine.text[: prompt + tokens]
    return request.stats.gen_tps * STEP


def sometimes(share, seed=0):
    rolls = random.Random(seed)
    return lambda position, k: rolls.random() > share


@pytest.mark.parametrize("seconds", [gentle, steep])
@pytest.mark.parametrize("steps", [None, 0.15, 0.5])
def test_a_useless_drafter_costs_under_three_percent(seconds, steps):
    clock, wrong = Clock(), sometimes(0)
    drafter = Paid(clock, steps, TEXT, wrong) if steps else Oracle(TEXT, wrong)
    engine = ScriptedEngine(TEXT, seconds, clock, [drafter])
    first, second = speed_up(engine), speed_up(engine)
    assert first > (0.97 if seconds is gentle else 0.95)  # the first reply also finds out what rows cost
    assert second > 0.98


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0.2, 0.35), (0.3, 1, 1)])
def test_a_free_drafter_is_asked_less_often_only_once_it_is_discredited(share, least, most):
    drafter = Oracle(TEXT, sometimes(share))
    request = answer(ScriptedEngine(TEXT, gentle, Clock(), [drafter]), TEXT[:10], max_tokens=600)
    assert least - 0.02 < drafter.calls / request.stats.cycles <= most


def test_a_drafter_that_is_right_but_too_slow_is_dropped():
    clock = Clock()
    engine = ScriptedEngine(TEXT, gentle, clock, [Paid(clock, 3, TEXT, length=2)])
    assert speed_up(engine, 1000) > 0.97


@pytest.mark.parametrize("steps", [None, 0.15])
def test_a_drafter_that_comes_good_is_found_again(steps):
    clock = Clock()

    def wrong(position, k):
        return position < 1000

    drafter = Paid(clock, steps, TEXT, wrong) if steps else Oracle(TEXT, wrong)
    request = answer(ScriptedEngine(TEXT, gentle, clock, [drafter]), TEXT[:10], max_tokens=2000)
    assert request.stats.accepted_draft > 700


def test_a_cold_start_and_an_unlucky_opening_do_not_pause_a_good_drafter():
    class Cold(Paid):
        def propose(self, *arguments):
            self.steps = 0.2 if self.calls else 5
            self.chance = 0.1 if self.calls < 4 else 0.9
            return super().propose(*arguments)

    clock = Clock()
    drafter = Cold(clock, 0, TEXT, lambda position, k: position < 16)
    request = answer(ScriptedEngine(TEXT, gentle, clock, [drafter]), TEXT[:10], max_tokens=60)
    assert drafter.calls >= request.stats.cycles - 2 and request.stats.accepted_draft > 40


def test_no_trial_is_worth_a_long_prompts_backlog():
    clock = Clock()
    drafter = Paid(clock, 0.4, TEXT, sometimes(0), late=0.05)
    engine = ScriptedEngine(TEXT, gentle, clock, [drafter])
    assert speed_up(engine, prompt=4000) > 0.99
    assert not drafter.calls
    speed_up(engine)
    assert drafter.calls


@pytest.mark.parametrize("seconds", [gentle, steep, lambda rows: STEP * (1 + 0.6 * ((rows - 1) // 4))])
@pytest.mark.parametrize("share", [0.5, 0.8, 0.95])
def test_it_is_near_the_best_fixed_length_whatever_the_drafter_claims(seconds, share):
    def run(length, policy):
        clock = Clock()
        misses = sometimes(share)
        wrong = [misses(position, 0) for position in range(len(TEXT))]
        drafter = Paid(clock, 0.1, TEXT, lambda position, k: wrong[position], length=length, chance=0.7)
        return speed_up(ScriptedEngine(TEXT, seconds, clock, [drafter]), 1500, policy=policy)

    best = max(1, *(run(length, EVERYTHING) for length in (1, 2, 3, 5, 7, 11, 15)))
    assert run(15, Policy()) > 0.95 * best


@pytest.mark.parametrize("mode", ["replay", "checkpoint"])
@pytest.mark.parametrize(("seconds", "least"), [(gentle, 1.8), (steep, 0.97)])
def test_the_step_that_replays_accepted_drafts_is_priced(mode, seconds, least):
    clock, misses = Clock(), sometimes(0.8)
    wrong = [misses(position, 0) for position in range(len(TEXT))]
    drafter = Paid(clock, 0.1, TEXT, lambda position, k: wrong[position], length=15, chance=0.7)
    recurrent = {"state": [Recurrent(1, 1, 1, 1, 1, False)], "rollback": Rollback(mode)}
    assert speed_up(ScriptedEngine(TEXT, seconds, clock, [drafter], **recurrent), 800) > least


def test_rows_go_to_the_sequence_that_is_likelier_to_use_them():
    class Uneven(Oracle):
        def propose(self, sequences, limits, floor):
            drafts = []
            for sequence in sequences:
                self.chance = 0.95 if sequence.tokens[0] else 0.2
                self.wrong = sometimes(self.chance, len(sequence.tokens))
                drafts.append(self.draft(len(sequence.tokens)))
            return drafts

    engine = ScriptedEngine(TEXT, gentle, Clock(), [Uneven(TEXT)])
    poor, good = (engine.submit([first, *TEXT[1:10]], GREEDY, 2000) for first in (0, 1))
    for _ in range(100):
        engine.step()
    assert poor.stats.proposed <= 100 < 500 < good.stats.proposed
    drain(engine)


def test_lookup_goes_on_past_a_block_and_spares_it_where_it_is_sure():
    clock, text = Clock(), TEXT[:300] * 3
    block = Paid(clock, 0.5, text)
    engine = ScriptedEngine(text, gentle, clock, [LookupDrafter(), block])
    request = answer(engine, text[:10], max_tokens=880, policy=Policy(trace=True))
    new, repeated = request.cycles[5:30], request.cycles[-9:-1]
    assert all(cycle.proposal.draft.sources == ["oracle"] * 7 for cycle in new)
    assert all(cycle.accepted > 15 and "oracle" not in cycle.proposal.draft.sources for cycle in repeated)
    assert any(set(cycle.proposal.draft.sources) == {"oracle", "lookup"} for cycle in request.cycles)


def test_claims_that_are_no_probabilities_do_no_harm():
    class Broken(Oracle):
        def draft(self, start):
            return Draft([1, 1, 1], [float("nan"), -1, float("inf")], [self.name] * 3)

    assert speed_up(ScriptedEngine(TEXT, gentle, Clock(), [Broken()])) > 0.99


class Forked(Oracle):
    """Its first guess is right three times in four. Half its drafts have the runner-up, right otherwise."""

    def draft(self, start):
        true, wrong = self.text[start : start + 2], self.wrong(start, 0)
        tokens = [true[0] ^ wrong, true[1], true[0] ^ (not wrong)]
        return Draft(tokens, [0.75, 0.99, 0.25], [self.name] * 3, (), [-1, 0, -1]).cut(1 + self.calls % 4)


@pytest.mark.parametrize(("a_row", "least", "most"), [(0.03, 0.45, 0.55), (0.45, 0, 0.05)])
def test_drafts_branch_only_where_rows_are_cheap(a_row, least, most):
    engine = ScriptedEngine(
        TEXT, lambda rows: STEP * (1 + a_row * (rows - 1)), Clock(), [Forked(TEXT, sometimes(0.75))]
    )
    request = answer(engine, TEXT[:10], max_tokens=600)
    assert request.tokens == TEXT[:610] and request.stats.accepted_draft > 100
    assert least <= request.stats.tree_cycles / request.stats.cycles <= most
