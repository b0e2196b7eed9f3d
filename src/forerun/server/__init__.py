"""The HTTP server: OpenAI's and Anthropic's APIs, as adapters over `generation.chat.Query`."""
