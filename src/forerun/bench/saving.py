"""Changes the user's settings file, and keeps its other lines as they are."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from forerun.config.settings import MAX_FILE_BYTES, setting_named
from forerun.contracts.errors import SettingsError
from forerun.util.files import owner_only, replacing
from forerun.util.reading import read_text


def save_settings(path: Path, values: Mapping[str, Any], replaced: Collection[str]) -> None:
    """Take out the `replaced` settings, however they are spelled, and put in `values`."""
    path = path.resolve()  # a link into someone's dotfiles stays a link
    try:
        document = tomlkit.parse(read_text(path, MAX_FILE_BYTES, SettingsError) if path.exists() else "")
    except tomlkit.exceptions.ParseError as problem:
        raise SettingsError(f"{path} is not valid TOML: {problem}") from None
    for key in list(document):
        if key not in values and setting_named(key) in {*replaced, *values}:
            del document[key]
    document.update(values)
    with replacing(path) as temporary:
        with owner_only(temporary) as file:  # it may hold an API key
            file.write(document.as_string().encode())
        if path.exists():
            shutil.copymode(path, temporary)
