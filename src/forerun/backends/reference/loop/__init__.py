"""The specification of `LoopOps`."""

from forerun.backends.reference.loop.drafts import DraftOps
from forerun.backends.reference.loop.steps import StepOps
from forerun.backends.reference.loop.trees import TreeOps


class ReferenceLoopOps(DraftOps, TreeOps, StepOps):
    """On NumPy arrays, computed at once."""
