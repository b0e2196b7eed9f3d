"""Parsers for settings. Each takes text (a flag, a variable) or a typed value (TOML, Python), and raises
ValueError with the rest of a sentence that starts with the setting's name."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias
from urllib.parse import SplitResult, urlsplit

Parser: TypeAlias = Callable[[Any], Any]

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    return value


def texts(value: Any) -> tuple[str, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(item, str) and item for item in items):
        raise ValueError("must be one or more texts, none of them empty")
    return items


def _is_flag(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("--")


def source(value: Any) -> str:
    """A path, or a repository's name. Not the next flag, which a flag that lacks its value swallows."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip() or _is_flag(value):
        raise ValueError("must be a file, a folder or owner/repo")
    return os.path.expanduser(value)  # noqa: PTH111 (Path would drop the "./" that marks a local name)


def folder(value: Any) -> str:
    """It need not exist."""
    try:
        if "\0" not in (path := source(value)):
            return path
    except ValueError:
        pass
    raise ValueError("must be a folder's path")


def token(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch("[!-~]+", value):
        raise ValueError("must be ASCII text without spaces, and not empty")
    return value


def _addresses(value: Any) -> list[str]:
    return [word for item in texts(value) for word in item.replace(",", " ").split()]


def _url(word: str, expected: str) -> SplitResult:
    try:
        url = urlsplit(word)
        if url.hostname and "*" not in word and url.port != 0:
            return url
    except ValueError:
        pass
    raise ValueError(f"must be {expected}")


def hosts(value: Any) -> tuple[str, ...]:
    """Bare names, as the server compares them: a port or the rest of a URL is dropped."""

    def bare(word: str) -> str:
        if "//" not in word:
            word = f"//[{word}]" if word.count(":") > 1 and "[" not in word else f"//{word}"
        return str(_url(word, "one or more whole names, such as box.example").hostname)

    return tuple(map(bare, _addresses(value)))


def origins(value: Any) -> tuple[str, ...]:
    """As browsers send them: without a path, or the scheme's usual port."""

    def sent(word: str) -> str:
        url = _url(word, "* or one or more URLs, such as http://localhost:3000")
        usual = {"http": ":80", "https": ":443"}.get(url.scheme, "")
        return f"{url.scheme}://{url.netloc.lower().removesuffix(usual)}"

    return tuple(word if word in ("*", "null", "file://") else sent(word) for word in _addresses(value))


REPEATABLE = (texts, hosts, origins)
"""Their flags may be given several times."""


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise ValueError("must be true or false")
    return _TRUTH[word]


def _bounded(kind: type, convert: Parser, noun: str, low: float, high: float) -> Parser:
    def parse(value: Any) -> Any:
        try:
            if isinstance(value, str | kind) and not isinstance(value, bool):
                converted = convert(value)
                if low <= converted <= high:
                    return converted
        except (ValueError, OverflowError):
            pass
        raise ValueError(f"must be {noun} from {low} to {high}")

    return parse


def whole(low: int, high: int = 2**31 - 1) -> Parser:
    return _bounded(Integral, int, "a whole number", low, high)


def number(low: float, high: float) -> Parser:
    return _bounded(Real, float, "a number", low, high)


@dataclass(frozen=True)
class OneOf:
    """A parser whose choices a shell can complete."""

    choices: tuple[str, ...]

    def __call__(self, value: Any) -> str:
        word = str(value).strip().lower()
        if word not in self.choices:
            raise ValueError(f"must be one of {', '.join(self.choices)}")
        return word


def one_of(*choices: str) -> Parser:
    return OneOf(choices)


def some_of(*choices: str, alone: tuple[str, ...] = ()) -> Parser:
    """A list, or a comma list, of `choices`; or just one of `alone`."""

    def parse(value: Any) -> tuple[str, ...]:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        words = tuple(dict.fromkeys(str(item).strip().lower() for item in items))
        if not words or not (set(words) <= set(choices) or (len(words) == 1 and words[0] in alone)):
            raise ValueError(f"must be {', '.join(alone)}, or a comma list from {', '.join(choices)}")
        return words

    return parse
