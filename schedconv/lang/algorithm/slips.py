"""Errors for what newcomers write out of habit from NumPy, Python or Halide, each with the right spelling."""

from typing import Any, NoReturn, TypeVar

from ...errors import AlgorithmError

T = TypeVar("T")

# NumPy's names for the language's functions.
_FUNCTIONS = {name: f"sc.{name}(value)" for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "floor", "ceil")}
_FUNCTIONS |= {name: f"sc.{name}(value)" for name in ("expm1", "log1p", "erf", "isnan")}
_FUNCTIONS |= {name: f"sc.{name}(term, axes)" for name in ("sum", "max", "min", "median")}
_FUNCTIONS |= {name: f"sc.{name}(term, axis)" for name in ("argmax", "argmin")}
_FUNCTIONS |= {name: f"sc.{name}(a, b)" for name in ("maximum", "minimum")}
_FUNCTIONS |= dict.fromkeys(("round", "around", "rint"), "sc.round(value)")
_FUNCTIONS |= dict.fromkeys(("absolute", "fabs"), "abs(value)")
_FUNCTIONS |= {
    "arctan2": "sc.atan2(y, x)",
    "where": "sc.select(condition, a, b)",
    "clip": "sc.clamp(value, low, high)",
    "mean": "sc.sum(term, axes) / count",
    "square": "value ** 2",
}
DIRECTIVES = (
    "blocks", "cache_halo", "compute_at", "compute_root", "compute_with", "fuse", "inline", "mma", "overlap",
    "per_thread", "persist", "pipeline", "place", "reorder", "scatter", "slice", "slide", "split", "stage",
    "tensorize", "threads", "tile", "unroll", "vectorize",
)  # fmt: skip


class NoSuchAttribute(AlgorithmError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""


def numpy_function(name: str) -> AlgorithmError:
    spelling = _FUNCTIONS.get(name, "it with operators and the functions of sc, such as sc.exp and sc.sum")
    return AlgorithmError(f"np.{name} needs values, and an expression has none until the kernel runs; write {spelling}")


def func_attribute(func: str, name: str) -> AttributeError:
    if name not in DIRECTIVES:
        return AttributeError(f"a Func has no attribute {name!r}")
    return NoSuchAttribute(
        f"{name} is a directive of a schedule, which stands apart from the algorithm; write "
        f"sc.Schedule().on({func!r}).{name}(...), and give that to sc.compile"
    )


def unpackable(values: tuple[T, ...], statement: str) -> tuple[T, ...]:
    """The same tuple. One of a single value names the `statement` that unpacks it, if it is used as that value."""
    if len(values) != 1:
        return values
    single = Single(values)
    single.statement = statement
    return single


class Single(tuple[Any, ...]):
    """A tuple of one axis or size, which refuses the arithmetic that was meant for what is in it."""

    statement: str

    @property
    def fault(self) -> str:
        return f"this is a tuple of one, as sc.axes and sc.sizes always give; unpack it with a comma: {self.statement}"

    def _refuse(self, *_: object) -> NoReturn:
        raise AlgorithmError(self.fault)

    def __add__(self, other: Any) -> tuple[Any, ...]:
        return (*self, *other) if isinstance(other, tuple) else self._refuse()

    def __radd__(self, other: Any) -> tuple[Any, ...]:
        return (*other, *self) if isinstance(other, tuple) else self._refuse()

    def __mul__(self, other: Any) -> tuple[Any, ...]:
        return (*self,) * other if isinstance(other, int) else self._refuse()

    @property
    def extent(self) -> NoReturn:
        self._refuse()

    __rmul__ = __mul__
    __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse
    __mod__ = __rmod__ = __pow__ = __rpow__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __array_ufunc__ = None  # a NumPy number on the left then comes here too
