"""One layer: a mixer, which looks at other tokens, and a feed-forward network, each added to the stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, StateSpec
from forerun.layers.experts import MixtureSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.rope import CosSin, Rope
from forerun.layers.weights import Listing, Norm, Scope, modules

_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_WITH_POST_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class MixerSpec(Protocol):
    """Attention, or what stands in its place."""

    @property
    def rope(self) -> Rope | None: ...

    @property
    def state(self) -> StateSpec: ...

    def tensors(self, width: int) -> Listing: ...

    def summary(self) -> dict[str, Any]:
        """For `forerun inspect`. A list holds what may differ by the layer."""

    def build(self, own: Scope, eps: float) -> Any:
        """The mixer: called with the ops, its input, the rows, their `CosSin`, and the caches of `state`."""


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec | MixtureSpec
    post_norms: bool = False
    """Both results are normalised before they are added."""
    post_norm_eps: float | None = None
    """By default, that of the other norms."""
    residual_scale: float = 1.0
    """Multiplies both results before they are added."""

    def tensors(self, width: int) -> Listing:
        names = _WITH_POST_NORMS if self.post_norms else _NORMS
        norms = modules((name, folder_name, (width,)) for name, folder_name in names.items())
        return [*norms, *self.mixer.tensors(width), *self.feed_forward.tensors(width)]


class Block:
    def __init__(self, own: Scope, spec: LayerSpec, eps: float) -> None:
        self.spec = spec
        self.mixer_norm, self.mixer = Norm(own, "attn_norm", eps), spec.mixer.build(own, eps)
        self.ffn_norm, self.feed_forward = Norm(own, "ffn_norm", eps), spec.feed_forward.build(own)
        self.post_mixer_norm, self.post_ffn_norm = (
            Norm(own, name, spec.post_norm_eps or eps) if spec.post_norms else None
            for name in ("post_attention_norm", "post_ffw_norm")
        )

    def __call__(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], cos_sin: CosSin, caches: Sequence[Cache]
    ) -> Tensor:
        mixed = self.mixer(ops, self.mixer_norm(ops, x), rows, cos_sin, caches)
        x = self._add(ops, x, mixed, self.post_mixer_norm)
        return self._add(ops, x, self.feed_forward(ops, self.ffn_norm(ops, x)), self.post_ffn_norm)

    def _add(self, ops: Ops, x: Tensor, branch: Tensor, norm: Norm | None) -> Tensor:
        branch = norm(ops, branch) if norm else branch
        return ops.residual(x, scaled(ops, branch, self.spec.residual_scale))


def scaled(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
