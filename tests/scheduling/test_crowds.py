"""The `cost` scheduler where a step is so short that the host's work counts, as on a graphics card."""

import pytest

from forerun.drafters.lookup import LookupDrafter
from tests.support.engines import GREEDY, PLAIN, Clock, Oracle, ScriptedEngine, drain

TEXT = list(range(0, 16000, 2))
STEP = 0.001


def card(rows):
    return STEP * (1 + 0.004 * rows)


def spend(drafter, clock, steps):
    """Makes it take so many steps for each sequence that it is asked about. Returns their list."""
    propose, asked = drafter.propose, []

    def slow(sequences, limits, floor):
        clock.now += STEP * steps * len(sequences)
        asked.extend(sequences)
        return propose(sequences, limits, floor)

    drafter.propose = slow
    return asked


def seconds_for(engine, clock, count, tokens, **options):
    start = clock.now
    requests = [engine.submit([n, *engine.text[1:4]], GREEDY, tokens, **options) for n in range(count)]
    drain(engine)
    assert all(request.output == engine.text[4 : 4 + tokens] for request in requests)
    return clock.now - start


def speed_up(drafter, clock, count=32, tokens=400, text=TEXT):
    engine = ScriptedEngine(text, card, clock, [drafter], context=1 << 16, sequences=count)
    plain = seconds_for(engine, clock, count, tokens, policy=PLAIN)
    return plain / seconds_for(engine, clock, count, tokens)


def test_each_of_32_sequences_gets_a_whole_block_where_rows_are_cheap():
    assert speed_up(Oracle(TEXT), Clock()) > 0.9 * 8 * card(32) / card(256)


@pytest.mark.parametrize("pace", ["free", "block"])
def test_a_drafter_that_is_right_but_takes_too_long_for_a_crowd_is_dropped(pace):
    clock, drafter = Clock(), Oracle(TEXT, length=1)
    drafter.pace = pace
    spend(drafter, clock, 0.05)
    assert speed_up(drafter, clock) > 0.97
    assert speed_up(drafter, clock, count=2) > 1.6


def test_drafts_that_help_only_a_few_do_not_hold_up_the_rest():
    class Partial(Oracle):
        def propose(self, sequences, limits, floor):
            return [self.draft(len(s.tokens)).cut(7 * (s.tokens[0] < 8)) for s in sequences]

    clock, drafter = Clock(), Partial(TEXT)
    spend(drafter, clock, 0.025)
    assert speed_up(drafter, clock, tokens=1000) > 0.95


def test_lookup_that_does_not_pay_for_all_is_still_asked_where_it_copies():
    clock, lookup = Clock(), LookupDrafter()
    text = [*TEXT[:400], *TEXT[:400]]
    engine = ScriptedEngine(text, card, clock, [lookup])
    asked = spend(lookup, clock, 0.5)
    request = engine.submit(text[:10], GREEDY, 750)
    while len(request.tokens) < 400:
        engine.step()
    assert len(asked) < 15
    drain(engine)
    assert request.stats.accepted_draft > 320
