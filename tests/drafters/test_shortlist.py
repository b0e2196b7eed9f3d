"""A drafter that guesses a token at a time reads only part of a large head, while the text allows."""

import pytest

import forerun
from forerun.config.settings import Settings
from forerun.drafters import shortlist
from forerun.loading.plan import LoadPlan
from tests.support.converted import converted_path
from tests.support.trained import TRAINED, target_folder

OPTIONS = {
    "dspark_confidence": 0,
    "pauses": False,
    "verbose": True,
    "ignore_eos": True,
    "max_tokens": 10,
    "context": 64,
}
LEFT_OUT = range(100, 280)


@pytest.fixture(params=["mtp", "eagle3"])
def settings(request, tmp_path):
    own = {"model": converted_path("qwen35-x2-mtp")}
    if request.param == "eagle3":
        own = {"model": target_folder(tmp_path / "target"), "mtp": TRAINED / "eagle3-deepspec"}
    return own | {"draft": request.param, "backend": "reference"}


def shorten(monkeypatch):
    monkeypatch.setattr(shortlist, "COMMON", LEFT_OUT.start)
    monkeypatch.setattr(shortlist, "MARKERS", 288 - LEFT_OUT.stop)


def test_it_guesses_the_same_among_its_tokens_and_gives_way_to_other_texts(settings, monkeypatch):
    common, rare = [[seed, 3 + seed, 283, 50] for seed in range(10, 14)], [150, 151, 152, 9]

    def replies():
        with forerun.load(**settings, **OPTIONS, temperature=1, seed=2, min_p=0) as llm:
            return [*(llm.generate(prompt, max_tokens=4) for prompt in common), llm.generate(rare)]

    whole = replies()
    shorten(monkeypatch)
    short = replies()
    assert [reply.tokens for reply in short] == [reply.tokens for reply in whole]
    *firsts, last = (
        [reply.cycles[0].proposal.draft.tokens for reply in pair] for pair in zip(short, whole, strict=True)
    )
    assert last[0] == last[1] and any(token in LEFT_OUT for token in last[0])
    assert not any(token in LEFT_OUT for ours, _ in firsts for token in ours)
    kept = [ours[0] == theirs[0] for ours, theirs in firsts if theirs[0] not in LEFT_OUT]
    assert kept and all(kept)


def test_it_is_kept_and_counted_only_where_it_pays(settings, monkeypatch):
    def drafter_bytes():
        return LoadPlan(Settings.resolve(settings)).needs(256).drafter

    without = drafter_bytes()
    shorten(monkeypatch)
    assert drafter_bytes() > without
    monkeypatch.setattr(shortlist, "LEAST_SAVING", 0.5)
    assert drafter_bytes() == without
