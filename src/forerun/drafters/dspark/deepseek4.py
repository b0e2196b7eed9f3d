"""Reads DeepSeek-V4's drafter, which is made of its target's own kind of layers, in three layouts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.contracts.drafter import MAX_DRAFT
from forerun.drafters.dspark.config import DSparkConfig
from forerun.drafters.dspark.gguf_layouts import LUCEBOX_NAMES
from forerun.drafters.dspark.heads import take_confidence, take_markov
from forerun.drafters.tensors import DrafterTensors, folder_names, layers_entered, layers_left
from forerun.layers.drafter_trunk import DrafterTrunkSpec
from forerun.layers.weights import Weights
from forerun.models import Architecture
from forerun.models.common.config import MAX_LAYERS, MAX_WIDTH
from forerun.models.common.fields import Fields
from forerun.weights.checkpoint import Checkpoint

_LAYOUTS = {"deepseek4-dspark": "ds4", "deepseek4-dflash-draft": "lucebox"}
_DS4_PREFIXES = ("deepseek4.dspark.", "deepseek4.dspark_", "dspark.")


def stages_layout(metadata: Mapping[str, Any]) -> str | None:
    """Whose layout the file has, if it is such a drafter."""
    architecture = str(metadata.get("general.architecture"))
    if architecture == "dflash" and metadata.get("dflash.hyper_connection.count"):
        return "llama.cpp"
    return _LAYOUTS.get(architecture)


def read_stages(
    checkpoint: Checkpoint, target: Architecture, layout: str
) -> tuple[DSparkConfig, Weights, DrafterTrunkSpec]:
    """The weights get the names that `DSpark` knows."""
    file = Fields(checkpoint.metadata, str(checkpoint.path))
    if not target.family.drafter_trunk:
        raise file.error("this drafter does not fit the model: it is DeepSeek-V4's, and the model is not")
    own = replace(file, prefix=f"{file.get('general.architecture')}.")
    present, largest = (
        sum(name.endswith(".attn_kv.weight") for name in checkpoint.tensors),
        target.vocab_size - 1,
    )
    count = own.integer("block_count", 1, MAX_LAYERS, present or 1)
    if layout == "ds4":
        keys, taps_key = _ds4_keys(file), "target_layer_ids"
        count = keys.integer("stage_count", 1, MAX_LAYERS, keys.get("n_layers", present))
        taps, mask = layers_left(keys, taps_key), keys.integer("noise_token_id", 0, largest)
    elif layout == "lucebox":
        keys, taps_key = replace(own, prefix=f"{own.prefix}dflash."), "capture_layer_ids"
        taps, mask = layers_left(keys, taps_key), keys.integer("mask_token_id", 0, largest)
    else:
        keys, taps_key = own, "target_layers"
        taps, mask = layers_entered(keys, taps_key), file.integer("tokenizer.ggml.mask_token_id", 0, largest)
    if not all(0 <= tap < target.config.depth for tap in taps):
        raise keys.bad(taps_key, f"a list of the model's layers, which are 0 to {target.config.depth - 1}")
    keys.only("sample_from_anchor", True)
    block = keys.integer("block_size", 1, MAX_DRAFT)
    stages = target.family.drafter_trunk(target.config, count, block)
    for key, value in stages.settings.items():
        if not math.isclose(own.number(key, 0, math.inf, value), value, rel_tol=1e-6):
            raise own.bad(key, f"{value:g}, as the model's is")

    names = {"ds4": _ds4_names(stages), "lucebox": LUCEBOX_NAMES, "llama.cpp": {}}[layout]
    tensors, width = DrafterTensors(checkpoint, names), target.config.width
    tensors.take("fc.weight", width, len(taps) * width)
    tensors.take("enc.output_norm.weight", width)
    tensors.take_all(stages.tensors())
    rank = keys.integer("markov_rank", 1, MAX_WIDTH) if keys.get("markov_rank") else None
    markov, rank = take_markov(tensors, target.vocab_size, target.vocab_size, width, rank)
    reads_markov, weights = take_confidence(tensors, width, rank), tensors.finish()
    config = DSparkConfig(
        trunk=stages.config,
        taps=taps,
        block=block,
        mask_token=mask,
        first_row=0,
        causal=(False,) * count,
        markov=markov,
        rank=rank,
        confident="conf_proj.weight" in weights,
        confidence_reads_markov=reads_markov,
        calibration=((1.0, 0.0),) * block,
    )
    return config, weights, stages


def _ds4_keys(file: Fields) -> Fields:
    values = {
        f"dspark.{key.removeprefix(prefix)}": value
        for prefix in _DS4_PREFIXES
        for key, value in file.values.items()
        if key.startswith(prefix)
    }
    return Fields(values, file.source, "dspark.")


def _ds4_names(stages: DrafterTrunkSpec) -> dict[str, str]:
    last = f"mtp.{stages.config.depth - 1}."
    return folder_names(stages.tensors()) | {
        "fc.weight": "mtp.0.main_proj.weight",
        "enc.output_norm.weight": "mtp.0.main_norm.weight",
        **{f"markov_w{n}.weight": f"{last}markov_head.markov_w{n}.weight" for n in (1, 2)},
        "conf_proj.weight": f"{last}confidence_head.proj.weight",
    }
