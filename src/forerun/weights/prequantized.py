"""Reads a `config.json`'s `quantization_config`, and presents the tensors as types that Forerun knows."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.contracts.errors import ModelError
from forerun.weights.disk import quoted
from forerun.weights.packed import Packing, unpacked
from forerun.weights.scaled import FP8_BLOCK, with_scales_applied
from forerun.weights.stored import StoredTensor

_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "dense")

_FOR_ACTIVATIONS = (
    *(".input_scale", ".input_zero_point", ".activation_scale", "_activation_scale", ".qscale_act"),
    *(".k_scale", ".v_scale", ".kv_scale", ".input_scale_ub"),
)
"""These say how another engine rounds its activations and its K/V. Forerun rounds in its own way."""


@dataclass(frozen=True)
class Scheme:
    quantized: bool = False
    packing: Packing | None = None
    block: tuple[int, int] = (FP8_BLOCK, FP8_BLOCK)

    def apply(self, tensors: Mapping[str, StoredTensor], folder: Path) -> dict[str, StoredTensor]:
        if self.quantized:
            tensors = {name: each for name, each in tensors.items() if not name.endswith(_FOR_ACTIVATIONS)}
        if self.packing:
            tensors = unpacked(tensors, self.packing, folder)
        return with_scales_applied(tensors, folder, self.block)


def read_scheme(config: Mapping[str, Any], name: str) -> Scheme:
    """Refuses a way of quantizing that cannot be read."""
    settings = config.get("quantization_config") or config.get("quantization")
    if not settings:
        return Scheme()
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    try:
        return _scheme(method, settings)
    except _UnsupportedError as error:
        how = f" with {quoted(method)}{error}" if method else ""
        raise ModelError(
            f"{name}: weights that are already quantized{how} are not supported; "
            "use the original model, or a GGUF, FP8, AWQ or GPTQ copy of it"
        ) from None


class _UnsupportedError(Exception):
    """Its text, if any, names the setting."""


def _one_of(settings: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """The first allowed value is the default."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise _UnsupportedError(f" and {key} {quoted(value)}")
    return allowed[allowed.index(value)]


def _block(settings: Mapping[str, Any], key: str) -> tuple[int, int]:
    match settings.get(key) or [FP8_BLOCK, FP8_BLOCK]:
        case [int(rows), int(columns)] if 0 < rows <= 1 << 16 and 0 < columns <= 1 << 16:
            return rows, columns
    raise _UnsupportedError(f" and {key} {quoted(settings[key])}")


def _scheme(method: object, settings: Mapping[str, Any]) -> Scheme:
    if method in ("fp8", "fbgemm_fp8", "mxfp4"):
        return Scheme(True, block=_block(settings, "weight_block_size"))
    if method == "awq":
        _one_of(settings, "version", "gemm")
        _one_of(settings, "format", "gemm")
        return Scheme(True, Packing("awq", _one_of(settings, "bits", 4), symmetric=False))
    if method == "gptq":
        form = _one_of(
            settings, "checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq_v2"
        )
        if any(not str(rule).startswith("-:") for rule in settings.get("dynamic") or ()):
            raise _UnsupportedError(" and dynamic settings for single layers")
        bits, symmetric = _one_of(settings, "bits", 4, 8, 2), _one_of(settings, "sym", True, False)
        reordered = _one_of(settings, "desc_act", True, False)
        return Scheme(True, Packing("gptq", bits, symmetric, reordered, zeros_less_one=form == "gptq"))
    if method == "compressed-tensors":
        return _compressed_scheme(settings)
    raise _UnsupportedError


def _compressed_scheme(settings: Mapping[str, Any]) -> Scheme:
    form, groups = _one_of(settings, "format", *_COMPRESSED_FORMATS), settings.get("config_groups") or {}
    _one_of(settings, "transform_config", {})
    if isinstance(sparsity := settings.get("sparsity_config"), dict):
        _one_of(sparsity, "format", "dense")
    if not isinstance(groups, dict):
        raise _UnsupportedError(f" and config_groups {quoted(groups)}")
    schemes = set()
    for group in groups.values():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            continue
        if form == "pack-quantized":
            _one_of(weights, "type", "int")
            bits, symmetric = (
                _one_of(weights, "num_bits", 4, 8, 2),
                _one_of(weights, "symmetric", True, False),
            )
            schemes.add(Scheme(True, Packing("compressed-tensors", bits, symmetric)))
        else:
            _one_of(weights, "symmetric", True)
            schemes.add(Scheme(True, block=_block(weights, "block_structure")))
    if len(schemes) > 1:
        raise _UnsupportedError(" and config_groups of several types")
    return schemes.pop() if schemes else Scheme(True)
