import os
import shutil
import tomllib
from dataclasses import fields, replace
from pathlib import Path

import platformdirs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import SettingsError
from forerun.config import settings as module
from forerun.config.settings import ROWS, Settings
from forerun.contracts.sampling import Sampling


@pytest.fixture(autouse=True)
def without_the_suites_own_settings(monkeypatch):
    for variable in ("FORERUN_SCHEDULER_CACHE", "FORERUN_BACKEND"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The working folder's file and the user's, neither written yet."""
    (tmp_path / "user").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platformdirs, "user_config_path", lambda name: tmp_path / "user")
    return tmp_path / "forerun.toml", tmp_path / "user" / "forerun.toml"


def test_each_source_overrides_the_next(files, monkeypatch):
    files[1].write_text("top_k = 1\nseed = 1\nthreads = 1\ncontext = 11")
    files[0].write_text("version = 1\ntop_k = 2\nseed = 2\nthreads = 2")
    monkeypatch.setenv("FORERUN_TOP_K", "3")
    monkeypatch.setenv("FORERUN_SEED", "3")
    settings = Settings.resolve({"top_k": 4, "seed": None})
    assert (settings.top_k, settings.seed, settings.threads, settings.context) == (4, 3, 2, 11)
    assert settings.temperature == Settings.temperature


def test_flags_are_names_too(files, monkeypatch):
    files[0].write_text('ctx = 64\ntop-p = 0.5\ndraft = ["lookup", "model"]\nstop = "a,b"')
    monkeypatch.setenv("FORERUN_TEMP", "0")
    monkeypatch.setenv("FORERUN_THINK", "off")
    assert Settings.resolve({"mtp": "small.gguf"}) == Settings(
        context=64,
        top_p=0.5,
        draft=("lookup", "model"),
        stop=("a,b",),
        temperature=0,
        think=False,
        draft_model="small.gguf",
    )


def test_another_engines_variable_counts_after_our_own(monkeypatch):
    monkeypatch.setitem(module.ROWS, "stats", ROWS["stats"]._replace(variables=("OTHER_STATS",)))
    monkeypatch.setenv("OTHER_STATS", "1")
    assert Settings.resolve().stats
    monkeypatch.setenv("FORERUN_STATS", "0")
    assert not Settings.resolve().stats


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(files, encoding, newline):
    files[0].write_text('\n# mine\nsystem = "Sé breve"\n\nseed = 5\n', encoding, newline=newline)
    assert Settings.resolve() == Settings(system="Sé breve", seed=5)


def test_a_path_in_a_file_starts_from_its_folder(files):
    (files[1].parent / "mine.gguf").touch()
    files[1].write_text('model = "mine.gguf"\ndraft_model = "owner/repo"')
    assert Settings.resolve() == Settings(model=str(files[1].parent / "mine.gguf"), draft_model="owner/repo")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"temprature = 1", "temprature in .*forerun.toml is not a setting; did you mean temperature"),
        (b"top_p = 2", "top_p in .*forerun.toml must be a number from 0 to 1, not 2"),
        (b"threads = true", "threads in .* whole number .* not True"),
        (b"threads = 1.5", "not 1.5"),
        (b"temp = nan", "not nan"),
        (b"temp = 1\ntemperature = 2", "different values"),
        (b'draft = "none,lookup"', "not 'none,lookup'"),
        (b'stop = [""]', "none of them empty"),
        (b"version = 2", "has version 2, but .* reads version 1"),
        (b"[text]\ntemp = 1", "top level"),
        (b"temp = ", "forerun.toml is not valid TOML"),
        (b"a = " + b"[" * 5000, "forerun.toml is not valid TOML"),
        (b'\nsystem = "\xe9"', "line 2: byte 0xe9 .* save the text as UTF-8"),
        (b"#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=range(14),
)
def test_mistakes_in_a_file_are_named(files, content, message):
    files[0].write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        Settings.resolve()


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("FORERUN_THREADS", "FORERUN_THREADS must be .* not 'many'"),
        ("FORERUN_THREAD", "did you mean threads"),
    ],
)
def test_mistakes_in_a_variable_are_named(monkeypatch, variable, message):
    monkeypatch.setenv(variable, "many")
    with pytest.raises(SettingsError, match=message):
        Settings.resolve()


def test_empty_and_unrelated_variables_are_ignored(files, monkeypatch):
    monkeypatch.setenv("FORERUN_THREADS", "")
    assert "FORERUN_CACHE_DIR" in os.environ
    assert Settings.resolve() == Settings()


def test_a_request_changes_only_text_settings():
    assert Settings(seed=1).for_request({"temperature": 0}) == Settings(seed=1, temperature=0)
    with pytest.raises(SettingsError, match="threads cannot change"):
        Settings().for_request({"threads": 1})


def test_a_file_from_the_first_release_opens_whole(files):
    """It has each of that release's settings."""
    shutil.copy(Path(__file__).parents[1] / "data/released/forerun.toml", files[0])
    written, settings = tomllib.loads(files[0].read_text("utf-8")), Settings.resolve()
    assert (written.pop("version"), len(written)) == (1, 59)
    written["kv_disk_dir"] = str(Path(written["kv_disk_dir"]).absolute())  # Windows adds a drive
    for name, value in written.items():
        assert getattr(settings, name) == (tuple(value) if isinstance(value, list) else value), name


def test_a_models_defaults_rank_below_all_that_the_user_set(files, monkeypatch):
    files[0].write_text(f"top_k = {Settings.top_k}")
    monkeypatch.setenv("FORERUN_TOP_P", str(Settings.top_p))
    chosen = Settings.resolve({"temp": Settings.temperature}).for_request({"min_p": Settings.min_p})
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.2, "repeat_penalty": 1.1}
    assert replace(chosen, seed=1).with_model_defaults(defaults) == Settings(repeat_penalty=1.1, seed=1)
    assert {each.name for each in fields(chosen)} == ROWS.keys()
    assert Settings(top_k=3).with_model_defaults(defaults) == Settings(**defaults | {"top_k": 3})


ANYTHING = st.recursive(st.booleans() | st.integers() | st.floats() | st.text() | st.binary(), st.lists)


@given(st.sampled_from(list(ROWS)), ANYTHING)
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        settings = Settings.resolve({name: value})
    except SettingsError as error:
        assert str(error).startswith(f"{name} must be")
    else:
        assert Settings.resolve({name: getattr(settings, name)}) == settings


@pytest.mark.parametrize("name", [each.name for each in fields(Sampling) if each.name != "logit_bias"])
def test_settings_and_the_sampler_accept_the_same_values(name):
    def accepts(make, value):
        try:
            make(**{name: value})
        except SettingsError:
            return False
        return True

    for value in (
        -101,
        -100,
        -1,
        0,
        0.005,
        0.01,
        1,
        1.5,
        20,
        21,
        100,
        101,
        1000,
        1001,
        2**31,
        2**64 - 1,
        2**64,
    ):
        assert accepts(lambda **given: Settings.resolve(given), value) == accepts(Sampling, value), value
