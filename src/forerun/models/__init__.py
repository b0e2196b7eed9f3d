"""The model families: a file each, which says how its files describe the parts in `layers/`."""

from forerun.models.architecture import Architecture, read_architecture, vet_config

__all__ = ["Architecture", "read_architecture", "vet_config"]
