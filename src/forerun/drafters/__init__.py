"""Drafters, which guess the next tokens, and the files that they come from."""
