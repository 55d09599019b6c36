"""The three errors that bad input can cause."""

from collections.abc import Iterable


class Error(ValueError):
    """The base of every error that schedconv raises for bad input."""


class AlgorithmError(Error):
    """The algorithm is malformed, whatever its schedule and arguments."""


class ScheduleError(Error):
    """A directive does not fit the algorithm or the hardware."""


class ArgumentError(Error):
    """The arrays, sizes or options of a call do not fit the algorithm."""


def listing(names: Iterable[object]) -> str:
    """The choices that an error offers."""
    return ", ".join(str(name) for name in names) or "none"
