"""What the planner puts where, and that the model then runs so."""

import json
import logging
import shlex
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.cli import _execute
from forerun.config.settings import Settings
from forerun.loading.opening import holdings
from forerun.loading.plan import LoadPlan
from tests.support.converted import converted_path
from tests.support.engines import random_tokens
from tests.support.split import PretendCard, pretend_cards
from tests.support.tiny import tiny_folder

pytest.importorskip("triton")

SMALL = {"context": 256, "sequences": 1, "draft": "none"}
MIXTURE = converted_path("granitemoe")


@pytest.fixture(autouse=True, scope="module")
def cards():
    with pytest.MonkeyPatch.context() as patch:
        pretend_cards(patch)
        yield


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_folder("llama", tmp_path_factory.mktemp("dense"), num_hidden_layers=4)


def plan(model, available=None, **options):
    return LoadPlan(Settings.resolve({"model": model, **SMALL, **options}), available=available)


@cache
def card_bytes(model, **options):
    return plan(model, **options).needs(256).total


def reply(model, **options):
    with forerun.load(model, **SMALL | options) as llm:
        done = llm.generate(
            random_tokens(70, vocabulary=200), max_tokens=3, seed=1, logprobs=1, ignore_eos=True
        )
    return done.logprobs, done.stats.cached_tokens


def test_a_model_that_fits_is_not_split(dense):
    assert plan(dense, {"card 0": card_bytes(dense)}).split is None
    assert plan(dense, {"card 0": card_bytes(dense) - 1}).split.placement.uses_host


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its feed-forward weights outweigh the scratch that streaming them takes."""
    return tiny_folder("llama", tmp_path_factory.mktemp("deep"), num_hidden_layers=14, intermediate_size=512)


@settings(max_examples=6)
@given(share=st.floats(0, 1))
def test_each_device_holds_what_was_planned_and_no_more_than_it_has(deep, share):
    least, most = card_bytes(deep, gpu_layers=1), card_bytes(deep) - 1
    room = int(least + share * (most - least))
    made = plan(deep, {"card 0": room})
    split, architecture = made.split, made.source.architecture
    assert split.fits and split.needs[0].total <= room
    assert share < 0.9 or not split.pins.host_layers  # attention leaves last
    backend = made.new_backend()
    architecture.build(backend, 256)
    assert backend.backends[0].weight_bytes() == split.needs[0].weights
    assert backend.page_bytes(split.placement.state(architecture.config)) * 4 == sum(
        n.key_values for n in split.needs
    )
    words = shlex.split(split.flags)
    assert plan(deep, **dict(zip(words[::2], words[1::2], strict=True))).split.placement == split.placement


def test_a_card_with_room_for_few_experts_caches_those_of_all_layers_if_the_host_has_room(tmp_path):
    model = tiny_folder("mixtral", tmp_path, num_hidden_layers=6, intermediate_size=512)
    assert 0 < plan(model, {"card 0": card_bytes(model) - 1}).split.pins.experts < 6
    experts = plan(model, cpu_moe=True).split.needs[0].cached_experts
    room = {"card 0": card_bytes(model, cpu_moe=True) - int(0.6 * experts)}
    sparse = plan(model, room).split
    assert sparse.flags == "--n-cpu-moe 6" and 0 < sparse.needs[0].cached_experts < sparse.needs[1].weights
    fewer = plan(model, room | {None: sparse.needs[1].total - 1}).split
    assert fewer.fits and 0 < fewer.pins.experts < 6
    traffic = sparse.traffic(architecture := plan(model).source.architecture)
    assert traffic(4) / traffic(1) > architecture.bytes_read(4) / architecture.bytes_read(1)


def test_the_cap_counts_the_drivers_share(dense):
    assert plan(dense, gpu_memory=1).available() == (768 << 20, "card 0")


def test_cards_share_the_layers_by_their_room(dense):
    assert sorted(plan(dense, devices="0,1").split.placement.layers) == [0, 0, 1, 1]
    uneven = plan(dense, {"card 0": 1 << 40, "card 1": 3 << 40}, devices="0,1")
    assert uneven.split.placement.layers == (1, 1, 1, 0) and {*holdings(uneven)} >= {"card 0", "card 1"}
    assert plan(dense, devices="0,0").split.memories[0].available == PretendCard.free // 2


@pytest.mark.parametrize(("lacking", "named"), [("card 0", "card 0"), (None, "the host")])
def test_what_cannot_fit_is_refused_with_its_figures(dense, lacking, named):
    with pytest.raises(
        forerun.CapacityError, match=rf"needs \d+ MiB \(weights .* on {named}, which has 1 MiB"
    ):
        plan(dense, {lacking: 1 << 20}, gpu_layers=2).load()


def test_a_default_context_gives_way_and_one_that_was_asked_for_does_not(dense):
    room = {"card 0": plan(dense, gpu_layers=2).needs(512).total}
    assert plan(dense, room, gpu_layers=2, context=None).context == 512
    with pytest.raises(forerun.CapacityError, match="--ctx 512 is the most that fits"):
        plan(dense, room, gpu_layers=2, context=1024).load()


def test_a_placement_is_announced_and_has_its_own_pages_on_disk(dense, tmp_path, caplog):
    """Both devices have the same bits here, so only the placement can tell the pages apart."""
    caplog.set_level(logging.INFO)
    expected, _ = reply(dense, gpu_layers=3, n_cpu_ffn=2, kv_disk_dir=tmp_path)
    assert (
        "3 of 4 layers on the card, with 1 whole layer and the feed-forward weights of 1 more" in caplog.text
    )
    assert reply(dense, gpu_layers=3, n_cpu_ffn=2, kv_disk_dir=tmp_path) == (expected, 64)
    assert reply(dense, gpu_layers=3, n_cpu_ffn=3, kv_disk_dir=tmp_path) == (expected, 0)
    assert reply(dense) == (expected, 0)


@pytest.mark.parametrize("flags", ["-ncmoe 2", "-cmoe", "-ngl 99 --cpu-moe", "-ngl auto -dev CUDA0 -ncmoe 7"])
def test_inspect_shows_what_llama_cpps_flags_pin(capsys, flags):
    assert not _execute(["inspect", str(MIXTURE), "--json", *flags.split()])
    placement = json.loads(capsys.readouterr().out)["memory"]["placement"]
    assert placement["flags"] == "--n-cpu-moe 2"
    assert [each["device"] for each in placement["devices"]] == ["card 0", "cpu"]
    assert not _execute(["inspect", str(MIXTURE), *flags.split()])
    assert "the routed experts of 2 layers on the CPU" in capsys.readouterr().out


def test_flags_without_effect_get_a_notice(dense, caplog):
    assert plan(dense, backend="cpu", gpu_layers=2).split is None and "--gpu-layers: no effect" in caplog.text
    assert plan(dense, cpu_moe=True).split is None and "has no routed experts" in caplog.text


@pytest.mark.parametrize("bad", [{"devices": "0,x"}, {"devices": ""}, {"gpu_memory": 0}, {"n_cpu_moe": -2}])
def test_bad_values(bad):
    with pytest.raises(forerun.SettingsError, match=f"{next(iter(bad))} must be"):
        Settings.resolve(bad)
