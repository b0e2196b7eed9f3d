"""The architectures, each written once against `contracts.ops.Ops`."""

from forerun.models.registry import Architecture, read_architecture, vet_config

__all__ = ["Architecture", "read_architecture", "vet_config"]
