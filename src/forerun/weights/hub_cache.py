"""Reads the Hugging Face cache, without the network and without the time that importing its library takes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forerun.contracts.errors import ModelError
from forerun.weights import folder, listing
from forerun.weights.disk import WeightFile
from forerun.weights.gguf_files import shard_names
from forerun.weights.gguf_header import read_listing
from forerun.weights.model_cache import ModelCache

TEMPLATES = ("chat_template.jinja", "chat_template.json")
EXPECTED = ("tokenizer.json", "tokenizer_config.json")
"""With a template, what a folder should have unless the hub is known to lack it."""


def hub_cache() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()


def home_of(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}"


def repo_of(path: Path) -> str | None:
    """The repository in whose folder of the cache a path lies."""
    inside = path.relative_to(hub_cache()).parts if path.is_relative_to(hub_cache()) else ()
    return inside[0].removeprefix("models--").replace("--", "/") if inside else None


def cached_repos() -> list[str]:
    return [repo for home in sorted(hub_cache().glob("models--*--*")) if (repo := repo_of(home))]


def spelling_in_cache(repo: str) -> str:
    """The hub ignores case, so a name in another case must not become a second copy."""
    # Windows and macOS find a folder by any spelling, so only the listing has the right one.
    alike = [each for each in cached_repos() if each.lower() == repo.lower()]
    return alike[0] if alike and repo not in alike else repo


class Snapshot(NamedTuple):
    """What is cached of one commit."""

    path: Path
    names: set[str]

    @property
    def whole_ggufs(self) -> set[str]:
        return {
            name
            for name in self.names
            if name.lower().endswith(".gguf") and {*shard_names(name)} <= self.names
        }

    @property
    def holds_folder(self) -> bool:
        if folder.CONFIG not in self.names or self.names.isdisjoint((folder.WEIGHTS, folder.INDEX)):
            return False
        return self.names.issuperset(folder.weight_names(self.path))

    def unsettled(self) -> list[str]:
        """Small files that another program may have left out when it fetched the weights."""
        wanted = (*EXPECTED, TEMPLATES[0]) if self._generates() and not self._has_template() else EXPECTED
        refused = self.path.parents[1] / ".no_exist" / self.path.name
        lacking = (name for name in wanted if name not in self.names and not (refused / name).exists())
        return [name for name in lacking if not self._cache().lacks(name)]

    def settle(self) -> None:
        """Remember that the hub has none of what is still missing, so that it is not asked again."""
        for name in self.unsettled():
            self._cache().note_lack(name)

    def _cache(self) -> ModelCache:
        return ModelCache(self.path / folder.weight_names(self.path)[0])

    def _generates(self) -> bool:
        classes = folder.read_json(self.path / folder.CONFIG).get("architectures")
        return not classes or "CausalLM" in str(classes) or "Generation" in str(classes)

    def _has_template(self) -> bool:
        with suppress(OSError):
            if b'"chat_template"' in (self.path / "tokenizer_config.json").read_bytes():
                return True
        return not self.names.isdisjoint(TEMPLATES)

    @classmethod
    def at(cls, path: Path) -> "Snapshot":
        return cls(path, {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()})


def snapshots(repo: str) -> Iterator[Snapshot]:
    """The main branch's first. Fetching one file moves that branch, so earlier commits count too."""
    home, current = home_of(repo), ""
    with suppress(OSError, ValueError):
        current = (home / "refs" / "main").read_text().strip()
    found = sorted(home.glob("snapshots/*"), key=lambda path: (path.name != current, -path.stat().st_mtime))
    return map(Snapshot.at, found)


def is_drafter_file(path: Path) -> bool:
    return drafter_metadata(path) is not None


def drafter_metadata(path: Path) -> dict[str, Any] | None:
    """None if the file is damaged or a whole model.

    A whole model has embeddings and a first layer, and reads no other model's states.
    """
    try:
        metadata, entries = read_listing(WeightFile.at(path))
    except ModelError:
        return None
    names = {entry.name for entry in entries}
    whole = "token_embd.weight" in names and any(name.startswith("blk.0.") for name in names)
    drafts = listing.drafter_kind(str(metadata.get("general.architecture"))) is not None
    return metadata if drafts or not (whole or "split.count" in metadata) else None


def find(repo: str, tag: str | None, rounds: bool) -> Path | None:
    """A GGUF file, or a folder whose weights are all there. `rounds`: safetensors can serve the tag."""
    for snapshot in snapshots(repo):
        ggufs = snapshot.whole_ggufs
        chosen = listing.choose(ggufs, tag) or (
            None if tag else min(listing.gguf_models(ggufs), default=None)
        )
        asks_for_drafter = listing.drafter_kind(f"{repo}:{tag}")
        if (
            chosen
            and listing.drafter_kind(chosen)
            and not asks_for_drafter
            and is_drafter_file(snapshot.path / chosen)
        ):
            chosen = None  # it is here without its model
        if chosen and tag:
            return snapshot.path / chosen
        if (not tag or rounds) and snapshot.holds_folder:
            return snapshot.path
        if chosen:
            return snapshot.path / chosen
    return None
