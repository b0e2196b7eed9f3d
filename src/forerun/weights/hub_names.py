"""The ways to write a model on the hub: `owner/repo[:TAG]`, with `hf.co/` before it, or a URL."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from forerun.contracts.errors import ModelError
from forerun.weights.folder import PICKLES

_HOST = re.compile(r"hf://|(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_REPO = r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_PLAIN = re.compile(rf"{_REPO}(?::(?P<tag>[\w.+/-]+))?", re.ASCII)
_PAGE = re.compile(rf"{_REPO}/(?:(?:blob|resolve|tree)/(?P<revision>[^/]+)/?)?(?P<file>.*)", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", *PICKLES)


class UnknownModelError(ModelError):
    """No model has this name, or the hub hides it from this user."""


class HubName(NamedTuple):
    repo: str
    tag: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        """None if the text is not written as a model on the hub."""
        if host := _HOST.match(text):
            text = unquote(re.split("[?#]", text[host.end() :])[0])
        if (found := _PLAIN.fullmatch(text)) and not found["repo"].endswith(_FILE_SUFFIXES):
            return cls(found["repo"], None if found["tag"] == "latest" else found["tag"])
        if not host or not text.isprintable() or not (found := _PAGE.fullmatch(text)):
            return None
        if found["revision"] not in (None, "main"):
            raise ModelError(
                f"{found['repo']}: only the main branch can be named; fetch {found['revision']} with "
                "`hf download --revision`, and give its path"
            )
        file = found["file"]
        return cls(found["repo"], file if file.lower().endswith(".gguf") else None)
