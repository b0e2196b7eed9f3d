"""`forerun serve`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from forerun.cli import replies, terminal
from forerun.cli.flags import with_settings
from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError

if TYPE_CHECKING:
    from starlette.types import ASGIApp


@contextmanager
def _one_engine(settings: Settings) -> Iterator["ASGIApp"]:
    from forerun.generation.chat import ChatModel
    from forerun.loading.plan import LoadPlan
    from forerun.server.app import create_app

    with terminal.ProgressDisplay() as progress:
        model = ChatModel(LoadPlan(settings, progress), progress)
    with model:
        yield create_app(model, partial(replies.note_reports, model))


@contextmanager
def _replicas(settings: Settings) -> Iterator["ASGIApp"]:
    from forerun.loading.drafting import Drafting
    from forerun.loading.source import Source
    from forerun.server.cluster import deployment, require_ray
    from forerun.server.cluster.front import create_front

    require_ray()
    if not settings.ray_address:  # download once, and refuse a bad model before starting anything
        with terminal.ProgressDisplay() as progress:
            Drafting(settings, Source(settings.model, settings.quant, progress), progress)
    terminal.note(f"starting {settings.replicas} replicas on {settings.ray_address or 'this machine'}")
    with deployment.cluster(settings), deployment.deployed(settings, replies.note_reports) as ask:
        yield create_front(settings, ask)


@with_settings("Server", "Model", "Text", "Speculation", "Batching", "Cache", "Report")
def serve(settings: Settings) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP.

    The flags for text and speculation are defaults, which a request or /v1/settings may change.
    """
    if settings.ray_address and not settings.replicas:
        raise SettingsError("--ray-address needs --replicas")

    from forerun.server import listener
    from forerun.server.guards import is_loopback

    with listener.listen(settings) as socket:
        if not is_loopback(socket.getsockname()[0]) and not settings.api_key:
            terminal.note(f"warning: anyone who can reach {settings.host} can use this server; set --api-key")
        with (_replicas if settings.replicas else _one_engine)(settings) as app:
            terminal.note(f"listening on {listener.address(socket)}")
            listener.serve(app, socket)
