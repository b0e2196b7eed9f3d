"""Opens `owner/repo[:TAG]` from the Hugging Face cache, and fetches it if it is not all there."""

import fnmatch
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.weights import folder, hub_cache, listing
from forerun.weights.checkpoint import QUANTS, Checkpoint, Vet
from forerun.weights.gguf_files import open_gguf, shard_names
from forerun.weights.hub_cache import Snapshot
from forerun.weights.hub_names import HubName

if TYPE_CHECKING:
    from forerun.weights.download import Repository

SIDE_FILES = (
    *hub_cache.EXPECTED,
    *hub_cache.TEMPLATES,
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "mask_embedding.pt",
)
"""What is fetched with a folder's config and weights, where the repository has it."""

VOCABULARIES = (
    ("tokenizer.json",),
    ("tekken.json",),
    ("tokenizer.model",),
    ("vocab.json", "merges.txt"),
    ("vocab.txt",),
)
"""The first of these that the repository has is fetched too."""

_log = logging.getLogger(__name__)


def repository(repo: str, progress: Progress | None = None) -> "Repository":
    from forerun.weights.download import Repository  # imports huggingface_hub, which is slow

    return Repository(hub_cache.spelling_in_cache(repo), progress)


def _rounds(name: HubName) -> bool:
    """Whether safetensors can serve the tag, if no GGUF does."""
    return (name.tag or "").lower() in QUANTS


def cached(name: HubName) -> Path | None:
    return hub_cache.find(hub_cache.spelling_in_cache(name.repo), name.tag, _rounds(name))


def complete(name: HubName, path: Path, progress: Progress | None) -> None:
    """Add the small files that a cached folder lacks, if the hub can be reached."""
    if path.is_dir() and (lacking := Snapshot.at(path).unsettled()):
        try:
            _fetch_side_files(repository(name.repo, progress).at_commit(path.name))
            Snapshot.at(path).settle()
        except ModelError:
            _log.warning("%s is cached without %s, and the hub cannot supply it now", name.repo, lacking[0])


def choose(remote: "Repository", name: HubName) -> str | None:
    """The GGUF file that the name means, or None for the repository's safetensors."""
    repo, tag, names = name.repo, name.tag, remote.sizes.keys()
    has_folder = folder.CONFIG in names and not names.isdisjoint((folder.WEIGHTS, folder.INDEX))
    if (chosen := listing.choose(names, tag)) and (tag or not has_folder):
        return chosen
    if has_folder and (not tag or _rounds(name)):
        return None
    if models := listing.gguf_models(names):
        problem = f"no GGUF file matches {tag}" if tag else "name one of its files, as in owner/repo:QUANT"
        raise ModelError(f"{repo}: {problem}; it has {', '.join(map(listing.stem, models))}")
    if has_folder:
        raise ModelError(f"{repo}: it has no GGUF files, so leave out :{tag}")
    if pickles := sorted(each for each in names if each.endswith(folder.PICKLES)):
        raise folder.pickle_error(repo, pickles[0])
    raise ModelError(f"{repo}: it holds neither a GGUF model nor {folder.CONFIG} with {folder.WEIGHTS}")


def weight_files(remote: "Repository", name: HubName, vet: Vet | None) -> list[str]:
    """The large files that the model needs. Its small ones are fetched, and `vet` sees its settings."""
    if chosen := choose(remote, name):
        remote.require(shard_names(chosen))
        header = open_gguf(remote.snapshot / chosen, remote)
        if vet:
            vet(header.metadata, str(name))
        return shard_names(chosen)
    remote.fetch([folder.CONFIG])
    folder.read_config(remote.snapshot, name.repo, vet)
    _fetch_side_files(remote)
    if folder.WEIGHTS not in remote.sizes:
        remote.fetch([folder.INDEX])
    return folder.weight_names(remote.snapshot, remote)


def fetch(remote: "Repository", files: list[str]) -> Path:
    """Download what `weight_files` named. Returns the GGUF file or the folder."""
    remote.fetch(files)
    if files[0].lower().endswith(".gguf"):
        return remote.snapshot / files[0]
    Snapshot.at(remote.snapshot).settle()
    return remote.snapshot


def open_headers(name: HubName, progress: Progress | None, vet: Vet | None) -> Checkpoint:
    """A checkpoint whose weights stay on the hub."""
    remote = repository(name.repo, progress)
    if chosen := choose(remote, name):
        return replace(open_gguf(remote.snapshot / chosen, remote), remote=True)
    weight_files(remote, name, vet)
    return replace(folder.open_folder(remote.snapshot, files=remote), remote=True)


def _fetch_side_files(remote: "Repository") -> None:
    names = remote.sizes.keys()
    vocabulary = next((files for files in VOCABULARIES if names >= {*files}), ())
    templates = fnmatch.filter(names, "additional_chat_templates/*.jinja")
    remote.fetch([name for name in dict.fromkeys((*vocabulary, *SIDE_FILES, *templates)) if name in names])
