"""Finds the models that Ollama, LM Studio and llama.cpp have downloaded. Their files are only ever read."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import platformdirs

from forerun.contracts.errors import ModelError
from forerun.weights import listing
from forerun.weights.folder import read_json
from forerun.weights.gguf_files import shard_names

Origin: TypeAlias = Literal["huggingface", "ollama", "lmstudio", "llama.cpp"]

_OLLAMA_SERVICE = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_LLAMA_CPP_NAME = re.compile(r"([^_]+)_(.+?GGUF|[^_]+)_(.+)", re.IGNORECASE)


class Found(NamedTuple):
    name: str
    path: Path
    source: Origin
    type: str | None = None
    """If the program has recorded it."""


def _home(*parts: str) -> Path:
    return Path(os.path.expanduser("~"), *parts)  # noqa: PTH111 (Path's own raises on an unknown user)


def _files(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in folder.glob(pattern) if path.is_file())
    return []


def _ollama_blob(root: Path, layer: object) -> Path:
    digest = layer.get("digest") if isinstance(layer, dict) else None
    if not isinstance(digest, str) or not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise ModelError("not a digest")
    return root / "blobs" / digest.replace(":", "-")


def _ollama_model(root: Path, manifest: Path) -> Found:
    host, owner, model, tag = manifest.parts[-4:]
    name = f"{host}/{owner}/{model}:{tag}".removeprefix("registry.ollama.ai/").removeprefix("library/")
    described, kind = read_json(manifest), None
    [layer] = (each for each in described["layers"] if each["mediaType"].endswith(".image.model"))
    with suppress(ModelError):
        kind = read_json(_ollama_blob(root, described.get("config"))).get("file_type")
    return Found(name, _ollama_blob(root, layer), "ollama", kind if isinstance(kind, str) else None)


def ollama_models() -> Iterator[Found]:
    given = os.environ.get("OLLAMA_MODELS")
    for root in [Path(given)] if given else [_home(".ollama", "models"), *map(Path, _OLLAMA_SERVICE)]:
        for manifest in _files(root, "manifests/*/*/*/*"):
            # A cloud model has no weights, and a manifest may be damaged.
            with suppress(ModelError, OSError, KeyError, TypeError, ValueError, AttributeError):
                if (found := _ollama_model(root, manifest)).path.is_file():
                    yield found


def in_repository(repo: str, files: dict[str, Path], source: Origin) -> Iterator[Found]:
    """A repository's whole GGUF files, by the names that pick them."""
    whole = {name for name in files if all(shard in files for shard in shard_names(name))}
    for name in listing.gguf_weights(whole):
        yield Found(f"{repo}:{listing.tag_for(whole, name)}", files[name], source)


def lm_studio_models() -> Iterator[Found]:
    roots = [_home(".lmstudio", "models"), _home(".cache", "lm-studio", "models")]
    with suppress(ModelError):
        if isinstance(moved := read_json(_home(".lmstudio", "settings.json")).get("downloadsFolder"), str):
            roots.insert(0, Path(moved))
    for root in dict.fromkeys(roots):
        repos: dict[str, dict[str, Path]] = defaultdict(dict)
        for path in _files(root, "*/*/**/*.gguf"):
            owner, repo, *rest = path.relative_to(root).parts
            repos[f"{owner}/{repo}"]["/".join(rest)] = path
        for repo, files in repos.items():
            yield from in_repository(repo, files, "lmstudio")


def llama_cpp_models() -> Iterator[Found]:
    """Its own flat folder of `owner_repo_file.gguf`. Its newer versions use the hub's layout instead."""
    given = os.environ.get("LLAMA_CACHE")
    root = Path(given) if given else platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    repos: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in _files(root, "*.gguf"):
        if parts := _LLAMA_CPP_NAME.fullmatch(path.name):
            repos[f"{parts[1]}/{parts[2]}"][parts[3]] = path
        elif listing.gguf_weights([path.name]) == [path.name]:
            yield Found(listing.stem(path.name), path, "llama.cpp")
    for path in _files(root, "models--*--*/snapshots/*/**/*.gguf"):
        home, _, _, *rest = path.relative_to(root).parts
        repos[home.removeprefix("models--").replace("--", "/")]["/".join(rest)] = path
    for repo, files in repos.items():
        yield from in_repository(repo, files, "llama.cpp")


def other_models() -> list[Found]:
    return [*ollama_models(), *lm_studio_models(), *llama_cpp_models()]
