"""Tells GGUF files apart by their names: models, drafters and other companions."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from forerun.weights.gguf_files import model_name, shard_names

PREFERRED = ("Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q4_K_S", "Q4_0", "IQ4_XS", "MXFP4", "BF16", "F16", "F32")
"""Without a tag, the first of these that a GGUF repository has."""

DRAFTER_KINDS = ("dflash2", "dspark", "dflash", "mtp", "eagle3", "assistant", "draft", "drafter")
"""The words that mark a drafter's file, the kind that is accepted most often first."""

_DRAFTER = re.compile(rf"(?<![a-z0-9])({'|'.join(DRAFTER_KINDS)})(?![a-z0-9])", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q[1-8](_?(XXS|XS|XL|NL|[KSML0-8]))*|(MX|NV)FP4(_MOE)?|BF16|FP?16|FP?32)(?![a-z0-9])",
    re.IGNORECASE,
)


def stem(name: str) -> str:
    """A file's name without its folder, shard number and suffix."""
    return model_name(PurePosixPath(name).name)


def drafter_kind(name: str) -> str | None:
    """The word by which a file's or a repository's name suggests a drafter."""
    words = {word.lower() for word in _DRAFTER.findall(name)}
    return next((kind for kind in DRAFTER_KINDS if kind in words), None)


def type_in(name: str) -> str | None:
    """The weight type that a file's name gives."""
    found = _TYPE.search(stem(name))
    return found[0].upper() if found else None


def base_name(name: str) -> str:
    """What the names of a model's files and of its drafters' have in common."""
    return re.sub("[^a-z0-9]", "", _DRAFTER.sub("", _TYPE.sub("", stem(name))).lower())


def _first_shards(names: Collection[str]) -> list[str]:
    return sorted({shard_names(name)[0] for name in names if name.lower().endswith(".gguf")})


def gguf_weights(names: Collection[str]) -> list[str]:
    """The first file of each model and drafter. Vision towers and importance matrices are left out."""

    def is_companion(name: str) -> bool:
        words = stem(name).lower()
        return "mmproj" in words or ("imatrix" in words and not type_in(name))

    return [name for name in _first_shards(names) if not is_companion(name)]


def gguf_models(names: Collection[str]) -> list[str]:
    """Where every name suggests a drafter, those that say it least are models with a built-in head."""
    weights = gguf_weights(names)
    marks = {name: len(_DRAFTER.findall(name)) for name in weights}
    return [name for name in weights if marks[name] == min(marks.values())]


def _matching(names: Collection[str], tag: str) -> str | None:
    # A tag is a whole word, so that Q4_K is not Q4_K_M and F16 is not BF16.
    word = re.compile(rf"(^|[-./]|(?<![0-9KS])_){re.escape(model_name(tag))}($|[-./])", re.IGNORECASE)
    matches = [name for name in names if word.search(model_name(name))]
    return min(matches, key=lambda name: (len(model_name(name)), name), default=None)


def by_full_name(names: Collection[str], tag: str) -> str | None:
    wanted = model_name(tag).lower()
    files = _first_shards(names)
    return next((name for name in files if wanted in (stem(name).lower(), model_name(name).lower())), None)


def choose(names: Collection[str], tag: str | None) -> str | None:
    """The file that `owner/repo:tag` means. Only a full name, or a drafter's word, picks a drafter."""
    models = gguf_models(names)
    if tag:
        candidates = gguf_weights(names) if drafter_kind(tag) else models
        return by_full_name(names, tag) or _matching(candidates, tag)
    preferred = (found for wanted in PREFERRED if (found := _matching(models, wanted)))
    return next(preferred, models[0] if len(models) == 1 else None)


def tag_for(names: Collection[str], name: str) -> str:
    """The shortest tag that picks this file."""
    tags = [tag for tag in (type_in(name), stem(name)) if tag and not drafter_kind(name)] or [stem(name)]
    return next((tag for tag in tags if choose(names, tag) == name), model_name(name))


def drafters_beside(names: Collection[str], model: str) -> list[str]:
    """The drafters that lie beside a model's file: the best kind first, and of that the preferred type."""

    def rank(name: str) -> tuple[int, int]:
        kind = type_in(name)
        return DRAFTER_KINDS.index(drafter_kind(name) or ""), PREFERRED.index(
            kind
        ) if kind in PREFERRED else 99

    models = gguf_models(names)
    return sorted((name for name in gguf_weights(names) if name not in models), key=rank) * (model in models)
