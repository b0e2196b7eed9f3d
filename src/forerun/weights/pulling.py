"""Downloads a model by its name, with its drafter."""

import difflib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.util.memory import format_bytes
from forerun.weights import catalogue, hub, hub_cache, listing, store
from forerun.weights.checkpoint import Vet
from forerun.weights.drafter_search import MAX_SHARE, find_drafter
from forerun.weights.gguf_files import shard_names
from forerun.weights.hub_names import HubName, UnknownModelError
from forerun.weights.local import open_local, weight_paths
from forerun.weights.model_cache import ModelCache
from forerun.weights.store import StoredModel

if TYPE_CHECKING:
    from forerun.weights.download import Repository

_log = logging.getLogger(__name__)


def pull(
    name: str, progress: Progress | None = None, drafter: bool = True, vet: Vet | None = None
) -> StoredModel:
    """Make sure that a model and its drafter are stored. A stored model is not updated. `name` is no path."""

    def vet_unless_drafter(settings: Mapping[str, Any], source: str) -> None:
        if vet and not store.describes_drafter(settings):
            vet(settings, source)

    try:
        path, on_hub = store.locate(name), store.hub_name(name)
        if not path:
            with suggesting(name):
                download(require_hub_name(name), progress, vet_unless_drafter, drafter)
        else:
            if on_hub:
                hub.complete(on_hub, path, progress)
            if drafter:
                _fetch_drafter(name, path, progress)
        if not (model := store.find_stored(name)):
            raise ModelError(f"{name}: its files were removed during the download; try again")
        ModelCache(weight_paths(model.path)[0]).mark_as_drafter(False)
    except OSError as error:
        raise ModelError(f"{error.filename or name}: {error.strerror or error}") from None
    return model


def require_hub_name(text: str) -> HubName:
    if name := store.hub_name(text):
        return name
    shown = text if text.isprintable() else repr(text)
    if "://" in text:
        raise ModelError(
            f"{shown}: only a URL of a model on huggingface.co works; download it and give its path"
        )
    raise UnknownModelError(
        f"{shown}: no such file or folder, and no model of this name (on the hub, write owner/repo[:QUANT])"
    )


@contextmanager
def suggesting(text: str) -> Iterator[None]:
    """Add the nearest known name to the error about one that is not known."""
    try:
        yield
    except UnknownModelError as error:
        sources = (entry.source.partition(":")[0] for entry in catalogue.entries())
        known = [*catalogue.short_names(), *sources, *(model.name for model in store.stored_models())]
        raise UnknownModelError(f"{error}{did_you_mean(text, known)}") from None


def did_you_mean(text: str, known: list[str]) -> str:
    """The end of a message, or nothing. A repository's name without its owner counts as near."""
    spellings = {name.rpartition("/")[2].lower(): name for name in known} | {
        name.lower(): name for name in known
    }
    nearest = difflib.get_close_matches(text.lower()[:200], spellings, 1, 0.75)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest and spellings[nearest[0]] != text else ""


def download(name: HubName, progress: Progress | None, vet: Vet | None, drafter: bool) -> Path:
    remote = hub.repository(name.repo, progress)
    path = hub.fetch(remote, hub.weight_files(remote, name, vet))
    if drafter:
        _fetch_drafter(str(name), path, progress, remote)
    return path


def _fetch_drafter(
    name: str, path: Path, progress: Progress | None, remote: "Repository | None" = None
) -> None:
    """One that cannot be had costs a notice."""
    try:
        if (model := store.find_stored(name)) and model.is_drafter:
            return
        offer = find_drafter(replace(open_local(path), name=name))
        if offer and offer.path:
            return
        if path.is_file() and (repo := hub_cache.repo_of(path)):
            remote = remote or hub.repository(repo, progress)
            if files := _drafter_beside(remote, path):
                _fetch_announced(listing.stem(files[0]), remote, files)
                return
        if offer:
            source = require_hub_name(offer.name)
            remote = hub.repository(source.repo, progress)
            _fetch_announced(offer.name, remote, hub.weight_files(remote, source, None))
    except (ModelError, OSError) as error:
        _log.warning("the model is here, but its drafter is not: %s", error)


def _drafter_beside(remote: "Repository", model: Path) -> list[str]:
    limit = MAX_SHARE * sum(file.stat().st_size for file in weight_paths(model))
    own = next((name for name in remote.sizes if Path(name).name == model.name), "")
    candidates = map(shard_names, listing.drafters_beside(remote.sizes, own))
    whole = (files for files in candidates if all(file in remote.sizes for file in files))
    return next((files for files in whole if sum(map(remote.size, files)) < limit), [])


def _fetch_announced(name: str, remote: "Repository", files: list[str]) -> None:
    remote.require(files)
    size = format_bytes(sum(map(remote.size, files)))
    _log.info("Fetching its drafter too, %s (%s); --no-download-drafter leaves it out", name, size)
    ModelCache(weight_paths(hub.fetch(remote, files))[0]).mark_as_drafter(True)
