"""Opens a model that is at a path: a GGUF file, or a folder of either kind."""

from pathlib import Path

from forerun.contracts.errors import ModelError
from forerun.weights import folder, listing
from forerun.weights.checkpoint import Checkpoint, Vet
from forerun.weights.gguf_files import open_gguf, shard_names


def open_local(path: Path, vet: Vet | None = None) -> Checkpoint:
    if not path.exists():
        raise ModelError(f"{path}: no such file or folder")
    if not path.is_dir():
        if path.suffix == ".safetensors" or path.name in (folder.CONFIG, folder.INDEX):
            raise ModelError(f"{path}: give the folder that holds this file and its {folder.CONFIG}")
        return open_gguf(path)
    names = {child.name for child in path.iterdir()}
    models = listing.gguf_models(names)
    if folder.CONFIG in names and not (models and names.isdisjoint((folder.WEIGHTS, folder.INDEX))):
        return folder.open_folder(path, vet)
    if len(models) == 1:
        return open_gguf(path / min(names.intersection(shard_names(models[0]))))
    if models:
        raise ModelError(f"{path}: there are {len(models)} GGUF models here; name one, such as {models[0]}")
    raise ModelError(f"{path}: not a model folder: it has no {folder.CONFIG} and no GGUF file")


def weight_paths(path: Path) -> list[Path]:
    """The files that hold the tensors of a GGUF model or a safetensors folder."""
    if path.is_dir():
        return [path / name for name in folder.weight_names(path)]
    return [path.with_name(name) for name in shard_names(path.name)]
