"""Finds `owner/repo[:QUANT]` in the Hugging Face cache, and fetches it if it is not all there."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.util.files import replacing
from forerun.weights import folder
from forerun.weights.checkpoint import Vet
from forerun.weights.gguf_files import model_name, shard_names

if TYPE_CHECKING:
    from forerun.weights.download import Repository

SOURCE = re.compile(r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(?P<tag>[\w.-]+))?", re.ASCII)

PREFERRED = ("Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q4_K_S", "Q4_0", "IQ4_XS", "BF16", "F16", "F32")
"""Without a tag, the first of these that a GGUF repository has."""

_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_EXTRAS = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)


def locate(repo: str, tag: str | None, rounds: bool, progress: Progress | None, vet: Vet | None) -> Path:
    """A GGUF file or a safetensors folder. `rounds`: safetensors can serve the tag, if no GGUF does."""
    home = hub_cache() / f"models--{repo.replace('/', '--')}"
    return _cached(home, tag, rounds) or _fetch(home, repo, tag, rounds, progress, vet)


def hub_cache() -> Path:
    """Where `huggingface_hub` keeps its files, worked out without the time that importing it takes."""
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()


def gguf_models(names: Collection[str]) -> list[str]:
    """The first file of each language model among `names`, leaving out vision towers and other companions."""
    companion = re.compile(r"mmproj|^mtp-|(^|[.-])imatrix(_\w+)?\.gguf$", re.IGNORECASE)
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({shard_names(name)[0] for name in files if not companion.search(PurePosixPath(name).name)})


def _choose(models: Collection[str], tag: str | None) -> str | None:
    for wanted in [tag] if tag else PREFERRED:
        # A tag is a whole word, so that Q4_K is not Q4_K_M and F16 is not BF16.
        word = re.compile(rf"(^|[-./]|(?<![0-9KS])_){re.escape(model_name(wanted))}($|[-./])", re.IGNORECASE)
        if matches := [name for name in models if word.search(model_name(name))]:
            return min(matches, key=lambda name: (len(model_name(name)), name))
    return None


def _cached(home: Path, tag: str | None, rounds: bool) -> Path | None:
    try:
        snapshot = home / "snapshots" / (home / "refs" / "main").read_text().strip()
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    except (OSError, ValueError):
        return None
    whole = [name for name in gguf_models(names) if names.issuperset(shard_names(name))]
    if tag and (chosen := _choose(whole, tag)):
        return snapshot / chosen
    if (not tag or rounds) and _holds_folder(snapshot, names):
        return snapshot
    if not tag and whole:
        return snapshot / (_choose(whole, None) or whole[0])
    return None


def _holds_folder(snapshot: Path, names: set[str]) -> bool:
    """Weights are fetched last, but another program may have fetched them without the tokenizer."""
    if folder.CONFIG not in names or names.isdisjoint((folder.WEIGHTS, folder.INDEX)):
        return False
    settled = all(name in names or _absence(snapshot, name).exists() for name in _TOKENIZER)
    return settled and names.issuperset(folder.weight_names(snapshot))


def _absence(snapshot: Path, name: str) -> Path:
    """The empty file by which the cache remembers that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _fetch_folder(remote: "Repository", repo: str, vet: Vet | None) -> None:
    remote.fetch([folder.CONFIG])
    folder.read_config(remote.snapshot, repo, vet)
    remote.fetch([name for name in (*_TOKENIZER, *_EXTRAS) if name in remote.names])
    for name in set(_TOKENIZER) - remote.names:
        with replacing(_absence(remote.snapshot, name)) as temporary:
            temporary.touch()
    if folder.WEIGHTS in remote.names:
        remote.fetch([folder.WEIGHTS])
    else:
        remote.fetch([folder.INDEX])
        remote.fetch(folder.indexed_names(remote.snapshot / folder.INDEX))


def _fetch(
    home: Path, repo: str, tag: str | None, rounds: bool, progress: Progress | None, vet: Vet | None
) -> Path:
    from forerun.weights.download import Repository  # imports huggingface_hub, which is slow

    remote = Repository(repo, home, progress)
    names = remote.names
    models = gguf_models(names)
    has_folder = folder.CONFIG in names and not names.isdisjoint((folder.WEIGHTS, folder.INDEX))
    chosen = _choose(models, tag) or (models[0] if len(models) == 1 and not tag else None)

    if chosen and (tag or not has_folder):
        remote.fetch(shard_names(chosen))
        path = remote.snapshot / chosen
    elif has_folder and (not tag or rounds):
        _fetch_folder(remote, repo, vet)
        path = remote.snapshot
    elif models:
        choices = ", ".join(model_name(PurePosixPath(name).name) for name in models)
        problem = f"no GGUF file matches {tag}" if tag else "name one of its files, as in owner/repo:QUANT"
        raise ModelError(f"{repo}: {problem}; it has {choices}")
    elif has_folder:
        raise ModelError(f"{repo}: it has no GGUF files, so leave out :{tag}")
    elif pickles := sorted(name for name in names if name.endswith(folder.PICKLES)):
        raise folder.pickle_error(repo, pickles[0])
    else:
        raise ModelError(f"{repo}: it holds neither a GGUF model nor {folder.CONFIG} with {folder.WEIGHTS}")
    remote.mark_current()
    return path
