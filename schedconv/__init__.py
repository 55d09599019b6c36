"""A Halide-style scheduling language for convolutions that emits CUDA, and C for CPUs.

The names here are public, and so are those of the modules `library`, `testing`, `ndimage`, `signal`, `nn` and `onnx`.
The rest is the compiler's own.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from .analysis.cards import Card
from .analysis.cpu_report import CpuLaunchReport, CpuReport
from .analysis.explorer.page import Page
from .analysis.profile import Profile, ProfileRow
from .analysis.report import AccessReport, LaunchReport, Report, StageReport
from .errors import AlgorithmError, ArgumentError, Error, ScheduleError
from .lang.algorithm.functions import (
    abs,
    argmax,
    argmin,
    atan2,
    cast,
    ceil,
    clamp,
    complex,
    conj,
    cos,
    erf,
    exp,
    expm1,
    floor,
    imag,
    isnan,
    log,
    log1p,
    max,
    maximum,
    median,
    min,
    minimum,
    rank,
    real,
    round,
    rsqrt,
    select,
    sigmoid,
    sin,
    sqrt,
    sum,
    tanh,
)
from .lang.algorithm.reference import reference
from .lang.algorithm.tensors import Func, Input, Tensor, border, constant
from .lang.algorithm.values import Axis, Expr, axes, sizes
from .lang.schedule.schedule import Schedule
from .runtime.cpu.pool import get_threads, set_threads
from .runtime.kernel import Kernel, Simulation, compile
from .tools.comparison import Comparison, ComparisonRow, compare
from .tools.conv_file import ConvFile, load
from .tools.tuner import Tuning, tune
from .transforms.gradient import gradient

__version__ = "0.1.0"

__all__ = [
    "AccessReport", "AlgorithmError", "ArgumentError", "Axis", "Card", "Comparison", "ComparisonRow", "ConvFile",
    "CpuLaunchReport", "CpuReport", "Error", "Expr", "Func", "Input", "Kernel", "LaunchReport", "Page", "Profile",
    "ProfileRow", "Report", "Schedule", "ScheduleError", "Simulation", "StageReport", "Tensor", "Tuning", "abs",
    "argmax", "argmin", "atan2", "axes", "border", "cast", "ceil", "clamp", "compare", "compile", "complex", "conj",
    "constant", "cos", "erf", "exp", "expm1", "floor", "get_threads", "gradient", "imag", "isnan", "load", "log",
    "log1p", "max", "maximum", "median", "min", "minimum", "rank", "real", "reference", "round", "rsqrt", "select",
    "set_threads", "sigmoid", "sin", "sizes", "sqrt", "sum", "tanh", "tune",
]  # fmt: skip

if not TYPE_CHECKING:  # which would then take any misspelled name for a module

    def __getattr__(name: str) -> ModuleType:
        """The other public modules are imported when they are first named."""
        if name in ("library", "ndimage", "nn", "onnx", "signal", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
