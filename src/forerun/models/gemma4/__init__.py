"""Gemma 4's text model: Gemma 3's windows and norms, with wider heads where a layer sees the whole context.

The sizes add some of these: experts beside the dense network, an embedding for each layer, layers that read
another's K/V, and keys that also serve as values.
"""

import numpy as np

from forerun.models.common.inventory import Inventory
from forerun.models.family import Family
from forerun.models.gemma4.assistant import Gemma4AssistantSpec
from forerun.models.gemma4.config import from_gguf, from_json
from forerun.models.gemma4.network import Gemma4, Gemma4Config, model_tensors
from forerun.weights.stored import StoredTensor

_RENAMES = {
    r"^(?=per_layer_(model_projection|projection_norm))": "model.",
    r"\.router\.proj\.": ".mlp.gate.",
    r"(?<=\d)\.experts\.": ".mlp.experts.",
    r"\.ffn_gate_inp\.scale$": ".ffn_gate_inp_norm.weight",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",  # Ollama's
}


def _unread(config: Gemma4Config) -> tuple[str, ...]:
    """The first release also holds projections for the layers that read another's K/V."""
    borrowers = [index for index, layer in enumerate(config.layers) if not layer.mixer.state]
    patterns = (
        "blk.{}.attn_k",
        "blk.{}.attn_v",
        "model.layers.{}.self_attn.k_",
        "model.layers.{}.self_attn.v_",
    )
    return tuple(pattern.format(index) for index in borrowers for pattern in patterns)


def _offer_unit_scales(inventory: Inventory, config: Gemma4Config) -> None:
    """A file may leave out the factor on a layer's result."""
    pattern = "blk.{}.layer_output_scale.weight" if inventory.gguf else "model.layers.{}.layer_scalar"
    for name in map(pattern.format, range(config.depth)):
        if name not in inventory:
            inventory.offer(name, StoredTensor.from_floats(name, np.ones(1)))


GEMMA4 = Family(
    name="gemma4",
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    architectures=("gemma4",),
    example="ggml-org/gemma-4-E4B-it-GGUF",
    from_json=from_json,
    from_gguf=from_gguf,
    tensors=model_tensors,
    build=Gemma4,
    renames=_RENAMES,
    unread=_unread,
    rearrange=_offer_unit_scales,
    assistant=Gemma4AssistantSpec,
)
