"""Choosing the type of the K/V, and what loading says about it."""

import pytest

import forerun
from forerun.config.settings import Settings
from forerun.contracts.kv_types import KeyValueTypes
from forerun.contracts.state import KeyValues, Pooled
from forerun.loading.kv_types import kept_in_f16
from forerun.loading.plan import LoadPlan
from tests.support.tiny import tiny_folder


def test_llama_cpps_flags_set_keys_and_values_apart():
    assert Settings.resolve({"kv_type": "q8_0", "cache_type_v": "q4_0"}).kv_types == ("q8_0", "q4_0")
    with pytest.raises(forerun.SettingsError, match=r"f16.*q8_0.*q4_0.*not 'q5_1'"):
        Settings.resolve({"cache_type_k": "q5_1"})


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", None])
def test_a_context_that_does_not_fit_names_the_largest_type_with_which_it_would(tmp_path, kind):
    folder = tiny_folder("qwen2", tmp_path, num_attention_heads=2)
    settings = Settings.resolve({"model": str(folder), "backend": "cpu", "context": 4096})
    room = LoadPlan(settings.with_kv_type(kind or "q4_0")).needs(4096).total - (kind is None)
    with pytest.raises(forerun.CapacityError) as refusal:
        _ = LoadPlan(settings, available=room).context
    advice = str(refusal.value).partition("; with ")[2]
    assert advice == (f"--kv-type {kind}, a context of 4096 would fit" if kind else "")
    assert not kind or LoadPlan(settings.with_kv_type(kind), available=room).context == 4096


def test_what_stays_in_f16_gets_a_notice():
    state = KeyValues(2, 64), KeyValues(2, 80), KeyValues(1, 80), Pooled(576, 1)
    assert [*kept_in_f16(KeyValueTypes("q8_0", "q8_0"), state)] == [
        "this model's latent K/V stays in f16, not in q8_0",
        "K/V stays in f16 for heads of 80, since q8_0 needs a multiple of 32",
    ]
    assert not [*kept_in_f16(KeyValueTypes(), state), *kept_in_f16(KeyValueTypes("q4_0"), state[:1])]


def test_metal_refuses_other_types(monkeypatch):
    monkeypatch.setattr("forerun.backends.metal.obstacle", lambda: None)
    with pytest.raises(forerun.BackendError, match="only in f16; for q4_0 keys and f16 values, use --cpu"):
        LoadPlan(Settings.resolve({"backend": "metal", "cache_type_k": "q4_0"}))
