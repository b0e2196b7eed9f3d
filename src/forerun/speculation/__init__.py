"""Drafters, the schedulers that choose among them, and the statistics of both."""
