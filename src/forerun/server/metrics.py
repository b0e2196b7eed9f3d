"""What `/metrics` shows."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from forerun.generation.completion import Completion

_SECONDS = (0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class _Twice:
    """A figure of the whole server as `forerun_NAME`, and of each model as `forerun_model_NAME`."""

    def __init__(self, make: Callable[[str, list[str]], Counter | Histogram], *labels: str) -> None:
        self._all, self._each = make("forerun", [*labels]), make("forerun_model", ["model", *labels])

    def add(self, model: str, amount: float, *labels: object) -> None:
        series = [self._all.labels(*labels) if labels else self._all]
        for each in (*series, self._each.labels(model, *labels)) if model else series:
            (each.inc if isinstance(each, Counter) else each.observe)(amount)


class _ByModel(Collector):
    def __init__(self, name: str, help: str, read: Callable[[], Mapping[str, float]]) -> None:
        self._name, self._help, self._read = name, help, read

    def collect(self) -> Iterator[GaugeMetricFamily]:
        values = self._read()
        yield GaugeMetricFamily(f"forerun_{self._name}", self._help, sum(values.values()))
        family = GaugeMetricFamily(f"forerun_model_{self._name}", self._help, labels=["model"])
        for model, value in values.items():
            family.add_metric([model], value)
        yield family


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, help: str, *labels: str) -> _Twice:
            return _Twice(
                lambda prefix, keys: Counter(f"{prefix}_{name}", help, keys, registry=registry), *labels
            )

        def histogram(name: str, help: str) -> _Twice:
            return _Twice(
                lambda prefix, keys: Histogram(
                    f"{prefix}_{name}_seconds", help, keys, buckets=_SECONDS, registry=registry
                )
            )

        self.requests = counter("requests", "Requests for a reply, by how they ended.", "route", "status")
        self.embedded = counter("embedded_tokens", "Tokens of the inputs to embeddings.")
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

    def watch_models(self, name: str, help: str, read: Callable[[], Mapping[str, float]]) -> None:
        self.registry.register(_ByModel(name, help, read))

    def count(self, model: str, completion: Completion, first_seconds: float | None, seconds: float) -> None:
        stats = completion.stats
        self._prompt.add(model, completion.prompt_tokens)
        self._cached.add(model, stats.cached_tokens)
        self._generated.add(model, len(completion.tokens))
        self._cycles.add(model, stats.cycles)
        for drafter, proposed in stats.proposed_by.items():
            self._proposed.add(model, proposed, drafter)
            self._accepted.add(model, stats.accepted_by[drafter], drafter)
        if first_seconds is not None:
            self._first.add(model, first_seconds)
        self._whole.add(model, seconds)
