from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun.contracts.profile import cells_read
from tests.support import command
from tests.support.engines import random_tokens

BACKENDS = pytest.mark.parametrize(("backend", "value_bytes"), [("reference", 4), ("cpu", 2)])
REPLY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def bytes_by_op(stage):
    found = Counter()
    for op, _, nbytes in stage.ops:
        found[op.split()[0].rstrip("s")] += nbytes
    return found


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 9)), max_size=3), st.integers(0, 20))
def test_cells_that_several_rows_see_count_once(spans, window):
    rows = [(slot, cell) for slot, (start, count) in enumerate(spans) for cell in range(start, start + count)]
    seen = {(slot, at) for slot, cell in rows for at in range(cell + 1) if not window or cell - at < window}
    slots, cells = [slot for slot, _ in rows], [cell for _, cell in rows]
    assert cells_read(slots, cells, [cell + 1 for cell in cells], window) == len(seen)


@BACKENDS
def test_a_profile_counts_weights_and_the_window(folder, backend, value_bytes):
    with forerun.load(folder, backend=backend, threads=1, draft="none") as llm:
        profile = llm.generate(random_tokens(21), profile=True, **REPLY).profile
    assert [step.tokens for step in profile.prompt.steps + profile.reply.steps] == [1] * 6
    read = bytes_by_op(profile.reply)
    assert read["attention"] == (22 + 23 + 24 + 24 + 24) * 2 * (2 * 2 * 32 * value_bytes)
    weights = 2 * (2 * 128 + 2 * 64 + 3 * 256) * 128 + 288 * 128
    padding = 9 * 8 * 4096  # at most, for each of a matrix's streams
    least, most = (4 * weights,) * 2 if backend == "reference" else (weights * 34 // 32, weights + padding)
    assert 5 * least <= read["linear"] <= 5 * most


@BACKENDS
def test_a_profile_changes_no_token_and_tells_the_drafter_apart(hybrid, backend, value_bytes):
    prompt, options = random_tokens(9), REPLY | {"dspark_confidence": 0, "pauses": False}
    with forerun.load(hybrid, backend=backend, threads=1, draft="mtp") as llm:
        profiled, plain = llm.generate(prompt, profile=True, **options), llm.generate(prompt, **options)
    assert (plain.tokens, plain.profile) == (profiled.tokens, None)
    stage = profiled.profile.reply
    assert len(stage.steps) == profiled.stats.cycles
    assert sum(step.drafts for step in stage.steps) == profiled.stats.proposed > 0
    assert sum(step.tokens for step in stage.steps) == 5
    read = bytes_by_op(stage)
    assert read["delta_rule"] == len(stage.steps) * 3 * 4 * (4 * 16 * 32)
    assert read["convolve"] == len(stage.steps) * 3 * 4 * 3 * (2 * 32 + 128)
    assert read["draft:"] > 0
    for _, _, *parts, total in stage.steps:
        assert min(parts) >= 0 and sum(parts) <= total
    assert 0 < sum(op.seconds for op in stage.ops) <= sum(step.draft + step.execute for step in stage.steps)


def test_the_profile_is_printed_and_has_ds4s_variable(model):
    flags = "run", *model, "-p", "hi", "-n", 3, "--ignore-eos", "--draft", "none"
    done = command.forerun(*flags, "--json", env={"DS4_METAL_GRAPH_TOKEN_PROFILE": "1"})
    for expected in ("encode ms", "reply 2", "a reply token", "GB/s", "attention", "wall clock"):
        assert expected in done.stderr
    assert done.stdout.count('"execute_ms"') == 3
