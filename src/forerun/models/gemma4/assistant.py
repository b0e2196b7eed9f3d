"""Gemma 4's assistant: an MTP head of a few narrow Gemma 4 layers, which attend to the target's own K/V."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.layers.attention import AttentionSpec
from forerun.layers.rope import RopeTables
from forerun.layers.transformer import ModelConfig, transformer_tensors
from forerun.layers.weights import Listing, Norm, Projections, Scope, modules
from forerun.models.common.config import MAX_WIDTH, text_config
from forerun.models.common.fields import Fields
from forerun.models.gemma4.config import from_gguf, from_json
from forerun.models.gemma4.network import Gemma4Config, Layer
from forerun.weights.checkpoint import Checkpoint


class Gemma4AssistantSpec:
    """An `AssistantSpec`. Its layers are read as a whole model's, and then lose their K/V."""

    # Centroids let other engines score only part of the head. Scoring all of it gives what that approximates.
    unused = ("masked_embedding.centroids.weight", "masked_embedding.token_ordering", "lm_head.weight")

    def __init__(self, checkpoint: Checkpoint, target: ModelConfig) -> None:
        settings = Fields(checkpoint.metadata, str(checkpoint.path))
        if checkpoint.format == "gguf":
            keys = replace(settings, prefix=f"{settings.get('general.architecture')}.")
            config = from_gguf(keys.without("attention.shared_kv_layers"), checkpoint.tensors)
            self.target_width = keys.integer("embedding_length_out", 1, MAX_WIDTH)
        else:
            own = {"model_type": str(settings.get("model_type")), "num_kv_shared_layers": 0}
            config = from_json(text_config(settings).with_values(own))
            self.target_width = settings.integer("backbone_hidden_size", 1, MAX_WIDTH, 1536)
        if config.input_width or config.mixture:
            raise settings.error(
                "an assistant with experts, or an embedding for each layer, is not supported"
            )
        self.config = config.with_attention(projected="q")
        self._cache_numbers = [_cache_for(layer, target, settings) for layer in self.config.attention]

    def tensors(self) -> Listing:
        width, target_width = self.config.width, self.target_width
        return transformer_tensors(self.config) + modules(
            [
                ("nextn.pre_projection", "pre_projection", (width, 2 * target_width)),
                ("nextn.post_projection", "post_projection", (target_width, width)),
            ]
        )

    def build(self, own: Scope, positions: int) -> "Gemma4Assistant":
        return Gemma4Assistant(own, self.config, self._cache_numbers, positions)


def _cache_for(layer: AttentionSpec, target: ModelConfig, settings: Fields) -> int:
    """The number of the target's last cache with the same window."""
    owners = [each for each in target.attention if each.state]
    number = max((n for n, each in enumerate(owners) if each.window == layer.window), default=None)
    if number is None or owners[number].head_dim != layer.head_dim or layer.heads % owners[number].kv_heads:
        raise settings.error("this drafter does not fit the model: their windows or their heads differ")
    return number


class Gemma4Assistant:
    def __init__(self, own: Scope, config: Gemma4Config, cache_numbers: list[int], positions: int) -> None:
        self.rope, self.cache_numbers = RopeTables(own.backend, config.ropes, positions), cache_numbers
        self.before, self.after = (Projections(own, f"nextn.{end}_projection") for end in ("pre", "post"))
        self.layers = [Layer(own.under(f"blk.{index}."), config, index) for index in range(config.depth)]
        self.norm = Norm(own, "output_norm", config.eps)

    def __call__(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        [x], cos_sin = self.before(ops, x), self.rope.at(ops, rows.positions)
        for layer, number in zip(self.layers, self.cache_numbers, strict=True):
            x = layer(ops, x, None, rows, cos_sin, caches[number])
        normed = self.norm(ops, x)
        return self.after(ops, normed)[0], normed
