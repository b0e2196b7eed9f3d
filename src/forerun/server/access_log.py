"""One line for each request, with its figures and none of its text."""

import logging
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.engine.statistics import Stats
from forerun.generation.completion import Completion
from forerun.server import page

_POLLED = frozenset({"/health", "/metrics", *page.PATHS})
"""These get a line only if they fail."""

_log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """What a request came to."""

    status: int = 0
    """It may differ from the one that was sent: a stream can fail, and a client can leave."""
    model: str = ""
    prompt_tokens: int = 0
    generated_tokens: int = 0
    stats: Stats = field(default_factory=Stats)

    @staticmethod
    def of(scope: Scope) -> "Outcome":
        outcome: Outcome = scope.setdefault("forerun.outcome", Outcome())
        return outcome

    def add(self, completion: Completion) -> None:
        self.prompt_tokens += completion.prompt_tokens
        self.generated_tokens += len(completion.tokens)
        self.stats.add(completion.stats)

    def __str__(self) -> str:
        words = [str(self.status)]
        if self.model:
            words.append(f"model={self.model}")
        if self.prompt_tokens:
            words.append(f"prompt={self.prompt_tokens} cached={self.stats.cached_tokens}")
        if self.generated_tokens:
            speeds = f"tokens/s={self.stats.gen_tps:.1f} tokens/cycle={self.stats.tokens_per_cycle:.2f}"
            words.append(f"generated={self.generated_tokens} {speeds}")
        return " ".join(words)


def logged(app: ASGIApp) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        arrived, outcome = time.monotonic(), Outcome.of(scope)

        async def send_noting(message: Message) -> None:
            outcome.status = outcome.status or message.get("status", 0)
            await send(message)

        try:
            await app(scope, receive, send_noting)
        finally:
            if scope["path"] not in _POLLED or outcome.status != 200:
                route = quote(scope["path"][:100], safe="/:")
                _log.info(
                    "%.10s %s %s seconds=%.2f", scope["method"], route, outcome, time.monotonic() - arrived
                )

    return answer
