"""The GPU backend without running a kernel: choosing it, fusion, memory and compiling."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

import torch
from triton.runtime._async_compile import active_mode

import forerun
from forerun.backends import gpu
from forerun.backends.common.memory import overlay
from forerun.backends.gpu.attention import attention_bytes
from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.device import Device
from forerun.backends.gpu.memory import Buffer, share_out, total_bytes
from forerun.config.settings import Settings
from forerun.contracts.backend import StepSize
from forerun.contracts.ops import Routing
from forerun.contracts.state import KeyValues, Pooled
from forerun.engine.runner import largest_rows
from forerun.loading import plan
from forerun.weights.quant import EXTRA_TYPES
from forerun.weights.stored import StoredTensor
from tests.support.compile_kernels import recorded_step
from tests.support.gpu import CARDS, OfflineDevice
from tests.support.sass import unset_in
from tests.support.sparse import sparse_folder
from tests.support.tiny import tiny_folder
from tools import synthetic_gguf

ROOT = Path(__file__).resolve().parents[2]
KINDS = ["F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
"""Beside Q4_K and the extra types. The other float types are held as F16."""
WITH_DOTS = {
    "product",
    "product_and_jobs",
    "row_products",
    "attend",
    "block_product",
    "expert_product",
    "score_groups",
    "score_latents",
    "sum_latents",
}
EVERY_TILING = "1,16,32,64,128"


def choose(name):
    return plan.choose_backend(Settings.resolve({"backend": name}))


@pytest.fixture
def card(monkeypatch):
    """A driver, and a torch that sees an NVIDIA card."""
    monkeypatch.setattr(gpu, "has_driver", lambda name: True)
    monkeypatch.setattr(gpu, "can_build_launchers", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")


def test_a_usable_card_is_chosen_unless_the_cpu_is_asked_for(card):
    assert choose("auto") is choose("cuda") is GpuBackend
    assert choose("cpu") is not GpuBackend


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (gpu, "has_driver", lambda name: False, "no NVIDIA GPU driver was found"),
        (gpu, "find_spec", lambda name: name == "torch", "it needs triton.*: .*pip install"),
        (torch.version, "cuda", None, "was built without CUDA"),
        (torch.cuda, "is_available", lambda: False, "sees no GPU"),
        (torch.cuda, "get_device_capability", lambda: (7, 5), "Tesla T4 is too old"),
        (gpu, "can_build_launchers", lambda: False, "install gcc and python3-dev"),
    ],
)
def test_what_is_missing_is_named_and_auto_takes_the_cpu(card, monkeypatch, owner, name, value, message):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(forerun.BackendError, match=f"the cuda backend cannot run here: .*{message}"):
        choose("cuda")
    assert choose("auto") is not GpuBackend


def test_without_a_driver_auto_imports_neither_torch_nor_triton():
    code = (
        "import sys; from forerun.loading import backends; backends.gpu.DRIVER_FILES['cuda'] = ();"
        "backends.choose_backend(backends.Settings.resolve()); print({'torch', 'triton'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_model_goes_to_the_cpu_if_the_card_lacks_its_types_and_is_not_asked_for(
    card, monkeypatch, tmp_path
):
    monkeypatch.setattr("forerun.backends.gpu.backend.current_card", lambda: CARDS["sm_89"])
    folder = sparse_folder("qwen3moe", tmp_path)
    monkeypatch.setattr("forerun.backends.gpu.backend.Device", lambda card: OfflineDevice(card.arch))
    assert plan.LoadPlan(Settings.resolve({"model": folder})).available()[1] == "cuda (RTX 4090)"
    monkeypatch.setattr(GpuBackend, "capabilities", replace(GpuBackend.capabilities, weight_types={"F32"}))
    assert plan.LoadPlan(Settings.resolve({"model": folder})).available()[1] is None
    with pytest.raises(forerun.BackendError, match=r"cuda backend does not support .*; use --backend cpu"):
        plan.LoadPlan(Settings.resolve({"model": folder, "backend": "cuda"}))


def test_the_cards_memory_decides_the_context(monkeypatch, tmp_path):
    device, folder = OfflineDevice("sm_89"), tiny_folder("llama", tmp_path)
    monkeypatch.setattr(plan, "choose_backend", lambda settings: partial(GpuBackend, device))
    default, asked = (
        plan.LoadPlan(Settings.resolve({"model": folder, "gpu_layers": "all"} | more))
        for more in ({}, {"context": 4096})
    )
    device.free = default.needs(1024).total
    assert default.context == 1024
    with pytest.raises(
        forerun.CapacityError, match=r"on cuda \(RTX 4090\), .* --ctx 1024 is the most .* --cpu"
    ):
        asked.load()


def test_a_layer_takes_ten_launches():
    names = [launch.kernel.__name__ for launch in recorded_step(OfflineDevice("sm_90"))[1].launches[16]]
    products = [index for index, name in enumerate(names) if name == "product"]
    first, second, head = products[::4]
    once_a_step = 1, 2  # the plans, and taking the rows that are drawn from
    assert (second - first, head - second) == (10 + once_a_step[0], 10 + once_a_step[1])


@pytest.mark.parametrize(
    ("shape", "layers", "launches"), [("smollm2-360m", 1, 6), ("35b-a3b", 4, 4 * 9), ("v4-flash", 2, 22 + 20)]
)
def test_the_launches_that_more_layers_add_to_a_step_of_one_row(monkeypatch, shape, layers, launches):
    counts, whole = [], synthetic_gguf.SHAPES[shape]
    for count in 4, 4 + layers:
        monkeypatch.setitem(synthetic_gguf.SHAPES, shape, whole._replace(layers=count, vocabulary=256))
        counts.append(len(recorded_step(OfflineDevice("sm_90"), shape)[1].launches[1]))
    assert counts[1] - counts[0] == launches


@pytest.mark.gpu
def test_a_product_of_one_row_sums_as_a_wider_one_does():
    options = "--rows", "1,16", "--kinds", "smollm2-360m", "--kernels", "product,row_products"
    assert compile_elsewhere(["sm_90"], *options, uniform=False)["sm_90"] == {"product", "row_products"}


def test_a_second_store_to_a_cache_does_not_race_with_the_first():
    backend = GpuBackend(OfflineDevice("sm_90"))
    cache, other = backend.state((Pooled(16, 1),) * 2, 1).caches

    def step(ops, inputs):
        x, rows = inputs
        for each in cache, other, cache:
            ops.store_pooled(each, x, rows)
        return [x]

    program = backend.compile(step, (np.zeros((1, 16), np.float32), largest_rows(1, 1, 64)))
    launched = [[job.out.kind.value for job in launch.arguments[0]] for launch in program.launches[1]]
    assert [kinds.count("scatter") for kinds in launched] == [0, 2, 1]


@pytest.mark.parametrize(("count", "used", "warps"), [(512, 10, [1, 4]), (4096, 64, [16, 16])])
def test_routing_gets_more_warps_only_where_it_would_take_minutes_to_compile(count, used, warps):
    backend = GpuBackend(OfflineDevice("sm_90"))
    bank = backend.bank(*[StoredTensor("experts", "Q4_0", (count, 32, 32), "", None)] * 3)
    buffers = [*bank.inputs.buffers, *bank.down.buffers]
    share_out(backend.device.zeros(total_bytes(buffers)), buffers)
    program = backend.compile(
        lambda ops, inputs: [ops.experts(inputs[0], bank, ops.route(inputs[1], Routing(used)))],
        (np.zeros((192, 32), np.float32), np.zeros((192, count), np.float32)),
    )
    options = {launch.kernel.__name__: launch.options for launch in program.launches[192]}
    assert [options[name]["num_warps"] for name in ("route", "make_bands")] == warps


@pytest.mark.parametrize(("kind", "vocabulary", "queries"), [("Q4_K", 248320, 24 * 256), ("V4", 129280, 0)])
def test_the_plans_scratch_covers_a_real_step_without_doubling_it(kind, vocabulary, queries):
    backend, program = recorded_step(OfflineDevice("sm_90"), kind)
    planned = backend.scratch_bytes(StepSize(192, 64, vocabulary, queries, 6))
    assert program.scratch_bytes <= planned < 2 * program.scratch_bytes


def test_the_plans_scratch_covers_a_long_step_of_one_layers_experts():
    backend, rows = GpuBackend(OfflineDevice("sm_90")), 2064
    shapes = (256, 512, 2048), (256, 512, 2048), (256, 2048, 512)
    bank = backend.bank(*(StoredTensor("experts", "Q4_K", shape, "experts", None) for shape in shapes))
    buffers = [*bank.inputs.buffers, *bank.down.buffers]
    share_out(backend.device.zeros(total_bytes(buffers)), buffers)
    program = backend.compile(
        lambda ops, inputs: [ops.experts(inputs[0], bank, ops.route(inputs[1], Routing(8)))],
        (np.zeros((rows, 2048), np.float32), np.zeros((rows, 256), np.float32)),
    )
    planned = backend.scratch_bytes(StepSize(rows, 0, 0, 0, 8))
    assert program.scratch_bytes <= planned < 2 * program.scratch_bytes


def test_a_kernel_that_fails_to_compile_does_not_stop_later_ones():
    class Faulty:
        variant = None

        def compile(self):
            return active_mode.get().submit(None, lambda: 1 / 0, None)

    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            Device.prepare(OfflineDevice("sm_90"), [Faulty()])


def test_programs_share_the_largest_scratch_for_as_long_as_one_of_them_lives():
    device = OfflineDevice("sm_90")
    first = device.scratch(4096)
    assert device.scratch(512) is first
    larger = device.scratch(8192)
    assert len(larger) >= 8192 and device.scratch(4096) is larger
    del larger
    assert len(device.scratch(512)) == 512


def test_attention_of_a_long_step_takes_little_scratch_and_no_more_launches_for_few_rows():
    backend, width = GpuBackend(OfflineDevice("sm_90")), 16 * 256
    [cache] = backend.state((KeyValues(2, 256),), 1).caches
    program = backend.compile(
        lambda ops, inputs: [ops.attention(inputs[0], cache, inputs[1], 1.0)],
        (np.zeros((2048, width), np.float32), largest_rows(2048, 1, 2048)),
    )
    assert program.scratch_bytes <= attention_bytes(2048, width, 32) < 1.2 * program.scratch_bytes < 140 << 20
    launched = {rows: [each.kernel.__name__ for each in program.launches[rows]] for rows in (128, 2048)}
    assert [names.count("attend") for names in launched.values()] == [1, 16]


@given(st.lists(st.lists(st.integers(0, 7), max_size=4), max_size=12))
def test_buffers_in_use_together_never_overlap(launches):
    buffers = [Buffer(200 * size) for size in (1, 1, 2, 3, 5, 8, 13, 21)]
    offsets, _ = overlay([[buffers[index] for index in used] for used in launches], 256)
    for now in range(len(launches)):
        live = {*sum(launches[: now + 1], [])} & {*sum(launches[now:], [])}  # noqa: RUF017
        for a, b in combinations(sorted((buffers[index] for index in live), key=offsets.get), 2):
            assert offsets[a] + a.nbytes <= offsets[b]


def compile_elsewhere(archs, *options, uniform=True):
    """The kernels' names for each card. Each must fit its shared memory, and sum alike in all its tilings.

    Unless the model is `uniform`, a kernel may sum otherwise for another matrix, such as an F16 router.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", ",".join(archs), *options]
    names, dots = {arch: set() for arch in archs}, {}
    for kernel in map(json.loads, subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()):
        assert kernel["shared_bytes"] <= CARDS[kernel["arch"]].shared_bytes, kernel
        assert bool(kernel["dots"]) == (kernel["kernel"] in WITH_DOTS), kernel
        assert not kernel["unset"], kernel
        assert not (
            kernel["ahead"] and kernel["kernel"] in ("attend", "delta_rule", "row_products", "run_jobs")
        ), kernel
        for use in [kernel["kernel"]] if uniform else kernel["places"]:
            assert dots.setdefault((kernel["arch"], use), kernel["dots"]) == kernel["dots"], kernel
        names[kernel["arch"]].add(kernel["kernel"])
    return names


def test_the_tensor_core_kernels_compile_for_every_card_and_all_for_two():
    both = ["sm_90", "gfx942"]
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(compile_elsewhere, both, "--kinds", "Q4_K,Q4_K")
        others = compile_elsewhere(
            [*CARDS.keys() - both], "--kinds", "Q6_K,Q6_K", "--kernels", "product,attend"
        )
    assert [*others.values()] == [{"product", "attend"}] * 5
    assert [*map(len, whole.result().values())] == [12, 12]


@pytest.mark.gpu
@pytest.mark.parametrize("arch", CARDS)
def test_every_kernel_compiles(arch):
    assert len(compile_elsewhere([arch], "--rows", EVERY_TILING, "--kinds", "Q4_K,Q4_K")[arch]) == 12


@pytest.mark.gpu
@pytest.mark.parametrize("arch", CARDS)
def test_every_kernel_of_deepseek_v4_compiles(arch):
    names = compile_elsewhere([arch], "--rows", EVERY_TILING, "--kinds", "V4")[arch]
    assert len(names - {"row_products"}) == 17


def test_the_kernels_for_experts_and_latents_compile_for_a_small_card_and_for_amd():
    wanted = {"expert_product", "score_groups", "score_latents", "sum_latents"}
    names = compile_elsewhere(["sm_89", "gfx942"], "--kinds", "V4", "--kernels", ",".join(wanted))
    assert [*names.values()] == [wanted] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, *EXTRA_TYPES])
def test_every_weight_type_compiles_in_every_tiling(kind):
    names = compile_elsewhere(
        [*CARDS], "--rows", EVERY_TILING, "--kinds", f"{kind},{kind}", "--kernels", "product"
    )
    assert all(names.values())


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize(
    "shape", ["gemma4-26b-a4b-cut", "gemma4-31b-cut", "gpt-oss-20b-cut", "GLM-4.7-Flash"]
)
def test_every_kernel_of_the_other_families_compiles(arch, shape):
    assert (
        "run_jobs" in compile_elsewhere([arch], "--rows", EVERY_TILING, "--kinds", shape, uniform=False)[arch]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("types", ["q8_0,q8_0", "q4_0,q4_0"])
def test_attention_over_quantized_heads_compiles_either_way_round(types):
    options = "--rows", "1,16", "--kinds", f"smollm3-3b,,{types}", "--kernels", "attend"
    assert compile_elsewhere(["sm_90"], *options) == {"sm_90": {"attend"}}


@pytest.mark.parametrize(("guard", "found"), [("@P0 BRA 0x20", 1), ("NOP", 0)])
def test_a_register_that_one_path_leaves_unset_is_found(guard, found):
    listing = guard, "UMOV UR4, 0x1", "UIADD3 UR5, UR4, 0x20, URZ", "EXIT"
    assert len(unset_in({16 * number: text for number, text in enumerate(listing)})) == found


def test_attention_over_small_heads_loads_no_cell_before_the_wait():
    """Their tail is one block, so the loop around it is an innermost one."""
    assert compile_elsewhere(["sm_90"], "--kinds", "smollm2-360m", "--kernels", "attend")["sm_90"] == {
        "attend"
    }
