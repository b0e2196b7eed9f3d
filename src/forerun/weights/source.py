"""Turns what the user gave as a model into a checkpoint."""

import os
import re
from dataclasses import replace
from pathlib import Path

from forerun.contracts.errors import ModelError, SettingsError
from forerun.contracts.progress import Progress
from forerun.weights import hub, pulling, store
from forerun.weights.checkpoint import QUANTS, Checkpoint, Vet
from forerun.weights.local import open_local, weight_paths
from forerun.weights.model_cache import ModelCache

__all__ = ["QUANTS", "open_checkpoint"]

_HASH = re.compile("(sha256-)?[0-9a-f]{40,64}")
"""The name of a snapshot in the hub's cache, or of a file of Ollama's."""


def open_checkpoint(
    source: str | Path,
    *,
    quant: str | None = None,
    progress: Progress | None = None,
    vet: Vet | None = None,
    drafter: bool = False,
    headers_only: bool = False,
) -> Checkpoint:
    """Open `FILE.gguf`, a folder, a stored model's name, a short name, or `owner/repo[:QUANT]`.

    A `Path` is only a path. `quant` is what safetensors matrices are rounded to; a GGUF is used as it is.
    A download reports to `progress`, or else draws its own bar on a terminal's stderr, and brings the model's
    drafter too if `drafter` is set. `vet` sees the model's settings before any weights are fetched. With
    `headers_only`, weights that are not on disk stay on the hub, and reading a tensor is a request.
    """
    if quant is not None and quant.lower() not in QUANTS:
        raise SettingsError(f"quant must be one of {', '.join(QUANTS)}, not {quant!r}")
    if not str(source).strip() or "\0" in str(source):
        raise ModelError(f"{str(source)!r} is not a model; give a GGUF file, a folder or owner/repo")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises on an unknown user)
    try:
        if path.exists() or not isinstance(source, str):
            checkpoint, stored_as = open_local(path, vet), store.name_at(path.absolute())
            if stored_as and _HASH.fullmatch(checkpoint.name):
                checkpoint = replace(checkpoint, name=stored_as)
        else:
            checkpoint, stored_as = _open_named(source, progress, vet, drafter, headers_only), source
        if not headers_only:
            cache = ModelCache(weight_paths(checkpoint.path)[0])
            cache.mark_used(create=stored_as is not None)
            if stored_as == source:
                cache.mark_as_drafter(False)
    except OSError as error:
        raise ModelError(f"{error.filename or source}: {error.strerror or error}") from None
    if checkpoint.format == "gguf":
        return checkpoint
    quant = (quant or checkpoint.quant or QUANTS[0]).lower()
    return replace(checkpoint, quant=None if quant == "none" else quant)


def _open_named(
    source: str, progress: Progress | None, vet: Vet | None, drafter: bool, headers_only: bool
) -> Checkpoint:
    name, path = store.hub_name(source), store.locate(source)
    if path:
        if name:
            hub.complete(name, path, progress)
        checkpoint = open_local(path, vet)
    else:
        with pulling.suggesting(source):
            name = pulling.require_hub_name(source)
            if headers_only:
                checkpoint = hub.open_headers(name, progress, vet)
            else:
                checkpoint = open_local(pulling.download(name, progress, vet, drafter), vet)
    if name and checkpoint.format == "safetensors":
        return replace(checkpoint, name=name.repo, quant=name.tag)
    return replace(checkpoint, name=str(name) if name and "/" in source else source)
