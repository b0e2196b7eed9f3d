"""One backend over several: cards and the CPU. docs/placement.md says how it works."""
