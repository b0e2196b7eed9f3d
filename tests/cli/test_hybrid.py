"""Qwen3.5 as a user meets it: a multimodal folder, its chat template, and ds4's and lucebox's names."""

import json
import os
import shutil
from pathlib import Path

import pytest

import forerun as package
from forerun.cli import run
from forerun.config.settings import Settings
from forerun.loading.plan import LoadPlan
from forerun.util import memory
from tests.support.command import forerun, records
from tests.support.converted import converted_path
from tests.support.hybrid import hybrid_folder

OPTIONS = {"max_tokens": 30, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return hybrid_folder(tmp_path_factory.mktemp("hybrid"), multimodal=True, mtp=True, eos_token_id=99)


def test_ds4s_flags_with_luceboxs_variables(hybrid):
    env = {f"DFLASH_SINGLE_CHAIN_{name}": "1" for name in ("CHECKPOINT_F32", "ROLLBACK_DIAG")}
    flags = ("--dspark", "--dspark-confidence", 0, "-sys", "Be brief.", "--seed", 1, "-n", 30, "--ignore-eos")
    done = forerun("run", "-m", hybrid, "--cpu", "-t", 1, "-p", "Hi", "--json", *flags, env=env)
    record = json.loads(done.stdout)
    with package.load(hybrid, draft="none", backend="cpu", threads=1) as plain:
        assert record["tokens"] == plain.generate("Hi", system="Be brief.", **OPTIONS).tokens
        assert 99 in plain.tokenizer.stop_ids
    replays = record["stats"]["rollback"]["legacy_replay"]
    assert replays and record["stats"]["drafters"].keys() == {"mtp"}
    assert "the model's own MTP head drafts" in done.stderr
    assert f"checkpoint=F32 threshold=5 fast_low=0 fast_high=0 legacy_replay={replays} " in done.stderr


def test_inspect_shows_each_rollback_modes_memory(hybrid):
    [report] = records("inspect", hybrid, "--cpu", "--sequences", 3, "--snapshot-mb", 0)
    state, logs = report["rollback"]["state"], report["rollback"]["logs"]
    assert logs["replay"] == 0 < logs["journal"] < logs["checkpoint, F16"] < logs["checkpoint, F32"]
    assert logs["checkpoint, F32"] > 10 * state
    assert report["memory"]["recurrent"] == 3 * (state + logs["journal"])


def test_run_needs_room_for_one_sequence_only(hybrid, monkeypatch, capsys):
    given = {"model": hybrid, "backend": "reference", "context": 64, "checkpoint_f32": True}
    room = LoadPlan(Settings.resolve(given | {"sequences": 1})).needs(64).total
    monkeypatch.setattr(memory, "available_memory", lambda: room)
    with pytest.raises(package.CapacityError, match="--snapshot-mb or --sequences"):
        package.load(**given)
    unset = dict.fromkeys(run.run.__annotations__)
    run.run(**unset | given | {"prompt": "Hi", "max_tokens": "2", "ignore_eos": True, "as_json": True})
    assert len(json.loads(capsys.readouterr().out)["tokens"]) == 2


def test_another_models_mtp_head_is_refused(folder):
    with pytest.raises(package.ModelError, match="MTP head is for a model of another shape"):
        package.load(folder, mtp_model=converted_path("mtp-qwen35-x3"))


@pytest.mark.skipif(not os.environ.get("FORERUN_PEER"), reason="needs llama.cpp's templates")
@pytest.mark.parametrize(("think", "opening"), [(None, "<think>\n"), (False, "<think>\n\n</think>\n\n")])
def test_a_chat_through_qwens_own_template(hybrid, tmp_path, think, opening):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    templates = Path(os.environ["FORERUN_PEER"], "src/models/templates")
    shutil.copy(templates / "Qwen3.5-4B.jinja", folder / "chat_template.jinja")
    asked = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>"
    turns = ("user", "Hi"), ("assistant", "Hm.\n</think>\n\nHello."), ("user", "And?")
    messages = [{"role": role, "content": content} for role, content in turns]
    settings = {"think": think, "system": "Be brief.", "threads": 1, **OPTIONS}
    with package.load(folder, **settings) as warm, package.load(folder, snapshot_mb=0, **settings) as cold:
        encode = warm.tokenizer.encode
        first, second = warm.generate(messages[:1]), warm.generate(messages)
        assert first.tokens == cold.generate(encode(f"{asked}\n<|im_start|>assistant\n{opening}")).tokens
        assert second.stats.cached_tokens == len(encode(asked))
        assert second.tokens == cold.generate(messages).tokens
