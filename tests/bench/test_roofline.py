import json

import gguf
import numpy as np
import pytest

from forerun.bench import record
from forerun.bench.roofline import Readings, Roofline
from forerun.bench.traffic import Traffic
from tests.support.converted import converted_path
from tools import synthetic_gguf

QWEN3_8B = {
    **{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288},
    **{"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8},
}
MIXTRAL = QWEN3_8B | {
    **{"model_type": "mixtral", "vocab_size": 32000, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None},
}
QWEN36_27B = {
    **{"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408},
    **{"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4},
    "linear_num_value_heads": 48,
}
QWEN36_35B = {
    "model_type": "qwen3_5_moe",
    "text_config": {
        **{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16},
        **{"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    },
}
V4_FLASH = {
    **{"model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43},
    **{"num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024},
    **{"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "hc_mult": 4},
    **{"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "sliding_window": 128},
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}


@pytest.fixture
def predict(bench, tmp_path):
    def run(config, *flags, **options):
        (tmp_path / "config.json").write_text("\ufeff" + json.dumps(config), encoding="utf-8")
        found = bench("roofline", "-m", tmp_path, "--bandwidth", 1000, "--json", *flags, **options)
        return found if options else found[0]

    return run


@pytest.mark.parametrize(
    ("config", "parameters", "experts", "key_values"),
    [
        (QWEN3_8B, 8_190_735_360, 0, 36 * 8 * 256 * 4096),
        (MIXTRAL, 46_702_792_704, 32 * 2 * 3 * 14336 * 4096, 32 * 8 * 256 * 4096),
        (QWEN36_27B, 26_895_998_464, 0, 16 * 4 * 512 * 4096),
        (QWEN36_35B, 34_660_610_688, 40 * 8 * 3 * 512 * 2048, 10 * 2 * 512 * 4096),
        (V4_FLASH, 284_332_230_231, 43 * 6 * 3 * 2048 * 4096, (43 * 128 + 21 * (512 + 256) + 20 * 32) * 512),
    ],
)
def test_a_config_gives_the_parameters_that_transformers_counts(
    predict, config, parameters, experts, key_values
):
    found = predict(config, "--ctx", 4096, "--expert-bits", 4)
    assert found["parameters"] == parameters
    assert (found["experts_bytes"], found["key_values_bytes"]) == (experts // 2, 2 * key_values)
    assert found["floor_ms"] == pytest.approx(found["bytes"] / 1e9)
    assert found["share"] is None


def test_the_embedding_table_counts_only_as_a_head(predict):
    own, tied = (predict(QWEN3_8B | {"tie_word_embeddings": tie}, "--bits", 8) for tie in (False, True))
    assert own["weight_bytes"] == tied["weight_bytes"] == tied["stored_bytes"]
    assert own["stored_bytes"] - own["weight_bytes"] == 151936 * 4096


def test_the_model_may_come_first(bench):
    flags = converted_path("qwen3"), "--bandwidth", 100
    assert bench("roofline", *flags) == bench("roofline", "-m", *flags)


def test_the_header_of_the_27b_file_is_enough(bench, predict, tmp_path):
    contents = synthetic_gguf.contents_of(synthetic_gguf.SHAPES["27b"])
    synthetic_gguf.write_header(contents, path := tmp_path / "header")
    (found,) = bench("roofline", "-m", path, "--bandwidth", 3132, "--json")
    assert round(found["weight_bytes"] / 1e9, 1) == 15.8
    assert found["recurrent_bytes"] == 48 * 4 * (48 * 128 * 128 + 3 * 10240)
    same = "parameters", "key_values_bytes", "recurrent_bytes"
    assert [found[key] for key in same] == [predict(QWEN36_27B)[key] for key in same]
    probed = bench("roofline", "-m", path, "--backend", "reference", "--probe-mb", 1, "--repeats", 1)
    assert "the best of 1 rounds" in probed and "Measured step" not in probed


def test_a_header_of_experts_in_a_type_that_does_not_run(bench, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "qwen3moe")
    counts = {"block_count": 2, "embedding_length": 256, "attention.head_count": 2}
    counts |= {
        "context_length": 64,
        "expert_count": 8,
        "expert_used_count": 2,
        "expert_feed_forward_length": 1,
    }
    counts |= {"attention.layer_norm_rms_epsilon": 1}
    for key, count in counts.items():
        writer.add_uint32(f"qwen3moe.{key}", count)
    names = "token_embd", "output", "blk.0.ffn_up_exps", "blk.1.nextn.eh_proj", "blk.1.ffn_up_exps"
    for name in names:
        writer.add_tensor_info(
            f"{name}.weight", (8, 256), np.dtype("f4"), 8 * 66, gguf.GGMLQuantizationType.IQ2_XXS
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    (found,) = bench("roofline", "-m", tmp_path / "m.gguf", "--bandwidth", 1, "--depth", 10, "--json")
    parts = [found[f"{part}_bytes"] for part in ("dense", "experts", "key_values")]
    assert parts == [8 * 66, 2 * 66, 10 * 2 * 512]


@pytest.mark.parametrize("name", ["folder", "hybrid", "gguf"])
def test_a_measurement_reads_what_a_prediction_does(bench, request, name):
    model = converted_path("qwen3") if name == "gguf" else request.getfixturevalue(name)
    flags = "roofline", "-m", model, "--depth", 70, "--json"
    (found,) = bench(*flags, "-t", 1, "--probe-mb", 2, "--repeats", 2)
    (predicted,) = bench(*flags, "--bandwidth", 1)
    assert found["bytes"] == predicted["bytes"]
    assert found["bandwidth_gbs"] == max(found["probes_gbs"]) and len(found["probes_gbs"]) == 2
    assert found["share"] == pytest.approx(found["bytes"] / found["bandwidth_gbs"] / found["step_ms"] / 1e6)
    assert found["setup"]["machine"]["backend"].endswith("1 thread)")
    assert found["setup"]["settings"]["threads"] == 1 and "numpy" in found["setup"]["versions"]


@pytest.mark.parametrize(
    ("key_values", "step", "cache", "expected"),
    [
        (0, 1.25, 0, "add 25% at most; the lever left is more tokens"),
        (50, 1.25, 0, "a shorter context (K/V is 50%"),
        (0, 2, 0, "up to 2.0x"),
        (0, 2, 30, "stay in the caches"),
        (0, 0.9, 0, "stay in the caches"),
    ],
)
def test_the_lever_goes_by_the_best_probe_and_the_median_step(key_values, step, cache, expected):
    readings = Readings([60, 100, 80], [0.1, step, 9])
    assert expected in Roofline.of(Traffic(100 - key_values, 0, key_values, 0), readings).lever(cache)


def test_shared_caches_count_once(tmp_path):
    for cpu in range(4):
        for level, size, owners in (2, "1024K", cpu), (3, "32768K", cpu // 2):
            folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/cache/index{level}"
            folder.mkdir(parents=True)
            for name, value in ("level", level), ("size", size), ("shared_cpu_list", owners):
                (folder / name).write_text(f"{value}\n")
    assert (record.largest_cache(tmp_path), record.largest_cache(tmp_path / "none")) == (64 << 20, 0)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"model_type": "mamba2"}, (), "'mamba2' is not supported"),
        ({"model_type": ["x"]}, (), "must be the name of an architecture"),
        (QWEN3_8B | {"hidden_size": None}, (), "hidden_size is missing"),
        (V4_FLASH | {"compress_ratios": [4]}, (), "compress_ratios must be"),
        (V4_FLASH | {"num_experts_per_tok": 999}, (), "num_experts_per_tok must be"),
        (QWEN3_8B, ("--bandwidth", "nan"), "--bandwidth must be a number"),
        (QWEN3_8B, ("-m", "m.gguf", "--bits", 4), "its own types"),
    ],
)
def test_bad_predictions(predict, config, flags, cause):
    assert cause in predict(config, *flags, status=1)
