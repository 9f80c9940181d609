"""What goes wrong in a lab. None is an AssertionError, which is kept for a check that failed."""

from vpnlab.base.errors import LabError

__all__ = ["Inconclusive", "LabError", "StepFailed"]


class StepFailed(LabError):
    """A wait ran out, or a fault cannot be injected or lifted. The lab can still be used."""


class Inconclusive(LabError):
    """There is not the evidence to say that a check held."""
