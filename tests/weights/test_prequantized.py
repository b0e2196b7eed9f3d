"""FP8, AWQ, GPTQ and compressed-tensors folders. The tests pack known values, a field at a time."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.files import refused
from tests.support.tiny import tiny_folder

ROWS, COLUMNS = 40, 128


def opened(folder, settings, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    save_file(
        {name: torch.as_tensor(each).contiguous() for name, each in tensors.items()},
        folder / "model.safetensors",
    )
    return open_checkpoint(folder).tensors


def assert_is(tensors, kind, expected):
    [(name, tensor)] = tensors.items()
    assert (name, tensor.kind) == ("m.weight", kind)
    np.testing.assert_array_equal(tensor.floats(), expected)
    for start, stop in (3, 3), (3, 21), (tensor.rows - 1, tensor.rows):
        np.testing.assert_array_equal(tensor.read(start, stop), tensor.read(0, tensor.rows)[start:stop])


def pack(values, bits, order=None):
    """Along the last axis. Field i of a word holds value `order[i]`."""
    each = 32 // bits
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % each)])
    words = np.zeros((len(values), values.shape[1] // each), np.uint32)
    for field, place in enumerate(order or range(each)):
        words |= values[:, place::each].astype(np.uint32) << np.uint32(bits * field)
    return words.view(np.int32)


def packed(method, bits, symmetric, group, reordered=False, shape=(ROWS, COLUMNS)):
    """The settings, the tensors, and the weights that they stand for."""
    random, (rows, columns) = np.random.default_rng(0), shape
    codes, count = random.integers(0, 1 << bits, shape), columns // group
    zeros = (
        np.full((rows, count), 1 << bits - 1) if symmetric else random.integers(1, 1 << bits, (rows, count))
    )
    scales = random.uniform(0.001, 0.02, (rows, count)).astype(np.float16)
    groups = (random.permutation(columns) if reordered else np.arange(columns)).astype(np.int32) // group
    weights = scales.astype(np.float32)[:, groups] * (codes - zeros[:, groups]).astype(np.float32)
    settings = {"quant_method": method.removesuffix("_v2"), "bits": bits, "group_size": group}
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        settings |= {"version": "GEMM", "zero_point": True}
        tensors = {"qweight": pack(codes.T, 4, order), "qzeros": pack(zeros.T, 4, order), "scales": scales.T}
    elif method.startswith("gptq"):
        settings |= {"sym": symmetric, "desc_act": reordered, "checkpoint_format": method}
        tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - (method == "gptq"), bits)}
        tensors |= {"scales": scales.T, "g_idx": groups, "bias": np.zeros(rows, np.float16)}
    else:
        described = {
            "weights": {"type": "int", "num_bits": bits, "symmetric": symmetric, "group_size": group}
        }
        settings = {
            "quant_method": method,
            "format": "pack-quantized",
            "config_groups": {"group_0": described},
        }
        tensors = {
            "weight_packed": pack(codes, bits),
            "weight_scale": scales,
            "weight_shape": np.array(shape),
        }
        tensors |= {} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
        tensors |= {"weight_g_idx": groups} if reordered else {}
    return settings, {f"m.{name}": each for name, each in tensors.items()}, weights


@pytest.mark.parametrize(
    ("method", "bits", "symmetric", "group", "reordered", "kind"),
    [
        ("awq", 4, False, 64, False, "Q5_0"),
        ("awq", 4, False, 16, False, "F32"),
        ("gptq", 4, True, 32, False, "Q4_0"),
        ("gptq", 4, True, 128, False, "Q4_0"),
        ("gptq", 4, False, 64, False, "Q5_0"),
        ("gptq_v2", 4, False, 64, False, "Q5_0"),
        ("gptq", 4, True, 32, True, "F32"),
        ("gptq", 2, False, 32, False, "Q4_0"),
        ("gptq", 8, True, 64, False, "Q8_0"),
        ("gptq", 8, False, 64, False, "F32"),
        ("compressed-tensors", 4, True, 32, False, "Q4_0"),
        ("compressed-tensors", 4, False, 32, False, "Q5_0"),
        ("compressed-tensors", 4, True, 32, True, "F32"),
        ("compressed-tensors", 8, True, 128, False, "Q8_0"),
    ],
)
def test_packed_integers_lose_nothing(tmp_path, method, bits, symmetric, group, reordered, kind):
    settings, tensors, weights = packed(method, bits, symmetric, group, reordered)
    assert_is(opened(tmp_path, settings, tensors), kind, weights)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("weight_type", "stack", "scale_name", "scale_shape", "block"),
    [
        (torch.float8_e4m3fn, (), "weight_scale_inv", (3, 3), (16, 48)),
        (torch.float8_e4m3fn, (2,), "weight_scale_inv", (2, 3, 3), (16, 48)),
        (torch.float8_e4m3fn, (), "weight_scale", (ROWS, 1), (1, COLUMNS)),
        (torch.float8_e4m3fn, (), "weight_scale", (ROWS,), (1, COLUMNS)),
        (torch.float8_e4m3fn, (), "weight_scale", (), (ROWS, COLUMNS)),
        (torch.float8_e4m3fn, (2,), "weight_scale", (2,), (ROWS, COLUMNS)),
        (torch.int8, (), "weight_scale", (ROWS, 1), (1, COLUMNS)),
    ],
)
def test_scaled_bytes_are_what_torch_makes_of_them(
    tmp_path, weight_type, stack, scale_name, scale_shape, block, scale_type
):
    torch.manual_seed(0)
    weight, scale = (
        (30 * torch.randn(*stack, ROWS, COLUMNS)).to(weight_type),
        torch.rand(scale_shape).to(scale_type),
    )
    grid = scale.float().reshape(*stack, -(-ROWS // block[0]), -1)
    spread = grid.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :ROWS, :COLUMNS]
    settings = {"quant_method": "fp8", "weight_block_size": block}
    if scale_name == "weight_scale":
        settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    tensors = {"m.weight": weight, f"m.{scale_name}": scale, "m.input_scale": torch.ones(1)}
    assert_is(opened(tmp_path, settings, tensors), "F32", weight.float() * spread)


def test_mxfp4_experts_are_what_transformers_makes_of_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(0, 256, (2, ROWS, 3, 16), dtype=torch.uint8)
    scales = torch.randint(118, 130, (2, ROWS, 3), dtype=torch.uint8)
    tensors = opened(tmp_path, {"quant_method": "mxfp4"}, {"m_blocks": blocks, "m_scales": scales})
    assert_is(tensors, "MXFP4", convert_moe_packed_tensors(blocks, scales).float().cpu().transpose(1, 2))


def test_a_whole_model_keeps_its_awq_values(tmp_path):
    folder = tiny_folder("qwen2", tmp_path)
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        settings, parts, expected[name] = packed("awq", 4, False, 32, shape=tuple(tensors.pop(name).shape))
        tensors |= {
            name.removesuffix(".weight") + part[1:]: torch.tensor(each).contiguous()
            for part, each in parts.items()
        }
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    loaded = read_architecture(open_checkpoint(folder)).weights["blk.0.ffn_down.weight"]
    assert loaded.kind == "Q5_0"
    np.testing.assert_array_equal(loaded.floats(), expected["model.layers.0.mlp.down_proj.weight"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bits": 3}, "bits 3"),
        ({"bits": 8}, "does not fit"),
        ({"checkpoint_format": "marlin"}, "'marlin'"),
        ({"sym": True}, "has zero points"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"rotate": 1}}, "transform_config"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "weight_block_size"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(tmp_path, change, cause):
    settings, tensors, _ = packed("gptq", 4, False, 32)
    with refused(tmp_path, cause):
        opened(tmp_path, settings | change, tensors)["m.weight"].floats()


def test_groups_out_of_order_are_not_taken_for_ordered_ones(tmp_path):
    settings, tensors, _ = packed("gptq", 4, True, 32, reordered=True)
    with refused("groups"):
        opened(tmp_path, settings | {"desc_act": False}, tensors)["m.weight"].floats()
