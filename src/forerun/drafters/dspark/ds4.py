"""Reads ds4's support file, whose drafter is made of its target's own kind of layers."""

from typing import Any

from forerun.contracts.drafter import MAX_DRAFT
from forerun.drafters.dspark.network import DSparkConfig
from forerun.layers.drafter_trunk import DrafterTrunkSpec
from forerun.layers.weights import Weights
from forerun.models import Architecture
from forerun.models.common.config import MAX_LAYERS, MAX_WIDTH
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory
from forerun.weights.checkpoint import Checkpoint

ARCHITECTURE = "deepseek4-dspark"

_PREFIXES = ("deepseek4.dspark.", "deepseek4.dspark_", "dspark.")


def read_support_file(
    checkpoint: Checkpoint, target: Architecture
) -> tuple[DSparkConfig, Weights, DrafterTrunkSpec]:
    """The weights get the names that `DSpark` knows."""
    values: dict[str, Any] = {}
    for prefix in _PREFIXES:
        values |= {
            f"dspark.{k[len(prefix) :]}": v for k, v in checkpoint.metadata.items() if k.startswith(prefix)
        }
    keys = Fields(values, str(checkpoint.path), "dspark.")
    if not target.family.drafter_trunk:
        raise keys.error("this drafter does not fit the model: it is DeepSeek-V4's, and the model is not")
    taps, depth = keys.get("target_layer_ids"), target.config.depth
    if not (isinstance(taps, list) and taps and all(type(t) is int and 0 <= t < depth for t in taps)):
        raise keys.bad("target_layer_ids", f"a list of the model's layers, which are 0 to {depth - 1}")
    present = sum(name.endswith(".attn_kv.weight") for name in checkpoint.tensors)
    count = keys.integer("stage_count", 1, MAX_LAYERS, keys.get("n_layers", present))
    block, rank = keys.integer("block_size", 1, MAX_DRAFT), keys.integer("markov_rank", 1, MAX_WIDTH)
    stages = target.family.drafter_trunk(target.config, count, block)
    trunk = stages.config

    width, last = trunk.width, f"mtp.{count - 1}."
    listing = [
        ("fc.weight", "mtp.0.main_proj.weight", (width, len(taps) * width)),
        ("enc.output_norm.weight", "mtp.0.main_norm.weight", (width,)),
        *stages.tensors(),
        *(
            (f"markov_w{n}.weight", f"{last}markov_head.markov_w{n}.weight", (trunk.vocab_size, rank))
            for n in (1, 2)
        ),
        ("conf_proj.weight", f"{last}confidence_head.proj.weight", (1, width + rank)),
    ]
    inventory = Inventory(checkpoint)
    inventory.reshape(f"{last}confidence_head.proj.weight", (width + rank,), (1, width + rank))
    weights = {ours: inventory.take(theirs, *shape) for ours, theirs, shape in listing}
    inventory.finish()
    config = DSparkConfig(
        trunk=trunk,
        taps=tuple(taps),
        block=block,
        mask_token=keys.integer("noise_token_id", 0, trunk.vocab_size - 1),
        first_row=0,
        causal=(False,) * count,
        markov="vanilla",
        rank=rank,
        confident=True,
        confidence_reads_markov=True,
        calibration=((1.0, 0.0),) * block,
    )
    return config, weights, stages
