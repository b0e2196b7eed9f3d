"""The settings that only `forerun serve` reads."""

import math
import re
from dataclasses import dataclass
from typing import Any

from forerun.config import parsers
from forerun.config.rows import setting

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"(\d{1,18}(?:\.\d{0,18})?)(ns|us|ms|s|m|h|$)"


def duration(value: Any) -> float:
    """Seconds, from a number of them or from Ollama's spelling. A negative time never ends."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if 0 <= value < 1e18 else math.inf
    text = value.strip() if isinstance(value, str) else ""
    if not re.fullmatch(f"-?(?:{_AMOUNT}){{1,6}}", text):
        raise ValueError("must be a time, such as 90, 90s, 5m or 1h30m, or -1 for no end")
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
    return math.inf if seconds and text.startswith("-") else seconds


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    # fmt: off
    host: str = setting(
        "127.0.0.1", "Server", parsers.token, "--host ADDRESS",
        "The address to listen on; 0.0.0.0 is all of them.")
    port: int = setting(
        8000, "Server", parsers.whole(0, 65535), "--port N",
        "The port; 0 takes a free one.")
    api_key: str | None = setting(
        None, "Server", parsers.token, "--api-key KEY",
        "Refuse requests without this key. FORERUN_API_KEY keeps it out of the process list.")
    allow_host: tuple[str, ...] = setting(
        (), "Server", parsers.hosts, "--allow-host NAME",
        "A further name by which clients reach the server. May be given several times.")
    allow_origin: tuple[str, ...] = setting(
        (), "Server", parsers.origins, "--allow-origin URL",
        "Let web pages of this origin call the server (CORS). May be given several times.")
    max_queue: int = setting(
        64, "Server", parsers.whole(0), "--max-queue N",
        "The most requests that wait, beyond --sequences; further ones get 429.")
    default_model: str | None = setting(
        None, "Server", parsers.source, "--default-model MODEL",
        "Serve all stored models, and answer with this one a request that names none of them.")
    memory_mb: int | None = setting(
        None, "Server", parsers.whole(1), "--memory-mb N",
        "The MiB that the loaded models share. By default, what is free when none is loaded.")
    keep_alive: float = setting(
        1800, "Server", duration, "--keep-alive TIME",
        "How long an idle model stays loaded: seconds, or such as 5m; -1 is until its room is needed.")
    manage_models: bool = setting(
        False, "Server", parsers.switch, "--manage-models",
        "Let clients download and delete models, through Ollama's API.")
    replicas: int | None = setting(
        None, "Server", parsers.whole(1, 1024), "--replicas N",
        "Run this many engines on Ray Serve, each with a GPU or a share of the cores.")
    ray_address: str | None = setting(
        None, "Server", parsers.token, "--ray-address ADDRESS",
        "The Ray cluster for the replicas, as HOST:PORT or auto. By default one is started here.")
    # fmt: on
