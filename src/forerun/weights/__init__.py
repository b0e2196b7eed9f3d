"""Weight types and model files: GGUF, safetensors folders, and either from the Hugging Face hub."""
