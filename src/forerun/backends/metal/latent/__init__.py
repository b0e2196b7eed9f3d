"""The ops that only DeepSeek-V4 needs."""
