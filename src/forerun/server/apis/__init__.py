"""The wire formats: a module or a package for each API."""
