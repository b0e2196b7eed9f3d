"""How a setting is declared: once, for its flags, variable, file key, argument and documentation."""

from dataclasses import field
from typing import Any, Literal, NamedTuple

from forerun.config import parsers

Group = Literal["Model", "Text", "Speculation", "Batching", "Cache", "Server", "Terminal", "Report"]
"""Commands take their flags by the group."""


class Row(NamedTuple):
    """How one setting is spelled and checked."""

    group: Group
    parse: parsers.Parser
    flags: tuple[str, ...]
    """Each long flag is also a name for the setting: `--temp` gives `temp` and `FORERUN_TEMP`."""
    metavar: str
    """Empty for a switch."""
    help: str
    variables: tuple[str, ...]
    """Other engines' variables, which count when no `FORERUN_*` one is set."""


def setting(
    default: Any, group: Group, parse: parsers.Parser, usage: str, help: str, variables: tuple[str, ...] = ()
) -> Any:
    """`usage` is the flags and then the name of their value, such as `-c --ctx N`."""
    flags = tuple(word for word in usage.split() if word.startswith("-"))
    metavar = "".join(word for word in usage.split() if word not in flags)
    return field(default=default, metadata={"row": Row(group, parse, flags, metavar, help, variables)})
