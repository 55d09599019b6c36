"""A Halide-style scheduling language for convolutions that emits CUDA.

The names here, in `schedconv.library` and in `schedconv.testing` are public. The rest is the compiler's own.
"""

from .algorithm.functions import (
    atan2,
    cast,
    ceil,
    cos,
    exp,
    floor,
    log,
    max,
    maximum,
    min,
    minimum,
    round,
    select,
    sin,
    sqrt,
    sum,
    tanh,
)
from .algorithm.reference import reference
from .algorithm.tensors import Func, Input, Tensor, border
from .algorithm.values import Axis, Expr, axes, sizes
from .errors import AlgorithmError, ArgumentError, Error, ScheduleError
from .kernel import Kernel, Simulation, compile
from .schedule.schedule import Schedule

__version__ = "0.1.0"

__all__ = [
    "AlgorithmError", "ArgumentError", "Axis", "Error", "Expr", "Func", "Input", "Kernel", "Schedule",
    "ScheduleError", "Simulation", "Tensor", "atan2", "axes", "border", "cast", "ceil", "compile", "cos", "exp",
    "floor", "log", "max", "maximum", "min", "minimum", "reference", "round", "select", "sin", "sizes", "sqrt",
    "sum", "tanh",
]  # fmt: skip
