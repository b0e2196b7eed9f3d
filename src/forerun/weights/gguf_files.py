"""Opens a GGUF model: one file, or a split set from any of its shards."""

import re
from pathlib import Path

from forerun.contracts.errors import ModelError
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import DISK, Files, quoted
from forerun.weights.gguf_header import read_header

_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """All the files of the set that `name` belongs to, in order."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def model_name(name: str) -> str:
    """A file's name without its shard number and suffix."""
    return re.sub(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", "", name, flags=re.IGNORECASE)


def open_gguf(path: Path, files: Files = DISK) -> Checkpoint:
    metadata, tensors = read_header(files.at(path))
    count = metadata.get("split.count", 1)
    if count in (0, 1):  # merging shards leaves a count of 0
        return Checkpoint(model_name(path.name), path, "gguf", metadata, tensors)

    shards = [path.with_name(name) for name in shard_names(path.name)]
    if len(shards) != count:
        raise ModelError(
            f"{path}: this is one of {quoted(count)} shards, so its name must end as in "
            "-00001-of-00003.gguf for the others to be found"
        )
    if missing := [shard.name for shard in shards if not files.has(shard)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ModelError(f"{path}: missing from this split model: {', '.join(missing[:3])}{more}")

    headers = [(metadata, tensors) if shard == path else read_header(files.at(shard)) for shard in shards]
    metadata, tensors = headers[0][0], {}
    total = metadata.get("split.tensors.count")
    for number, (shard, (keys, part)) in enumerate(zip(shards, headers, strict=True)):
        claim = keys.get("split.no"), keys.get("split.count"), keys.get("split.tensors.count")
        if claim != (number, count, total) or not tensors.keys().isdisjoint(part):
            raise ModelError(f"{shard}: its contents are not shard {number + 1} of this {count}-shard model")
        tensors |= part
    if len(tensors) != total:
        raise ModelError(
            f"{shards[0]}: the shards hold {len(tensors)} tensors, but should hold {quoted(total)}"
        )
    return Checkpoint(model_name(path.name), shards[0], "gguf", metadata, tensors)
