"""Models that turn a text into a vector: BERT encoders, and decoders such as Qwen3-Embedding."""
