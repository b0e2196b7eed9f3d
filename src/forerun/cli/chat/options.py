"""`/set`, in Forerun's spelling or Ollama's."""

from typing import Any

from forerun.cli.chat.editor import unquoted
from forerun.config.compat import SPELLINGS
from forerun.config.settings import ROWS, is_fixed_at_load, setting_named
from forerun.contracts.errors import SettingsError

SETTABLE = [name for name in ROWS if not is_fixed_at_load(name) and name != "raw_prompt"]

_OLLAMA_SWITCHES = {"quiet": ("verbose", False), "wordwrap": ("plain", False)}


def _named(word: str) -> str | None:
    return setting_named(word) or setting_named(SPELLINGS.get("--" + word.replace("_", "-"), ""))


def text_value(typed: str) -> str:
    """Quotes around it are optional."""
    if (inner := unquoted(typed)) != typed:
        return inner
    quoted = len(typed) > 1 and typed[0] == typed[-1] == '"' and '"' not in typed[1:-1]
    return typed[1:-1] if quoted else typed


def parse_setting(argument: str) -> tuple[str, Any]:
    """A setting's name and value. None stands for `default`, which undoes the change."""
    word, *rest = argument.removeprefix("parameter ").split(maxsplit=1)
    word, equals, attached = word.removeprefix("--").lower().partition("=")
    typed = " ".join([attached, *rest]).strip() if equals else "".join(rest).removeprefix("= ")
    if word in _OLLAMA_SWITCHES and not typed:
        return _OLLAMA_SWITCHES[word]
    name = _named(word)
    if name is None and not typed and (negated := _named(word.removeprefix("no").lstrip("-_"))):
        name, typed = negated, "false"
    if name is None:
        return word, typed  # Settings refuses it, and names the nearest
    row = ROWS[name]
    if is_fixed_at_load(name):
        flag = row.flags[-1].partition("/")[0]
        raise SettingsError(f"{name} is fixed once the model is loaded; /save, and restart with {flag}")
    if not typed and row.metavar:
        raise SettingsError(f"give a value, as in /set {name} {row.metavar}")
    if typed == "default":
        return name, None
    return name, text_value(typed) if typed else True
