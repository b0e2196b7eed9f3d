"""ds4's rules, cycle by cycle."""

import pytest

from forerun.config.settings import Settings
from forerun.contracts.drafter import Draft
from forerun.contracts.policy import DEFAULT_RULES, Policy
from tests.support.engines import Clock, Oracle, ScriptedEngine, answer

TEXT = list(range(0, 4000, 2))
EMPTY = {"c": 0.55, "w": 0.65}
"""First confidences below the threshold of 0.7: cold (a logit under 0.5), and warm."""


class Scripted(Oracle):
    """A letter of `EMPTY` gives no draft, and a digit is how many of five drafts are right."""

    def __init__(self, script, clock, seconds=0.0):
        super().__init__(TEXT, length=5)
        self.script, self.clock, self.seconds = iter(script), clock, seconds

    def draft(self, start):
        step = next(self.script, "5")
        self.clock.now += self.seconds
        self.chance, self.wrong = EMPTY.get(step, 0.9), lambda position, k: str(k) == step
        return super().draft(start)


def run(script, backend="metal", tokens=200, seconds=0.0, **rules):
    clock = Clock()
    engine = ScriptedEngine(TEXT, lambda rows: 0.01, clock, [Scripted(script, clock, seconds)])
    policy = Settings(dspark_confidence=0.7, verbose=True, **rules).policy(backend, ("oracle",))
    return answer(engine, TEXT[:10], max_tokens=tokens, policy=policy)


def story(request):
    """A character a cycle: the drafts accepted, `-` for no draft, `.` for a pause and `t` for the tail."""
    marks = {"pause": ".", "tail": "t", "": "-"}
    return "".join(
        str(cycle.accepted) if cycle.proposal.length else marks[cycle.proposal.skipped]
        for cycle in request.cycles
    )


@pytest.mark.parametrize("backend", DEFAULT_RULES)
@pytest.mark.parametrize(
    ("script", "with_pauses", "without"),
    [
        ("c", "-.......5", "-5"),  # cold, and low
        ("w", "-...5", "-5"),
        ("0c", "0-.......5", "0-5"),  # a rejected draft is no acceptance, and no empty draft
        ("2c", "2-....5", "2-5"),  # only short acceptances so far
        ("31c", "31-...5", "31-5"),
        ("1112", "1112..5", "1112..5"),  # a review: under 1.5 a cycle
        ("1122", "11225", "11225"),
        ("5w5w", "5-...5-....5", "5-5-....5"),  # half were empty; pauses do not count towards the window
        ("000c", "000-..5", "000-..5"),  # the review's pause replaces a longer one
        ("555w", "555-...5", "555-5"),  # a review that passes leaves the pause alone
        ("55550000", "55550000..5", "55550000..5"),  # each review starts afresh
    ],
)
def test_each_backends_pauses(backend, script, with_pauses, without):
    expected = with_pauses if backend in ("metal", "reference") else without
    if backend == "cpu":
        expected = expected.replace(".", "")
    assert story(run(script, backend)).startswith(expected)


def test_the_defaults_by_backend():
    table = {name: (rules.dspark_confidence, *rules[2:5]) for name, rules in DEFAULT_RULES.items()}
    assert table["metal"] == (0.6, 3, 4, 7)
    assert table["cuda"] == table["rocm"] == (0.7, 0, 0, 0)


@pytest.mark.parametrize(
    ("rules", "script", "expected"),
    [
        ({"pauses": False}, "cc0000", "--00005"),
        ({"no_draft_skip": 0}, "c", "-5"),
        ({"no_draft_skip": 9}, "c", "-.........5"),
        ({"no_draft_skip": 1, "short_accept_no_draft_skip": 2}, "1c", "1-..5"),
        ({"cold_low_confidence_skip": 5, "cold_low_confidence_milli": 700}, "w", "-.....5"),
        ({"review_window": 2, "review_skip": 1}, "11", "11.5"),
        ({"review_window": 0}, "1111", "1111..5"),
        ({"min_avg_milli": 1250}, "1112", "11125"),
        ({"slow_skip": 1, "no_draft_skip": 0}, "55ww", "55--..5"),
        # Each cycle drafts for 8 ms, and each accepted draft saves about 9.
        ({}, "2222", "22225"),
        ({"max_ms_per_accept_milli": 3900}, "2222", "2222....5"),
        ({"max_ms_per_accept_milli": 5000}, "2222", "22225"),
        ({"max_ms_per_accept_milli": 1}, "0000", "0000..5"),  # timing needs an accepted draft
        ({"max_extra_saved_ratio_milli": 300}, "2222", "2222....5"),
        ({"max_extra_saved_ratio_milli": 700}, "2222", "22225"),
        ({"max_extra_saved_ratio_milli": 700, "break_even_window": 2}, "10222", "10....2225"),
    ],
)
def test_each_setting(rules, script, expected):
    assert story(run(script, seconds=0.008, **rules)).startswith(expected)


def test_a_backend_without_pauses_can_be_given_them():
    assert story(run("c", "cuda", no_draft_skip=3, cold_low_confidence_skip=7)).startswith("-.......5")


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, "55ttttttttt"),
        ({"tail_min_tokens": 9}, "555ttt"),
        ({"tail_min_tokens": 0}, "5552"),
        ({"pauses": False}, "5552"),
    ],
)
def test_the_tail(rules, expected):
    assert story(run("", tokens=22, **rules)) == expected


@pytest.mark.parametrize(
    ("confidences", "threshold", "length"),
    [([0.8, 0.8, 0.8], 0.8, 3), ([0.9, 0.6, 0.9], 0.7, 1), ([0.0, 0.0, 0.0], 0, 3), ([], 1, 3)],
)
def test_the_cut_is_at_the_first_low_confidence(confidences, threshold, length):
    drafter = Oracle()
    drafter.draft = lambda start: Draft(TEXT[start : start + 3], [0.1] * 3, ["oracle"] * 3, confidences)
    engine = ScriptedEngine(TEXT, lambda rows: 0.01, Clock(), [drafter])
    rules = DEFAULT_RULES["metal"]._replace(dspark_confidence=threshold)
    answer(engine, TEXT[:10], max_tokens=50, policy=Policy(scheduler="threshold", rules=rules))
    assert engine.row_counts[1] == 1 + length


def test_statistics_have_ds4s_meanings():
    request = run("520w", tokens=26, seconds=0.002)
    assert story(request) == "520-...5ttttt"
    stats = request.stats.as_dict()
    expected = {
        "cycles": 13,
        "proposed": 20,
        "accepted_draft": 12,
        "accept_rate": 60,
        "avg_accept": 12 / 8,
        "tokens_per_cycle": 25 / 13,
        "full": 2,
        "partial": 1,
        "miss_first": 1,
        "no_draft": 4,
        "scheduler_skips": 3,
        "tail_skips": 5,
        "draft_len_hist": {"0": 9, "5": 4},
        "accepted_len_hist": {"0": 10, "2": 1, "5": 2},
    }
    assert {key: stats[key] for key in expected} == expected
    assert (stats["propose_ms"], stats["verify_ms"]) == pytest.approx((10, 130))
    assert stats["net_saved_ms"] == pytest.approx(12 * 10 - 10, rel=0.3)  # a plain step's time is an estimate


@pytest.mark.parametrize(
    ("given", "variables", "scheduler", "rules"),
    [
        ({}, {}, "cost", {}),
        ({"dspark": True}, {}, "threshold", {}),
        ({"dspark_confidence": 0}, {}, "threshold", {"dspark_confidence": 0}),
        ({"dspark": True, "scheduler": "cost"}, {}, "cost", {}),
        ({}, {"DS4_DSPARK_SCHEDULER": "0"}, "threshold", {"pauses": False}),
        ({}, {"DS4_DSPARK_SCHEDULER_NO_DRAFT_SKIP": "3"}, "threshold", {"no_draft_skip": 3}),
        ({}, {"DS4_DSPARK_SCHEDULER_WINDOW": "6"}, "threshold", {"review_window": 6}),
        ({"review_skip": 1}, {"DS4_DSPARK_SCHEDULER_SKIP": "6"}, "threshold", {"review_skip": 1}),
        ({}, {"DS4_DSPARK_SCHEDULER_SKIP": "", "DS4_DSPARK_STATS": "1"}, "cost", {}),
    ],
)
def test_ds4s_flags_and_variables_select_it(monkeypatch, given, variables, scheduler, rules):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    policy = Settings.resolve(given).policy("cuda", ("dspark", "lookup"))
    assert (policy.scheduler, policy.rules) == (scheduler, DEFAULT_RULES["cuda"]._replace(**rules))
    assert policy.drafters == (("dspark", "lookup") if scheduler == "cost" else ("dspark",))
