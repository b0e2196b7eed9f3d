"""The settings that only `forerun serve` reads."""

from dataclasses import dataclass

from forerun.config import parsers
from forerun.config.rows import setting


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
    replicas: int | None = setting(
        None, "Server", parsers.whole(1, 1024), "--replicas N",
        "Run this many engines on Ray Serve, each with a GPU or a share of the cores.")
    ray_address: str | None = setting(
        None, "Server", parsers.token, "--ray-address ADDRESS",
        "The Ray cluster for the replicas, as HOST:PORT or auto. By default one is started here.")
    # fmt: on
