"""Plumbing that knows nothing of models: files, checksummed caches, and the machine's limits."""
