import json
import re
import tracemalloc
from pathlib import Path

import pytest

import forerun
from forerun.config.settings import ROWS, Settings
from forerun.loading.plan import LoadPlan
from forerun.scheduling import learnt
from forerun.util import memory
from forerun.weights.model_cache import ModelCache
from tests.support.converted import converted_path
from tests.support.tiny import tiny_folder

DOCS = Path(__file__).resolve().parents[2] / "docs"
GREEDY = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}


def plan(folder, **settings):
    return LoadPlan(Settings.resolve({"model": folder, **settings}))


@pytest.mark.parametrize(
    ("draft", "with_model", "expected"),
    [
        ("auto", False, ("lookup",)),
        ("auto", True, ("model", "lookup")),
        ("model", True, ("model",)),
        ("lookup", True, ("lookup",)),
        ("none", False, ()),
    ],
)
def test_drafters_change_no_token(folder, llm, draft, with_model, expected):
    settings = {"draft": draft, "draft_model": folder if with_model else None}
    assert plan(folder, **settings).drafters == expected
    with forerun.load(folder, **settings) as drafting:
        reply = drafting.generate("Hello", **GREEDY)
    assert reply.tokens == llm.generate("Hello", speculate=False, **GREEDY).tokens
    assert expected or reply.stats.proposed == 0


def test_a_gguf_with_a_short_context_drafts_for_a_folder(folder, llm, tmp_path):
    expected = llm.generate("Hello", **GREEDY).tokens
    for drafter in (
        converted_path("qwen3"),
        tiny_folder("llama", tmp_path, max_position_embeddings=32, vocab_size=320),
    ):
        with forerun.load(folder, draft="model", draft_model=drafter) as drafting:
            assert drafting.generate("Hello", **GREEDY).tokens == expected


def test_a_gguf_is_not_rounded_and_says_so(caplog):
    forerun.load(converted_path("qwen3"), quant="q4_0", backend="reference", context=64).close()
    assert "--quant has no effect" in caplog.text


def test_drafting_with_a_model_needs_one(folder):
    with pytest.raises(forerun.SettingsError, match="--draft-model"):
        forerun.load(folder, draft="model")


def test_the_plan_counts_the_drafter(folder):
    alone, drafted = plan(folder).needs(1024), plan(folder, draft_model=folder).needs(1024)
    assert alone.drafter == 0
    assert drafted.drafter > alone.weights + alone.key_values
    assert alone.key_values >= 1024 * 2 * 2 * 64 * 2  # layers, K and V, width, two bytes


def test_the_default_context_gives_way(folder, monkeypatch, caplog):
    room = plan(folder).needs(1024).total
    monkeypatch.setattr(memory, "available_memory", lambda: room)
    with forerun.load(folder) as llm:
        assert llm.context == 1024
    assert "lowered from 4096 to 1024" in caplog.text


def test_a_huge_context_is_refused_before_anything_is_allocated(folder, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 1 << 30)
    plan(folder)  # imports
    tracemalloc.start()
    try:
        with pytest.raises(forerun.CapacityError, match=r"context of 10000000 needs .* 1\.00 GiB"):
            forerun.load(folder, context=10_000_000)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_reply_ends_with_the_context(folder):
    with forerun.load(folder, context=40, ignore_eos=True) as llm:
        reply = llm.generate([5] * 30, max_tokens=1000)
    assert (reply.finish_reason, len(reply.tokens)) == ("length", 10)


def test_a_model_without_a_tokenizer_runs_on_ids(tmp_path):
    (tiny_folder("llama", tmp_path) / "tokenizer.json").unlink()
    with forerun.load(tmp_path) as llm:
        reply = llm.generate([5, 6], max_tokens=4)
        assert (len(reply.tokens), reply.text) == (4, "")
        with pytest.raises(forerun.ModelError, match="no tokenizer"):
            llm.generate("text")


def test_thinking_and_tools_reach_the_template(tmp_path):
    template = "{{ raise_exception(enable_thinking ~ ' ' ~ tools | tojson) }}<tool_call>{{ tool_calls }}"
    (tiny_folder("llama", tmp_path) / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template})
    )
    with forerun.load(tmp_path) as llm, pytest.raises(forerun.PromptError, match=r'False \[{.*"name": "a"'):
        llm.generate("Hello", think=False, tools=[{"title": "a", "type": "object"}])


def test_the_manuals_python_examples_run(folder, monkeypatch, capsys):
    monkeypatch.setenv("FORERUN_MODEL", str(folder))
    monkeypatch.setenv("FORERUN_MAX_TOKENS", "16")
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(examples) > 4
    names = {}
    for example in examples:
        exec(example, names)
    assert "too long: " in capsys.readouterr().out


def test_the_manual_lists_every_setting():
    """Each in a table's row of its own, with all its flags."""
    lines = (DOCS / "settings.md").read_text(encoding="utf-8").splitlines()
    for name, row in ROWS.items():
        line = "".join(line for line in lines if line.startswith(f"| `{name}`"))
        assert set(row.flags) <= set(re.findall(r"`(-[^` ]+)", line)), name


def test_what_the_scheduler_learnt_is_read_at_the_next_start_unless_damaged(tmp_path, monkeypatch):
    folder, restored = tiny_folder("llama", tmp_path), []
    monkeypatch.setattr(learnt, "restore", lambda scheduler, data: restored.append(data))

    def files_after(wanted):
        with forerun.load(folder, backend="reference", scheduler_cache=wanted) as llm:
            llm.generate([5, 6], max_tokens=6, ignore_eos=True)
        return [*ModelCache(folder / "model.safetensors").folder.glob("*.learnt")]

    assert not files_after(False)
    [file] = files_after(True)
    saved = file.read_bytes()
    assert not restored and files_after(True) == [file] and saved.endswith(restored.pop())
    file.write_bytes(saved[:-9])
    assert files_after(True) and not restored
