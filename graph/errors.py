"""The errors that users see. Each message names its cause."""

# What an operator, or NumPy below it, raises on operands or attributes that do not fit.
MISFITS = (ArithmeticError, LookupError, MemoryError, TypeError, ValueError)


class UnsupportedUse(Exception):
    """An importer knows the operator, but not in this form. It becomes a `Custom` operator."""


class ShoalError(Exception):
    """The base of every error that Shoal raises on purpose."""


class ModelError(ShoalError):
    """The model is missing, damaged or not in a format that Shoal reads."""


class InputError(ShoalError):
    """An item or an option does not fit the model."""


class PlacementError(ShoalError):
    """Some node has no backend that takes it. `operators` says why, by index in the file."""

    def __init__(self, message: str, operators: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.operators = operators or {}


class BackendError(ShoalError):
    """A backend is unknown, or failed to load, compile or run."""


class ItemError(ShoalError):
    """One item failed. `index` is its position among the items given."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class DeadlineExceeded(ShoalError):
    """A deadline or a timeout passed before the work was done."""


class ClusterError(ShoalError):
    """The cluster cannot be reached, or has nothing left to run on."""
