"""`forerun bench tune` on a GPU, and the file that keeps its choices."""

import json

import pytest

pytest.importorskip("triton")

import triton

from forerun.backends import gpu
from forerun.backends.gpu import tuned
from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.device import Device
from forerun.backends.gpu.tuning import tuning_for
from forerun.bench import launches
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.gpu import CARDS, HostDevice
from tests.support.sparse import sparse_folder

CARD = CARDS["sm_89"]
KEY = f"RTX 4090, Triton {triton.__version__.rpartition('.')[0]}"
WIDE, DEEP = "128 outputs, 8 warps, 3 stages", "64 outputs, 4 warps, 4 stages"


@pytest.fixture(autouse=True)
def file(monkeypatch, tmp_path):
    monkeypatch.setattr(tuned, "tuning_file", lambda: tmp_path / "gpu-tuning.json")
    tuned._warn_once.cache_clear()
    return tuned.tuning_file()


class IdleDevice(HostDevice):
    def capture(self, starts):
        return lambda: None


@pytest.fixture
def rigged(monkeypatch):
    """A card that runs nothing. Wide tiles win for 16 rows. So would deep ones for 32, if exact."""

    def steps(self, tuning, rows, depth=0):
        made = real(self, tuning, rows)
        narrow, wider = tuning.tilings[:2]
        made.seconds = lambda _: 1 - 0.2 * (narrow.outputs == 128) - 0.1 * (narrow.stages + wider.stages > 6)
        made.result = bytes(wider.stages == 4)
        return made

    real = launches.FirstLayers.steps
    monkeypatch.setattr(launches.FirstLayers, "steps", steps)
    monkeypatch.setattr(tuned, "SHAPES", ((64, 4, 3), (64, 4, 4), (128, 8, 3)))
    monkeypatch.setattr(gpu, "obstacle", lambda name: None)
    monkeypatch.setattr("forerun.backends.gpu.backend.current_card", lambda *_: CARD)
    monkeypatch.setattr("forerun.backends.gpu.backend.Device", IdleDevice)
    monkeypatch.setattr("forerun.backends.gpu.weights.PackedMatrix.pieces", lambda self: [])


def test_tune_keeps_the_fastest_exact_shapes_only_when_asked(bench, folder, rigged, file):
    flags = "tune", "-m", folder, "--cuda", "--draft", "none"
    lines = [" ".join(line.split()) for line in bench(*flags).splitlines()]
    assert {f"16 rows {WIDE} 1.250x chosen", f"32 rows {DEEP} changes the bits"} <= {*lines}
    assert not file.exists()
    file.write_text(json.dumps({"format": 1, "cards": {"another": {"experts": DEEP}}}))
    *tried, last = bench(*flags, "--save", "--json")
    assert len(tried) == 6 and last["launches"] == {"16 rows": WIDE} and last["winner"] == {}
    assert json.loads(file.read_text())["cards"] == {"another": {"experts": DEEP}, KEY: {"16 rows": WIDE}}
    assert Device(CARD).tuning.tilings[0][:3] == (16, 128, 8)
    assert Device(CARDS["sm_86"]).tuning == tuning_for(CARDS["sm_86"])
    assert "nothing to tune" in bench(*flags, "--no-launches", status=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "cannot read"),
        (" " * (2 << 20), "larger than 1 MiB"),
        ('{"format": 2, "cards": {}}', "is not in format 1"),
        ('{"format": 1, "cards": {"a": 1}}', "an object for each card"),
    ],
    ids=["cut", "large", "newer", "shapeless"],
)
def test_a_file_that_cannot_be_read_is_named_and_never_overwritten(file, caplog, text, words):
    file.write_text(text)
    assert Device(CARD).tuning == Device(CARD).tuning == tuning_for(CARD)
    assert caplog.text.count(words) == 1
    with pytest.raises(tuned.SettingsError, match=words):
        tuned.save_choices(CARD, {"16 rows": WIDE})
    assert file.read_text() == text


def test_only_known_choices_are_taken(file, caplog):
    choices = {"experts": WIDE, "programs": "9", "32 rows": [1], "dependent launch": "on"}
    file.write_text(json.dumps({"format": 1, "cards": {KEY: choices}}))
    usual = tuning_for(CARD)
    assert Device(CARD).tuning == usual._replace(experts=usual.experts._replace(outputs=128, warps=8))
    assert caplog.text.count("which this release does not know") == 3


def test_only_the_tested_cards_with_their_usual_shapes_go_unchecked(monkeypatch):
    h100 = CARDS["sm_90"]._replace(name="NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    assert Device(h100).untested() is None and "RTX 4090 with Triton 3.6.0" in Device(CARD).untested()
    assert Device(h100, tuning_for(h100)._replace(chained=False)).untested()
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    assert Device(h100).untested()


@pytest.mark.gpu
def test_no_shape_changes_a_bit_on_this_card(tmp_path):
    if triton.knobs.runtime.interpret:
        pytest.skip("needs a card")
    architecture = read_architecture(open_checkpoint(sparse_folder("qwen3moe", tmp_path)))
    trials = [*launches.tune_launches(GpuBackend(), architecture, lambda *_: None)]
    assert len(trials) > 20 and not [each for each in trials if each.fault == "changes the bits"]
