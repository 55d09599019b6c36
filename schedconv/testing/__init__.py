"""Property tests across schedules: Hypothesis strategies, and a check against the reference."""

from .checks import check, check_schedules
from .data import inputs
from .strategies import schedules

__all__ = ["check", "check_schedules", "inputs", "schedules"]
