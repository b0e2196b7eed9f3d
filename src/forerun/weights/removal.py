"""Removes a stored model with all that was made from it. Only the hub's cache and our folders change.

A process that has loaded the model goes on running: it holds its weights in memory or in a mapping.
Windows deletes no mapped file, so there its repacked weights stay until it has ended.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from forerun.contracts.errors import ModelError
from forerun.weights import hub_cache, store
from forerun.weights.drafter_search import find_drafter
from forerun.weights.local import open_local, weight_paths
from forerun.weights.model_cache import ModelCache, bytes_in, weights_folder
from forerun.weights.pulling import did_you_mean
from forerun.weights.store import StoredModel

_PROGRAMS = {"ollama": "Ollama", "lmstudio": "LM Studio", "llama.cpp": "llama.cpp"}


@dataclass
class Removal:
    name: str
    paths: tuple[Path, ...]
    """Files and links, and folders to be removed once they are empty."""
    drafter: str | None = None
    """A drafter that goes too, as no other model uses it."""
    kept: str | None = None
    """Why the model's own files stay, if they do."""
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = bytes_in([*self.paths])

    def carry_out(self) -> None:
        failures = []
        for path in sorted(self.paths, key=lambda path: -len(path.parts)):
            try:
                if path.is_dir() and not path.is_symlink():
                    with suppress(OSError):  # a running process has just written there
                        path.rmdir()
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                failures.append(f"{path}: {error.strerror}")
        if failures:
            advice = "; stop any program that has it loaded, and try again" if os.name == "nt" else ""
            raise ModelError(
                f"{len(failures)} of the files of {self.name} remain, such as {failures[0]}{advice}"
            )


def plan_removal(name: str) -> Removal:
    """`name` is never taken for a path."""
    stored, on_hub = store.stored_models(drafters=True), store.hub_name(name)
    model = store.find_stored(name)
    repo = hub_cache.spelling_in_cache(on_hub.repo) if on_hub else ""
    in_repo = [each for each in stored if hub_cache.repo_of(each.path) == repo and not each.is_drafter]
    if on_hub and not on_hub.tag and len(in_repo) > 1 and not (model and model.format == "safetensors"):
        raise ModelError(f"{name} is several models; name one: {', '.join(each.name for each in in_repo)}")
    if not model:
        if repo and not in_repo and (paths := _repository_paths(repo)):
            return Removal(f"the unfinished download of {repo}", (*paths,))
        raise ModelError(
            f"no stored model is named {name!r}{did_you_mean(name, [each.name for each in stored])}"
        )
    others = [each for each in stored if each.path != model.path]
    drafter = _own_drafter(model, others)
    going = [model, drafter] if drafter else [model]
    paths = [
        path for each in going for path in _paths_of(each, [other for other in stored if other not in going])
    ]
    program = _PROGRAMS.get(model.source)
    kept = program and f"the weights belong to {program} and stay; remove them there"
    return Removal(model.name, (*dict.fromkeys(paths),), drafter.name if drafter else None, kept)


def plan_leftovers() -> Removal:
    """Caches whose weight files have gone, and repacked weights in the format that belonged to no model."""
    paths = sorted(weights_folder().glob("*.packed")) + sorted(weights_folder().glob(".*.part"))
    for cache in ModelCache.all():
        if not os.path.exists(cache.source):  # noqa: PTH110 (never raises)
            paths += [*cache.files(), cache.folder]
    return Removal("the caches of models that are gone", (*paths,))


def _drafter_path(model: StoredModel) -> Path | None:
    with suppress(ModelError, OSError):
        offer = find_drafter(replace(open_local(model.path), name=model.name))
        return offer.path if offer else None
    return None


def _own_drafter(model: StoredModel, others: list[StoredModel]) -> StoredModel | None:
    path = None if model.is_drafter or model.source != "huggingface" else _drafter_path(model)
    drafter = next((each for each in others if each.path == path and each.source == "huggingface"), None)
    if not drafter or not (drafter.is_drafter or ModelCache(weight_paths(drafter.path)[0]).only_drafts):
        return None
    users = (each for each in others if not each.is_drafter and each != drafter)
    return None if any(_drafter_path(each) == path for each in users) else drafter


def _paths_of(model: StoredModel, staying: list[StoredModel]) -> list[Path]:
    files, repo = weight_paths(model.path), hub_cache.repo_of(model.path)
    if not repo:
        return _caches(files)
    shared = [each for each in staying if hub_cache.repo_of(each.path) == repo]
    if all(each.is_drafter for each in shared) and not (shared and model.is_drafter):
        return _repository_paths(repo)
    home = hub_cache.home_of(repo)
    names = {Path(*file.relative_to(home).parts[2:]) for file in files}
    links = [
        link for snapshot in home.glob("snapshots/*") for name in names if (link := snapshot / name).exists()
    ]
    wanted = {each.resolve() for each in home.glob("snapshots/*/**/*") if each not in links}
    blobs = [blob for blob in home.glob("blobs/*") if blob.resolve() in {*map(Path.resolve, links)} - wanted]
    locks = [_locks(home) / f"{blob.name}.lock" for blob in blobs]
    return [*_caches(links), *_within_cache([*links, *blobs, *locks, *_shared_blobs(blobs)])]


def _caches(files: Iterable[Path]) -> list[Path]:
    return [
        path
        for cache in map(ModelCache, files)
        if cache.folder.exists()
        for path in (*cache.files(), cache.folder)
    ]


def _locks(home: Path) -> Path:
    return home.parent / ".locks" / home.name


def _repository_paths(repo: str) -> list[Path]:
    home = hub_cache.home_of(repo)
    inside = [path for root in (home, _locks(home)) if root.exists() for path in (root, *root.rglob("*"))]
    files = [path for path in inside if path.is_file()]
    return [*_caches(files), *_within_cache([*inside, *_shared_blobs([*home.glob("blobs/*")])])]


def _shared_blobs(blobs: list[Path]) -> list[Path]:
    """The cache may hold a large file once for several repositories. It goes with the last of them."""
    root = hub_cache.hub_cache()
    wanted = {blob.resolve() for blob in root.glob("*/blobs/*") if blob not in blobs}
    targets = {blob.resolve() for blob in blobs if blob.is_symlink()} - wanted
    shared = [target for target in targets if target.is_relative_to(root.resolve() / "blobs")]
    return [path for target in shared for path in target.parent.glob(f"{target.name}*")]


def _within_cache(paths: Iterable[Path]) -> list[Path]:
    """Leaves out whatever is reached through a link that leads elsewhere."""
    root = hub_cache.hub_cache().resolve()
    return [path for path in paths if os.path.lexists(path) and path.parent.resolve().is_relative_to(root)]
