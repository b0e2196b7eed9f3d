"""Write the tables of docs/settings.md from the settings object: `python tools/settings_page.py`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from forerun.config.settings import ROWS, Settings, is_fixed_at_load
from forerun.contracts.policy import DEFAULT_RULES, Rules
from forerun.util.files import replacing

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
MARK = "<!-- tools/settings_page.py writes the rest of this page from src/forerun/config/. -->\n"

SECTIONS = {
    "Model": (
        "The model",
        "See [models](models.md), [memory](usage.md#memory) and [rollback](recurrent.md#rollback).",
    ),
    "Text": ("Text", ""),
    "Speculation": ("Speculation", "See [speculation](speculation.md)."),
    "Rules": (
        "The threshold scheduler",
        "Any of these selects [that scheduler](speculation.md#the-threshold-scheduler), unless "
        "`--scheduler cost` is given.",
    ),
    "Batching": ("Batching", "`run` and `agent` always hold one sequence."),
    "Cache": ("The disk cache", "See [the prefix cache](server.md#the-prefix-cache)."),
    "Server": ("The server", "See [server](server.md) and [cluster](cluster.md)."),
    "Terminal": ("Showing replies", "For `run` and `agent`; see [output](usage.md#output)."),
    "Report": ("Reports", "They go to stderr."),
}


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def spelled(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return code(value) if isinstance(value, tuple) else "" if value is None else code([value])


def default(name: str) -> str:
    if name not in Rules._fields:
        return spelled(getattr(Settings, name))
    backends: dict[str, list[str]] = {}
    for backend, rules in DEFAULT_RULES.items():
        backends.setdefault(spelled(getattr(rules, name)), []).append(backend)
    if len(backends) == 1:
        return next(iter(backends))
    return "; ".join(f"{value} on {', '.join(names)}" for value, names in backends.items())


def bounds(name: str) -> str:
    """As the setting's own error gives them, unless the upper one is only the integer's size."""
    try:
        ROWS[name].parse(None)
    except ValueError as problem:
        if found := re.search(r"from (\S+) to (\d{1,6})$", str(problem)):
            return f" From {found[1]} to {found[2]}."
    return ""


def section(key: str, names: list[str]) -> Iterator[str]:
    title, text = SECTIONS[key]
    fixed = list(filter(is_fixed_at_load, names))
    when = "Fixed at load." if fixed == names else "Each request may change these."
    if fixed and fixed != names:
        when = f"Each request may change these, except {code(fixed)}."
    yield from ("", f"## {title}", "", f"{when} {text}".strip(), "")
    yield from ("| Name | Flags, other variables | Default | Meaning |", "|---|---|---|---|")
    for name in names:
        row = ROWS[name]
        spellings = [*row.flags[:-1], f"{row.flags[-1]} {row.metavar}".strip(), *row.variables]
        yield f"| `{name}` | {code(spellings)} | {default(name)} | {row.help}{bounds(name)} |"


def page() -> str:
    grouped: dict[str, list[str]] = {}
    for name, row in ROWS.items():
        grouped.setdefault("Rules" if name in Rules._fields else row.group, []).append(name)
    head, _ = PAGE.read_text("utf-8").split(MARK)
    return head + MARK + "".join(f"{line}\n" for key in SECTIONS for line in section(key, grouped[key]))


if __name__ == "__main__":
    with replacing(PAGE) as temporary:
        temporary.write_text(page(), "utf-8")
