"""`forerun serve`."""

from functools import partial

from forerun.cli import replies, terminal
from forerun.cli.flags import with_settings
from forerun.core.settings import Settings


@with_settings("Server", "Model", "Text", "Speculation", "Batching", "Cache", "Report")
def serve(settings: Settings) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP.

    The flags for text and speculation are defaults, which a request or /v1/settings may change.
    """
    from forerun.api.chat import ChatModel
    from forerun.api.plan import Plan
    from forerun.server import listener
    from forerun.server.app import create_app
    from forerun.server.guards import is_loopback

    with listener.listen(settings) as socket:
        if not is_loopback(socket.getsockname()[0]) and not settings.api_key:
            terminal.note(f"warning: anyone who can reach {settings.host} can use this server; set --api-key")
        with terminal.ProgressDisplay() as progress:
            model = ChatModel(Plan(settings, progress), progress)
        with model:
            app = create_app(model, partial(replies.note_reports, model))
            terminal.note(f"listening on {listener.address(socket)}")
            listener.serve(app, socket)
