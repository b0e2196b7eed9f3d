"""Anthropic's `/v1/messages`."""

from forerun.server.apis.messages.reply import Messages

__all__ = ["Messages"]
