"""The HTTP server: OpenAI's, Anthropic's and Ollama's APIs, as adapters over `generation.chat.Query`."""
