"""Opens a Hugging Face folder: `config.json` and one or more safetensors files.

The header is parsed here because the `safetensors` package maps the file, and has no BF16 without torch.
"""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

from forerun.contracts.errors import ModelError
from forerun.weights.checkpoint import Checkpoint, Vet
from forerun.weights.disk import DISK, MAX_TENSORS, RAW_BYTES, Entry, Files, WeightFile, quoted
from forerun.weights.prequantized import read_scheme
from forerun.weights.stored import StoredTensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt")

MAX_JSON_BYTES = 1 << 26
MAX_NESTING = 32
MAX_DIMENSIONS = 8

_KINDS = ("F32", "F16", "BF16")


def open_folder(folder: Path, vet: Vet | None = None, files: Files = DISK) -> Checkpoint:
    config = read_config(folder, str(folder), vet)
    names = weight_names(folder, files)
    if missing := [name for name in names if not files.has(folder / name)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ModelError(f"{folder}: missing from this sharded model: {', '.join(missing[:3])}{more}")
    tensors: dict[str, StoredTensor] = {}
    for name in names:
        part = read_safetensors(folder / name, (*_KINDS, *RAW_BYTES), files)
        if twice := tensors.keys() & part.keys():
            raise ModelError(f"{folder / name}: tensor {quoted(min(twice))} is also in another shard")
        tensors |= part
    tensors = read_scheme(config, str(folder)).apply(tensors, folder)
    return Checkpoint(folder.resolve().name, folder, "safetensors", config, tensors)


def read_config(folder: Path, name: str, vet: Vet | None = None) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    read_scheme(config, name)
    if vet:
        vet(config, name)
    return config


def weight_names(folder: Path, files: Files = DISK) -> list[str]:
    """The safetensors files that make up the model. They may not all be there."""
    if files.has(folder / WEIGHTS):
        return [WEIGHTS]
    if (folder / INDEX).exists():
        return indexed_names(folder / INDEX)
    if shards := sorted(folder.glob("model-*.safetensors")):
        raise ModelError(f"{folder}: {INDEX}, which lists {shards[0].name} and the other shards, is missing")
    if pickles := sorted(path.name for suffix in PICKLES for path in folder.glob(f"*{suffix}")):
        raise pickle_error(str(folder), pickles[0])
    raise ModelError(f"{folder}: there is no {WEIGHTS} or {INDEX} here")


def pickle_error(where: str, name: str) -> ModelError:
    return ModelError(
        f"{where}: the weights are pickled ({quoted(name)}), and loading a pickle can run code; "
        "convert them to safetensors or GGUF"
    )


def indexed_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index}: damaged: it has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or not is_plain_name(name):
            raise ModelError(f"{index}: the shard {quoted(name)} is not a file name within the folder")
    return sorted(set(shards.values()))


def is_plain_name(name: str) -> bool:
    """Whether a folder joined with `name` is a file in that folder, on any system."""
    plain = name.isprintable() and name not in ("", "..") and len(name.encode()) <= 255
    return plain and PureWindowsPath(name).name == name


def read_json(path: Path) -> dict[str, Any]:
    file = WeightFile.at(path)
    if file.size > MAX_JSON_BYTES:
        raise file.error(f"larger than the limit of {MAX_JSON_BYTES:,} bytes")
    with file.open() as stream:
        return _parse_object(file, stream.read(file.size), "the file")


def _parse_object(file: WeightFile, data: bytes, what: str) -> dict[str, Any]:
    too_deep = file.error(f"{what} is nested more than {MAX_NESTING} levels deep")
    try:
        parsed = json.loads(data)  # given bytes, it detects a BOM, UTF-16 and UTF-32
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        file.refuse_lookalike(data[:256])
        raise file.error(f"{what} is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise file.error(f"{what} is not a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return parsed


def read_safetensors(
    path: Path, kinds: tuple[str, ...] = _KINDS, files: Files = DISK
) -> dict[str, StoredTensor]:
    file = files.at(path)
    with file.open() as stream:
        start = stream.read(256)
        file.refuse_lookalike(start)
        length = int.from_bytes(start[:8], "little")
        if length > MAX_JSON_BYTES:
            raise file.error(f"not a safetensors file, or its header is over {MAX_JSON_BYTES:,} bytes")
        if 8 + length > file.size:
            raise file.error("truncated: the header runs past the end of the file; download it again")
        stream.seek(8)
        header = _parse_object(file, stream.read(length), "the header")
    header.pop("__metadata__", None)
    if len(header) > MAX_TENSORS:
        raise file.error(f"the header lists {len(header):,} tensors; the limit is {MAX_TENSORS:,}")
    entries = [_entry(file, name, fields, 8 + length, kinds) for name, fields in header.items()]
    return file.tensors(entry for entry in entries if entry.nbytes)


def _entry(file: WeightFile, name: str, fields: object, data: int, kinds: tuple[str, ...]) -> Entry:
    match fields:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [begin, end]} if len(
            shape
        ) <= MAX_DIMENSIONS and all(
            type(number) is int and 0 <= number < 1 << 63 for number in (*shape, begin, end)
        ):
            if kind not in kinds:
                raise file.error(
                    f"tensor {quoted(name)} has type {quoted(kind)}, which is not supported; "
                    f"safetensors weights must be {', '.join(_KINDS)}, or quantized with their scales"
                )
            entry = Entry(name, kind, tuple(shape) or (1,), data + begin)
            if entry.nbytes == end - begin:
                return entry
    raise file.error(f"damaged: tensor {quoted(name)} has a bad type, shape or size")
