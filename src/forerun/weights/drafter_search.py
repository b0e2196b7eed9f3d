"""Finds a model's best drafter, without the network: one beside its file, or else the catalogue's."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forerun.contracts.errors import ModelError
from forerun.weights import catalogue, hub_cache, listing, store
from forerun.weights.checkpoint import Checkpoint

MAX_SHARE = 0.5
"""Of its model's size. A larger file with a drafter's word in its name is a model with a built-in head."""
REJECTED = "forerun.drafter.rejected"
"""Marks a drafter that its training found useless, or no better than the one that its model had."""


class DrafterOffer(NamedTuple):
    name: str
    path: Path | None
    """None if it is not on disk."""

    @property
    def command(self) -> str:
        return f"forerun pull {self.name}"


def find_drafter(checkpoint: Checkpoint) -> DrafterOffer | None:
    """Whether the drafter fits the model is for its loader to check."""
    with suppress(OSError):
        if beside := _beside(checkpoint):
            return DrafterOffer(listing.stem(beside.name), beside)
    if not (entry := catalogue.entry_for(checkpoint)) or not entry.drafter:
        return None
    with suppress(OSError, ModelError):  # a damaged index of shards counts as a download that is not whole
        return DrafterOffer(entry.drafter, store.locate(entry.drafter))
    return DrafterOffer(entry.drafter, None)


def _beside(checkpoint: Checkpoint) -> Path | None:
    """A repository holds one model. In any other folder, the drafter's name must have the model's in it."""
    if checkpoint.format != "gguf" or checkpoint.remote:
        return None
    path = checkpoint.path.absolute()
    if repo := hub_cache.repo_of(path):
        snapshots = reversed([*hub_cache.snapshots(repo)])
        files = {name: each.path / name for each in snapshots for name in each.whole_ggufs}
    else:
        base = listing.base_name(path.name)
        files = {
            each.name: each for each in path.parent.glob("*.gguf") if listing.base_name(each.name) == base
        }
    own = next((name for name, file in files.items() if file.name == path.name), "")
    limit = MAX_SHARE * sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    drafters = (files[name] for name in listing.drafters_beside(files, own))
    return next((file for file in drafters if file.stat().st_size < limit and _is_on_offer(file)), None)


def _is_on_offer(path: Path) -> bool:
    metadata = hub_cache.drafter_metadata(path)
    return metadata is not None and not metadata.get(REJECTED)
