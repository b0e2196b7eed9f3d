import json
import tomllib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from forerun.backends.cpu import cores
from forerun.bench.compare import Trial, acceptance_by_position, summarise
from forerun.bench.saving import save_settings
from forerun.bench.tune import SCHEDULING
from forerun.config.settings import Settings, user_file
from forerun.engine.statistics import Stats
from forerun.llm import LLM

CYCLE = Stats(cycles=1, cycle_tokens=1, gen_seconds=1.0)


def verdicts(random, gain, prompts=12, rounds=3):
    """For each prompt, each pair and all: 4% noise with heavy tails, on a machine whose speed wanders."""
    trials = []
    for _ in range(prompts):
        runs = np.exp(
            0.03 * random.standard_t(4, 2 * rounds + 1) + random.normal(0, 0.02, 2 * rounds + 1).cumsum()
        )
        trials.append(Trial(runs[::2].tolist(), (gain * runs[1::2]).tolist(), [CYCLE] * rounds, True))
    groups = [trials[start : start + size] for size in (1, 2, prompts) for start in range(0, prompts, size)]
    return [summarise(group, trials).significant for group in groups]


def test_noise_is_seldom_called_a_difference_and_a_difference_seldom_noise():
    random = np.random.default_rng(0)
    assert sum(any(verdicts(random, 1)) for _ in range(100)) <= 5
    assert sum(verdicts(random, 1, prompts=2, rounds=1)[-1] for _ in range(100)) <= 5
    assert sum(verdicts(random, 1.08)[-1] for _ in range(40)) >= 38


def test_steady_drift_cancels():
    trial = Trial([100, 121, 146.41], [220, 266.2], [CYCLE] * 2, True)
    result = summarise([trial], [trial])
    assert (result.speed_up, result.net_saved_ms) == pytest.approx((2, 1000))
    assert result.noise >= 1.21


def test_acceptance_by_position():
    stats = Stats(draft_depths=Counter({0: 5, 1: 2, 3: 2}), accepted_lengths=Counter({0: 6, 1: 2, 2: 1}))
    assert acceptance_by_position(stats) == [3 / 4, 1 / 2, 0]


@pytest.fixture
def flags(model, tmp_path):
    lines = [{"family": "$a\x1b", "prompt": "1212121"}, {"prompt": [5, 6, 5, 6, 5]}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return *model, "--prompts", tmp_path / "p.jsonl", "-n", 4, "--ignore-eos", "--repeats", 2


@pytest.fixture
def rig(monkeypatch):
    """`speed(settings)` decides each reply's tokens a second. Returns the settings of the timed ones."""

    def install(speed=lambda settings: 10, spoil=lambda settings: False):
        generate, seen, random = LLM.generate, [], np.random.default_rng(0)

        def rigged(llm, prompt):
            reply = generate(llm, prompt)
            seen.extend([llm.settings] * (llm.settings.max_tokens == 4))
            reply.stats.gen_seconds = 3 / (speed(llm.settings) * random.uniform(1, 1.02))
            return replace(reply, tokens=[0]) if spoil(llm.settings) else reply

        monkeypatch.setattr(LLM, "generate", rigged)
        return seen

    return install


def test_b_runs_between_two_runs_of_a(bench, flags, rig, tmp_path):
    seen = rig(lambda settings: 10 if settings.draft == ("none",) else 20)
    found = bench("spec", *flags, "--json", "--plot", tmp_path / "a.png")
    assert [settings.draft[0] for settings in seen] == ["none", "auto", "none", "auto", "none"] * 2
    assert [(each.get("prompt"), each["family"]) for each in found] == [
        *[(1, "$a\x1b"), (2, "")],
        *[(None, "$a\x1b"), (None, "all")],
    ]
    assert all(each["significant"] and each["speed_up"] == pytest.approx(2, 0.03) for each in found)
    assert found[-1]["net_saved_ms"] == pytest.approx(2 * 150, 0.05)
    assert (tmp_path / "a.png").stat().st_size


def test_equal_sides_are_marked_as_within_the_noise(bench, flags, rig):
    seen = rig()
    shown = bench("spec", *flags, "--baseline", "")
    assert len({*seen}) == 1
    assert shown.count("within noise") == 4 and "2 of 2" in shown and "\x1b" not in shown


def test_other_tokens_fail_only_where_the_same_are_promised(bench, flags, rig):
    rig(spoil=lambda settings: settings.draft == ("lookup",) or settings.quant == "none")
    message = bench("spec", *flags, "--also", "draft=lookup", status=1)
    assert message.endswith("between plain and draft=lookup, on prompt 1, 2")
    assert not any(
        each["output_match"] for each in bench("spec", *flags, "--baseline", "quant=none", "--json")
    )


@pytest.mark.parametrize(
    ("command", "more", "cause"),
    [
        ("spec", ("--baseline", "drfat=none"), "did you mean draft"),
        ("spec", ("--also", "system=x"), "same prompts"),
        ("spec", ("--also", "draft=dspark"), "needs a DSpark drafter"),
        ("spec", ("-n", 1), "nothing to time"),
        ("tune", ("--confidences", "0.5,2"), "--confidences"),
        ("tune", ("--thread-counts", 2), "for the cpu backend"),
        ("tune", ("--draft", "none"), "nothing to tune"),
    ],
)
def test_bad_comparisons(bench, flags, command, more, cause):
    assert cause in bench(command, *flags, *more, status=1)


@pytest.fixture
def saved(monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_config_path", lambda name: tmp_path / name)
    user_file().parent.mkdir()
    user_file().write_bytes(b"\xef\xbb\xbf# mine\r\ntop_k = 5 # few\r\nreview-skip = 9\r\ndspark = false\r\n")
    return user_file()


def test_tune_saves_the_winner_only_when_asked(bench, flags, rig, saved, monkeypatch, caplog):
    def speed(settings):
        cut = {0.3: 0.5, 0.6: 1.5}.get(settings.dspark_confidence, 1)
        return (
            10
            * (2 if settings.threads == 1 else 1)
            * cut
            * (0.8 if settings.no_draft_skip else 1)
            * (1.2 if settings.pauses else 1)
        )

    monkeypatch.setattr(cores, "thread_limit", lambda *_: 2)
    caplog.set_level("INFO", "forerun")
    seen, before = rig(speed), saved.read_bytes()
    flags = "tune", *flags, "--backend", "cpu", "-t", 2, "--confidences", "0.3,0.6"
    assert "Winner: scheduler=threshold threads=1 pauses=true dspark_confidence=0.6" in bench(*flags)
    assert saved.read_bytes() == before and seen[0].review_skip is None
    assert "2 threads)" in caplog.text and "1 thread)" in caplog.text
    *tried, last = bench(*flags, "--save", "--json")
    assert [each["stage"] for each in tried] == ["threads", "threshold", "threshold", "pauses", "pauses"]
    assert tomllib.loads(saved.read_text()) == last["winner"] | {"top_k": 5}
    settings = Settings.resolve()
    assert (settings.threads, settings.no_draft_skip, settings.review_skip) == (1, 0, 2)


def test_cost_stays_when_nothing_is_clearly_faster(bench, flags, rig, saved):
    rig(lambda settings: 10.05 if settings.scheduler else 10)
    saved.chmod(0o640)
    assert "Winner: scheduler=cost\n" in bench("tune", *flags, "--confidences", "0.5", "--save")
    assert saved.read_text() == "# mine\ntop_k = 5 # few\n"
    assert saved.stat().st_mode & 0o777 == 0o640


def test_saving_follows_a_link_and_makes_folders(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "new" / "file")
    save_settings(tmp_path / "link", {"threads": 3}, SCHEDULING)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "new" / "file").read_text() == "threads = 3\n"
