"""Errors that a user can act on. Each message names the cause and stands alone, without a traceback."""


class ForerunError(Exception):
    """The base of every error that Forerun raises on purpose."""


class ModelError(ForerunError):
    """A model or drafter is missing, damaged, unsupported, or does not fit its partner."""


class SettingsError(ForerunError, ValueError):
    """A flag, variable, file entry or argument has a bad value."""


class PromptError(ForerunError, ValueError):
    """A prompt cannot be read or rendered."""


class ContextError(PromptError):
    """A prompt leaves no room in the context."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(tokens, context)
        self.tokens = tokens
        self.context = context

    def __str__(self) -> str:
        return (
            f"the prompt has {self.tokens} tokens, which leaves no room for a reply in a context of "
            f"{self.context}; shorten it or raise the context (--ctx)"
        )


class CapacityError(ForerunError):
    """The weights and context do not fit in memory."""


class BackendError(ForerunError):
    """A backend cannot run on this machine."""
