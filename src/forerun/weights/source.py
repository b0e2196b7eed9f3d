"""Turns what the user gave as a model into a checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from forerun.contracts.errors import ModelError, SettingsError
from forerun.contracts.progress import Progress
from forerun.weights import folder, hub
from forerun.weights.checkpoint import Checkpoint, Vet
from forerun.weights.gguf_files import open_gguf

QUANTS = ("q8_0", "q4_0", "none")

_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", *folder.PICKLES)


def open_checkpoint(
    source: str | Path, *, quant: str | None = None, progress: Progress | None = None, vet: Vet | None = None
) -> Checkpoint:
    """Open `FILE.gguf`, a folder, or `owner/repo[:QUANT]`. A `Path` is never looked for on the hub.

    `quant` is what safetensors matrices are rounded to; a GGUF is used as it is. A download reports to
    `progress`, or else draws its own bar on a terminal's stderr. `vet` sees a `config.json` before any
    weights are fetched.
    """
    if quant is not None and quant.lower() not in QUANTS:
        raise SettingsError(f"quant must be one of {', '.join(QUANTS)}, not {quant!r}")
    if not str(source).strip() or "\0" in str(source):
        raise ModelError(f"{str(source)!r} is not a model; give a GGUF file, a folder or owner/repo")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises on an unknown user)
    try:
        if path.exists() or not isinstance(source, str):
            checkpoint = _open_local(path, vet)
        else:
            repo, tag = _repository(source)
            rounds = tag is not None and tag.lower() in QUANTS
            found = hub.locate(repo, tag, rounds, progress, vet)
            checkpoint = replace(_open_local(found, vet), name=repo if found.is_dir() else source)
            quant = quant or tag
    except OSError as error:
        raise ModelError(f"{error.filename or source}: {error.strerror or error}") from None
    if checkpoint.format == "gguf":
        return checkpoint
    quant = (quant or QUANTS[0]).lower()
    return replace(checkpoint, quant=None if quant == "none" else quant)


def _repository(source: str) -> tuple[str, str | None]:
    """The repository and tag that `source` names, given that it is not a local path."""
    match = hub.SOURCE.fullmatch(source)
    if match and not match["repo"].endswith(_FILE_SUFFIXES):
        return match["repo"], match["tag"]
    if not source.isprintable():
        source = repr(source)
    if "://" in source:
        raise ModelError(f"{source}: give a model on the hub as owner/repo[:QUANT], not as a URL")
    raise ModelError(f"{source}: no such file or folder (a model on the hub is written owner/repo[:QUANT])")


def _open_local(path: Path, vet: Vet | None) -> Checkpoint:
    if not path.exists():
        raise ModelError(f"{path}: no such file or folder")
    if not path.is_dir():
        if path.suffix == ".safetensors" or path.name in (folder.CONFIG, folder.INDEX):
            raise ModelError(f"{path}: give the folder that holds this file and its {folder.CONFIG}")
        return open_gguf(path)
    names = {child.name for child in path.iterdir()}
    models = hub.gguf_models(names)
    if folder.CONFIG in names and not (models and names.isdisjoint((folder.WEIGHTS, folder.INDEX))):
        return folder.open_folder(path, vet)
    if len(models) == 1:
        return open_gguf(path / min(name for name in names if hub.gguf_models([name])))
    if models:
        raise ModelError(f"{path}: there are {len(models)} GGUF models here; name one, such as {models[0]}")
    raise ModelError(f"{path}: not a model folder: it has no {folder.CONFIG} and no GGUF file")
