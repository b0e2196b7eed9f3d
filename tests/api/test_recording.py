import json
import logging
import os
import stat
import sys

import pytest

import forerun
from forerun.contracts.errors import PromptError, SettingsError
from forerun.generation.recording import PATTERN, Recorder, read_recorded

SETTINGS = {"backend": "reference", "max_tokens": 4, "ignore_eos": True, "temperature": 0}


def recorded_in(folder):
    return sorted(map(read_recorded, folder.glob(PATTERN)))


def test_a_conversation_is_one_private_file_however_many_turns_it_has(folder, tmp_path):
    kept, first = tmp_path / "new" / "kept", [5, 6, 7]
    with forerun.load(folder, record=kept, **SETTINGS) as llm:
        second = [*first, *llm.generate(first).tokens, 8, 9]
        whole = second + llm.generate(second).tokens
        other = llm.generate("Grüß dich <|im_end|>")
        prompt = llm.tokenizer.encode_chat([{"role": "user", "content": "Grüß dich <|im_end|>"}])
    chat, turns = recorded_in(kept)
    assert turns[:2] == (whole, [(3, 7), (9, 13)])
    assert chat[:2] == (prompt + other.tokens, [(len(prompt), len(prompt) + 4)])
    assert "Grüß dich" in chat.text
    assert len(os.listdir(kept)) == 2  # noqa: PTH208
    if sys.platform != "win32":
        assert {stat.S_IMODE(path.stat().st_mode) for path in (kept, *kept.iterdir())} == {0o700, 0o600}


def test_it_is_off_by_default_and_no_request_turns_it_on(llm, tmp_path):
    assert llm.settings.record is None
    with pytest.raises(SettingsError, match="record cannot change from one request to the next"):
        llm.generate("Hello", record=str(tmp_path))


def test_a_full_folder_keeps_what_it_has_and_says_so_once(llm, tmp_path, caplog):
    for _ in range(2):  # the second counts what the first wrote
        recorder = Recorder(tmp_path, 1000, "model", llm.tokenizer)
        with caplog.at_level(logging.WARNING):
            for number in range(20):
                recorder.add([number] * 10, [40, 41])
            recorder.close()
    assert 700 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1000
    assert recorded_in(tmp_path)[0].tokens[0] == 0
    assert ["--record-space-mb" in each.message for each in caplog.records] == [True, True]


def test_a_folder_that_fails_costs_a_notice_or_an_error_at_the_start(folder, llm, tmp_path, caplog):
    kept = tmp_path / "kept"
    recorder = Recorder(kept, 1000, "model", llm.tokenizer)
    kept.rmdir()
    kept.touch()
    recorder.add([1], [2, 3])
    recorder.close()
    assert f"cannot write to {kept}" in caplog.text
    with pytest.raises(SettingsError, match="--record cannot use the folder"):
        forerun.load(folder, record=kept, **SETTINGS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "has format 2"),
        ({"replies": [[1, 4]]}, "is not a conversation"),
        ({"replies": [[2, 1]]}, "is not a conversation"),
        ({"replies": []}, "is not a conversation"),
        ({"tokens": [1, -2, 3]}, "is not a conversation"),
        ({"tokens": "abc"}, "is not a conversation"),
        ({"text": None}, "is not a conversation"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, changes, cause):
    path, record = (
        tmp_path / "a.json",
        {"version": 1, "text": "abc", "replies": [[1, 3]], "tokens": [1, 2, 3]},
    )
    path.write_text(json.dumps(record))
    assert read_recorded(path) == ([1, 2, 3], [(1, 3)], "abc")
    path.write_text(json.dumps(record | changes))
    with pytest.raises(PromptError, match=rf"a\.json {cause}"):
        read_recorded(path)
