"""The NumPy backend: the executable specification of `contracts.ops`."""

from forerun.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
