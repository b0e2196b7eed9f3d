"""Chat templates: where they come from, and how they are rendered."""

from forerun.text.template.chat_template import ChatTemplate, Message
from forerun.text.template.files import read_template

__all__ = ["ChatTemplate", "Message", "read_template"]
