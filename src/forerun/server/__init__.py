"""The HTTP server: OpenAI's and Anthropic's APIs, as adapters over `api.chat.Query`."""
