"""What `/metrics` shows."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.generation.reply import Completion

_SECONDS = (0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"forerun_{name}", help, labels, registry=registry)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(f"forerun_{name}_seconds", help, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests for a reply, by how they ended.", "route", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished replies.")
        self._cached = counter("cached_tokens", "Prompt tokens that the prefix cache spared.")
        self._generated = counter("generated_tokens", "Tokens of finished replies.")
        self._cycles = counter("cycles", "Verifications of a token and its draft.")
        self._proposed = counter("proposed_tokens", "Draft tokens that were verified.", "drafter")
        self._accepted = counter("accepted_tokens", "Draft tokens that were right.", "drafter")
        self._first = histogram("first_output", "From a request's arrival to its first text.")
        self._whole = histogram("reply", "From a request's arrival to its end.")

    def watch(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"forerun_{name}", help, registry=self.registry).set_function(read)

    def count(self, completion: Completion, first_seconds: float | None, seconds: float) -> None:
        stats = completion.stats
        self._prompt.inc(completion.prompt_tokens)
        self._cached.inc(stats.cached_tokens)
        self._generated.inc(len(completion.tokens))
        self._cycles.inc(stats.cycles)
        for drafter, proposed in stats.proposed_by.items():
            self._proposed.labels(drafter).inc(proposed)
            self._accepted.labels(drafter).inc(stats.accepted_by[drafter])
        if first_seconds is not None:
            self._first.observe(first_seconds)
        self._whole.observe(seconds)
