"""The models on this machine: in the Hugging Face cache, and wherever other programs keep theirs.

Nothing here uses the network, or takes a name for a path.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from forerun.contracts.errors import ModelError
from forerun.weights import catalogue, folder, hub, hub_cache, listing
from forerun.weights.disk import WeightFile
from forerun.weights.gguf_header import read_architecture_name
from forerun.weights.hub_names import HubName
from forerun.weights.local import weight_paths
from forerun.weights.model_cache import ModelCache, bytes_in
from forerun.weights.store_others import Found, Origin, in_repository, other_models

_DRAFTER_CONFIG = re.compile("dflash|dspark|eagle|assistant|speculator", re.IGNORECASE)
_FLOAT_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class StoredModel:
    name: str
    path: Path
    """The first GGUF shard, or the folder."""
    format: Literal["gguf", "safetensors"]
    type: str
    """Of the weights as stored, such as `Q4_K_M` or `BF16`."""
    architecture: str
    """As the file names it. Forerun may not support it."""
    source: Origin
    is_drafter: bool
    weight_bytes: int
    cache_bytes: int
    """Of repacked weights and K/V pages."""
    modified: float
    last_used: float | None
    digest: str
    """Sixty-four hexadecimal digits that differ between models: the file's SHA-256, where that is known."""

    @property
    def size(self) -> int:
        return self.weight_bytes + self.cache_bytes


def stored_models(drafters: bool = False) -> list[StoredModel]:
    """By name. Where two programs hold a model of one name, the one that the name opens comes first."""
    found = [each for repo in hub_cache.cached_repos() for each in in_hub_cache(repo)] + other_models()
    unique = {(each.name, each.path): each for each in reversed(found)}
    models = (model for each in reversed(unique.values()) if (model := describe(each)))
    return sorted(
        (each for each in models if drafters or not each.is_drafter), key=lambda each: each.name.lower()
    )


def find_stored(name: str) -> StoredModel | None:
    """The stored model that `open_checkpoint` would open by this name."""
    with suppress(ModelError, OSError):
        return describe(found) if (found := _find(name)) else None
    return None


def locate(name: str) -> Path | None:
    return found.path if (found := _find(name)) else None


def name_at(path: Path) -> str | None:
    """The name of the stored model that lies at this path."""
    repo = hub_cache.repo_of(path)
    return next(
        (each.name for each in (in_hub_cache(repo) if repo else other_models()) if each.path == path), None
    )


def hub_name(text: str) -> HubName | None:
    """What a short name, `owner/repo[:TAG]` or a URL means on the hub."""
    return HubName.parse(catalogue.expand(text) or text)


def in_hub_cache(repo: str) -> list[Found]:
    found: list[Found] = []
    ggufs: dict[str, Path] = {}
    for snapshot in hub_cache.snapshots(repo):
        ggufs = {name: snapshot.path / name for name in snapshot.whole_ggufs} | ggufs
        with suppress(ModelError):
            if not found and snapshot.holds_folder:
                found.append(Found(repo, snapshot.path, "huggingface"))
    return [*found, *in_repository(repo, ggufs, "huggingface")]


def _plain(name: str) -> str:
    return re.sub(r"^(hf|huggingface)\.co/|:latest$", "", name.lower())


def _find(text: str) -> Found | None:
    """What is written as a repository is sought in the hub's cache first, and any other name last."""
    name = hub_name(text)
    searches = (_cached(name), _named(text), _in_others(name))
    order = searches if "/" in text else (searches[1], searches[0], searches[2])
    return next((found for search in order for found in search), None)


def _cached(name: HubName | None) -> Iterator[Found]:
    if name and (path := hub.cached(name)):
        listed = in_hub_cache(hub_cache.spelling_in_cache(name.repo))
        yield next((each for each in listed if each.path == path), Found(str(name), path, "huggingface"))


def _named(text: str) -> Iterator[Found]:
    yield from (each for each in other_models() if _plain(each.name) == _plain(text))


def _in_others(name: HubName | None) -> Iterator[Found]:
    if name:
        same = [each for each in other_models() if _plain(each.name).startswith(f"{name.repo.lower()}:")]
        files = {
            each.path.name if each.source != "ollama" else f"{each.name.rpartition(':')[2]}.gguf": each
            for each in same
        }
        if chosen := listing.choose(files, name.tag):
            yield files[chosen]


def describe(found: Found) -> StoredModel | None:
    """None if its files have gone. A damaged model is described, so that it can be removed."""
    try:
        files = weight_paths(found.path)
        statuses, caches = [file.stat() for file in files], [ModelCache(file) for file in files]
    except (OSError, ModelError):
        return None
    kind, architecture, is_drafter = "", "", False
    with suppress(ModelError):
        kind, architecture, is_drafter = _about_folder(found) if found.path.is_dir() else _about_gguf(found)
    return StoredModel(
        name=found.name,
        path=found.path,
        format="safetensors" if found.path.is_dir() else "gguf",
        type=found.type or kind or "unknown",
        architecture=architecture,
        source=found.source,
        is_drafter=is_drafter,
        weight_bytes=sum(status.st_size for status in statuses),
        cache_bytes=sum(bytes_in(cache.files()) for cache in caches),
        modified=max(status.st_mtime for status in statuses),
        last_used=caches[0].last_used,
        digest=_digest(files),
    )


def describes_drafter(settings: Mapping[str, Any]) -> bool:
    """From a `config.json` or GGUF's keys. An MTP head and a small sibling look like models."""
    names = [settings.get(key) for key in ("general.architecture", "architectures", "model_type")]
    sections = [key for key in settings if "." not in key and key.startswith(("dflash", "speculators"))]
    return _DRAFTER_CONFIG.search(f"{names} {sections}") is not None


def _about_gguf(found: Found) -> tuple[str, str, bool]:
    suspect = listing.drafter_kind(f"{found.name} {found.path.name}") is not None
    architecture = read_architecture_name(WeightFile.at(found.path))
    kind = listing.type_in(found.path.name) or listing.type_in(found.name) or ""
    declared = describes_drafter({"general.architecture": architecture})
    return kind, architecture, declared or (suspect and hub_cache.is_drafter_file(found.path))


def _about_folder(found: Found) -> tuple[str, str, bool]:
    config = folder.read_json(found.path / folder.CONFIG)
    scheme, text = (_section(config, key) for key in ("quantization_config", "text_config"))
    floats = (each.get(key) for each in (config, text) for key in ("dtype", "torch_dtype"))
    kind = str(scheme.get("quant_method") or next(filter(None, floats), ""))
    return _FLOAT_NAMES.get(kind, kind.upper()), str(config.get("model_type", "")), describes_drafter(config)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := config.get(key), dict) else {}


def _digest(files: list[Path]) -> str:
    def identity(file: Path) -> str:
        name = (file.readlink() if file.is_symlink() else file).name.removeprefix("sha256-")
        if re.fullmatch("[0-9a-f]{64}", name):
            return name
        status = file.stat()
        return hashlib.sha256(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns}")).hexdigest()

    identities = [*map(identity, files)]
    return identities[0] if len(files) == 1 else hashlib.sha256("".join(identities).encode()).hexdigest()
