from forerun.models.source import Source

__all__ = ["Source"]
