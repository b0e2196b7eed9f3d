"""The first start on an unknown card. The reference backend stands in for one, with faults put in."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from forerun.backends.reference import ReferenceBackend
from forerun.config.settings import Settings
from forerun.contracts.errors import BackendError, CapacityError
from forerun.loading.backends import or_cpu
from forerun.loading.kernel_check import disagreement
from forerun.weights import quant
from tests.support.engines import new_backend
from tests.support.ops import random_weights

DENSE = {kind: random_weights(kind, 2, 256) for kind in ("Q4_K", "BF16")}
WEIGHTS = DENSE | dict.fromkeys(("blk.0.ssm_out.weight", "blk.0.ffn_up_exps.weight"), DENSE["Q4_K"])


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path))


def card(op="linear", spoil=lambda result, *arguments: result, setup="RTX 7090 with Triton 9.1\ndetail"):
    class Card(ReferenceBackend):
        name, steps = "cuda", 0
        capabilities = replace(ReferenceBackend.capabilities, untested=setup)

        def compile(self, step, largest):
            def spoilt(ops, inputs):
                usual = getattr(ops, op)
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(ops, op, lambda *a, **named: spoil(usual(*a, **named), *a))
                    return step(ops, inputs)

            Card.steps += 1
            return super().compile(spoilt, largest)

    return Card


def chosen(card, backend="auto", weights=WEIGHTS, **options):
    return or_cpu(card, Settings.resolve({"backend": backend}), weights, **options)


def refuse(error):
    def spoil(*_):
        raise error

    return spoil


def test_a_sound_card_is_checked_once_for_each_set_of_types_and_setup():
    sound, heard = card(), []
    assert chosen(sound, progress=lambda *said: heard.append(said[1:])) is sound
    assert sound.steps == 2 and heard[-1] == (2, 2)
    assert chosen(sound, "cuda") is sound and sound.steps == 2
    assert (
        chosen(sound, weights=WEIGHTS | {"more": random_weights("Q6_K", 2, 256)}) is sound
        and sound.steps == 3
    )
    newer = card(setup="RTX 7090 with Triton 9.2")
    assert chosen(newer) is newer and newer.steps == 2


@pytest.mark.parametrize("op", ["delta_rule", "experts"])
def test_a_kind_of_layer_is_checked_when_a_model_first_has_it(op):
    faulty = card(op, refuse(RuntimeError()))
    assert chosen(faulty, weights=DENSE) is faulty and chosen(faulty) is not faulty


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_each_type_of_keys_and_values_is_checked_against_its_own_reference(kind):
    settings, sound = Settings.resolve({"kv_type": kind}), card()
    assert chosen(sound) is sound  # which must not vouch for the other type
    faulty = partial(card("attention", lambda out, *_: -out), kv_types=settings.kv_types)
    assert or_cpu(faulty, settings, WEIGHTS) is not faulty
    assert chosen(sound) is sound
    rounding = partial(card(setup="RTX 7080"), kv_types=settings.kv_types)
    assert or_cpu(rounding, settings, WEIGHTS) is rounding


def test_a_tested_card_and_a_plan_that_loads_nothing_are_not_checked():
    known, unknown = (card(spoil=refuse(RuntimeError()), setup=setup) for setup in (None, "RTX 7090"))
    assert chosen(known) is known and chosen(unknown, check=False) is unknown


@pytest.mark.parametrize(
    ("op", "spoil", "words"),
    [
        ("attention", lambda out, *_: out * 1.1, "a small model differ from the reference by"),
        ("delta_rule", lambda out, *_: out * np.nan, "a small model differ from the reference"),
        ("experts", lambda out, *_: out + np.float32(1e-5) * len(out), "a small model give a row other bits"),
        (
            "linear",
            lambda out, *_: out * np.float32(1 + 1e-6 * (len(out) == 32)),
            "F16 weights give a row other",
        ),
        (
            "rope",
            refuse(RuntimeError("illegal\naddress")),
            "a small model fail with RuntimeError: illegal address",
        ),
    ],
)
def test_a_fault_is_named_and_remembered_and_auto_takes_the_cpu(caplog, tmp_path, op, spoil, words):
    faulty = card(op, spoil)
    assert chosen(faulty).func.__name__ == "CpuBackend"
    assert f"on RTX 7090 with Triton 9.1, the kernels for {words}" in caplog.text
    steps = faulty.steps
    with pytest.raises(BackendError, match=f"cannot run here .*{words}") as raised:
        chosen(faulty, "cuda")
    assert faulty.steps == steps
    [verdict] = (file for file in tmp_path.rglob("*.verdict") if str(file) in str(raised.value))
    verdict.unlink()
    assert chosen(mended := card()) is mended


def test_a_full_card_is_no_verdict():
    with pytest.raises(CapacityError):
        chosen(card(spoil=refuse(CapacityError("full"))))
    assert chosen(sound := card()) is sound


@pytest.mark.gpu
def test_this_card_passes_with_every_type():
    with closing(new_backend("gpu")) as backend:
        if "interpreter" in backend.describe():
            pytest.skip("needs a card")
    every = WEIGHTS | {kind: replace(DENSE["Q4_K"], kind=kind) for kind in quant.TYPES}
    for weights in DENSE, every:
        assert disagreement(lambda: new_backend("gpu"), "this card", weights) is None
