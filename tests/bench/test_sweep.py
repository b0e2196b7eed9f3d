import csv
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun.bench import sweep
from forerun.engine import Engine
from forerun.models.source import Source

DS4_COLUMNS = (
    "ctx_tokens,prefill_tokens,prefill_tps,gen_tokens,gen_tps,gen_first_ms,gen_steady_tokens,gen_steady_tps,"
    "kvcache_bytes"
)
SHORT = "--ctx-start", 30, "--step-incr", 34, "--ctx-max", 100, "--gen-tokens", 5
PNG = b"\x89PNG"


def test_frontiers():
    assert sweep.frontiers(2048, 7936, 2048, 1) == [2048, 4096, 6144, 7936]
    assert sweep.frontiers(1, 9, 2048, 1.5) == [1, 2, 3, 5, 8, 9]
    assert sweep.frontiers(5, 5, 1, 1) == [5]


@pytest.fixture(scope="module")
def source(folder):
    return Source(str(folder))


@given(st.integers(1, 9000))
def test_the_opening_is_that_of_the_whole_text(source, count):
    text = "nothing in the thing " * 600
    assert sweep.opening(source, text, count, False, None) == source.tokenizer.encode(text)[:count]


@pytest.mark.parametrize("name", ["folder", "hybrid"])
def test_each_probe_starts_from_the_frontiers_state(bench, request, monkeypatch, tmp_path, name):
    """The text is the model's own, so that a probe would follow it if it were let."""
    model, seen, submit = request.getfixturevalue(name), [], Engine.submit
    with forerun.load(model, backend="cpu", threads=1, draft="none") as llm:
        text = [7, *llm.generate([7], max_tokens=99, temperature=0, ignore_eos=True).tokens]
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "opening", lambda *_: text)
        patch.setattr(Engine, "submit", lambda *a, **k: seen.append(submit(*a, **k)) or seen[-1])
        (tmp_path / "text").write_text("x")
        flags = "--prompt-file", tmp_path / "text", "--speculate", "--json"
        rows = bench("sweep", "-m", model, "-t", 1, *SHORT, *flags)
    counts = [(row["ctx_tokens"], row["prefill_tokens"], row["gen_steady_tokens"]) for row in rows]
    assert counts == [(30, 30, 4), (64, 34, 4), (98, 34, 4), (100, 2, 4)]
    assert all(row["spec_tps"] > 0 for row in rows)
    page, state = (2 * 64 * 2 * (32 + 64) * 2, 0) if name == "folder" else (64 * 2 * (32 + 64) * 2, 56064)
    assert [row["kvcache_bytes"] for row in rows] == [pages * page + state for pages in (1, 1, 2, 2)]
    probes = [each for each in seen if len(each.output) == 5 and each.tokens[0] == 7]
    assert len(probes) == 8
    for probe in probes[::2]:
        with forerun.load(model, backend="cpu", threads=1, draft="none") as fresh:
            prompt = probe.tokens[: probe.prompt_length]
            assert fresh.generate(prompt, max_tokens=5, temperature=0, ignore_eos=True).tokens == probe.output


def test_an_interrupted_sweep_keeps_its_rows(bench, model, monkeypatch, tmp_path):
    step = Engine.step

    def interrupted(engine):
        if any(request.prompt_length == 98 for request in engine._queue.waiting):
            raise KeyboardInterrupt
        step(engine)

    monkeypatch.setattr(Engine, "step", interrupted)
    files = "--csv", tmp_path / "new" / "a.csv", "--plot", tmp_path / "a.png"
    shown = bench("sweep", *model, *SHORT, *files, status=130)
    assert [line.split()[0] for line in shown.splitlines()[-3:]] == ["context", "30", "64"]
    lines = (tmp_path / "new" / "a.csv").read_text().splitlines()
    assert lines[0] == DS4_COLUMNS
    assert [row["ctx_tokens"] for row in csv.DictReader(lines)] == ["30", "64"]
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


def test_a_model_without_a_tokenizer_is_swept_and_compared(bench, folder, tmp_path):
    (shutil.copytree(folder, tmp_path / "m") / "tokenizer.json").unlink()
    (tmp_path / "text").write_text("é" * 20, encoding="utf-8")
    model = "-m", tmp_path / "m", "-t", 1
    flags = "--prompt-file", tmp_path / "text", "--ctx-max", 40, "--gen-tokens", 0, "--csv", "-"
    header, row = bench("sweep", *model, *flags).splitlines()
    assert header == DS4_COLUMNS and row.startswith("40,40,")
    assert bench("spec", *model, "-n", 3, "--repeats", 1, "--json")[-1]["prompts"] == 12


def test_a_short_text_is_refused_with_its_count_and_costs_no_file(bench, model, tmp_path):
    (tmp_path / "text").write_bytes("\ufeff12345".encode())
    (tmp_path / "old.csv").write_text("kept")
    flags = "sweep", *model, *SHORT, "--csv", tmp_path / "old.csv"
    assert "only 5 tokens, but the sweep goes to 100" in bench(
        *flags, "--prompt-file", tmp_path / "text", status=1
    )
    assert "only 23 tokens" in bench(*flags, "--chat-prompt-file", tmp_path / "text", status=1)
    assert "would overwrite" in bench(*flags, "--prompt-file", tmp_path / "old.csv", status=1)
    assert (tmp_path / "old.csv").read_text() == "kept"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--ctx-start", 101), "beyond the last length"),
        (("--ctx-alloc", 105), "at least 106"),
        (("--step-mul", "0.5"), "--step-mul must be"),
        (("--step-incr", 1, "--ctx-max", 10**6), "frontiers"),
        (("--csv", "."), "ordinary file"),
        (("--csv", "-", "--json"), "both want stdout"),
        (("--plot", "a.svg"), ".png"),
        (("--snapshot-mb", 0), "--snapshot-mb"),
    ],
)
def test_bad_sweeps(bench, hybrid, flags, cause):
    assert cause in bench("sweep", "-m", hybrid, "--backend", "reference", *SHORT, *flags, status=1)


def test_rows_are_plotted_with_their_setup(bench, model, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_API_KEY", "secret")
    rows = bench("rows", *model, "--depth", 3, "--repeats", 1, "--plot", tmp_path / "a.png", "--json")
    assert rows[0]["setup"]["model"]["name"] == "tiny" and "secret" not in str(rows)
    assert b"NumPy reference" in (tmp_path / "a.png").read_bytes()
