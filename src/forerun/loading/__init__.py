"""Decides what to load and where: the backend, the drafters and the memory plan."""
