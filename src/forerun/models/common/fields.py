"""Typed, range-checked access to a model's settings, whether from GGUF keys or `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.contracts.errors import ModelError
from forerun.weights.disk import quoted


@dataclass(frozen=True)
class Fields:
    """A null counts as absent. A key without a default is required."""

    values: Mapping[str, Any]
    source: str
    """The file, for messages."""
    prefix: str = ""
    """Put before every key."""

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.source}: {cause}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            raise self.bad(key, f"a whole number from {low:,} to {high:,}")
        return int(value)

    def integers(self, key: str, layers: int, low: int, high: int, default: int | None = None) -> list[int]:
        """A whole number for each layer, where one number may stand for all."""
        values = self.get(key, default)
        values = values if isinstance(values, list) else [values] * layers
        if len(values) < layers:
            raise self.bad(key, f"a number, or one for each of the {layers} layers")
        return [
            Fields({self.prefix + key: x}, self.source, self.prefix).integer(key, low, high)
            for x in values[:layers]
        ]

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high:
            raise self.bad(key, f"a number from {low:g} to {high:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.bad(key, "true or false")
        return bool(value)

    def section(self, key: str) -> "Fields":
        """A nested object, which is empty if absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.bad(key, "an object")
        prefix = f"{self.prefix}{key}."
        return Fields({prefix + name: value for name, value in values.items()}, self.source, prefix)

    def with_values(self, values: Mapping[str, Any]) -> "Fields":
        """As if the file had these."""
        return replace(self, values={**self.values, **{self.prefix + key: x for key, x in values.items()}})

    def with_defaults(self, values: Mapping[str, Any]) -> "Fields":
        """As if the file had these, where it does not name them at all."""
        return replace(self, values={**{self.prefix + key: x for key, x in values.items()}, **self.values})

    def without(self, *keys: str) -> "Fields":
        """For settings that the caller has dealt with, and that a shared reader would refuse."""
        dropped = {self.prefix + key for key in keys}
        return replace(self, values={key: x for key, x in self.values.items() if key not in dropped})

    def with_aliases(self, aliases: Mapping[str, str]) -> "Fields":
        """`aliases` gives another name of each key, which counts where the key is absent."""
        return self.with_values({key: self.get(key, self.get(alias)) for key, alias in aliases.items()})

    def per_layer(self, key: str, layers: int, *known: Any) -> list[Any] | None:
        """One of the `known` values for each layer, or None if absent. An MTP block's may follow."""
        if (values := self.get(key)) is None:
            return None
        if (
            not isinstance(values, list)
            or len(values) < layers
            or any(v not in known for v in values[:layers])
        ):
            raise self.bad(key, f"one of {', '.join(map(str, known))} for each of the {layers} layers")
        return [known[known.index(value)] for value in values[:layers]]

    def only(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the result, unless it is absent or one of `supported`."""
        if (value := self.get(key)) is not None and value not in supported:
            raise self.error(f"{self.prefix}{key} = {quoted(value)} is not supported")

    def bad(self, key: str, expected: str) -> ModelError:
        if (value := self.get(key)) is None:
            return self.error(f"{self.prefix}{key} is missing")
        return self.error(f"{self.prefix}{key} must be {expected}, not {quoted(value)}")
