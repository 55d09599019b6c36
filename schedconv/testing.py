"""Property tests across schedules: Hypothesis strategies, and a check against the reference."""

from .tools.testing.checks import check, check_schedules
from .tools.testing.data import inputs
from .tools.testing.gradients import check_gradient
from .tools.testing.strategies import schedules

__all__ = ["check", "check_gradient", "check_schedules", "inputs", "schedules"]
