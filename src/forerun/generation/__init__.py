"""From a caller's request to its reply: prompts in, text and tool calls out, with the engine on a thread."""
