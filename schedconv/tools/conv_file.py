"""`load`: an algorithm and its named schedules from a .conv file."""

import inspect
import os
from dataclasses import dataclass
from typing import Any

from ..errors import AlgorithmError, Error
from ..files import as_path, read_text
from ..lang.algorithm import functions
from ..lang.algorithm.pipeline import pipeline_of, reads, tensors_behind
from ..lang.algorithm.tensors import Defined, Func, Input, Tensor, border, constant
from ..lang.algorithm.values import axes, sizes
from ..lang.schedule.schedule import Schedule
from ..lang.text.literals import describe
from ..lang.text.reader import Reader
from ..lang.text.source import MOST_CHARACTERS, SourceText

_OUTPUT = "output"


@dataclass(frozen=True, eq=False)
class ConvFile:
    """What a .conv file holds. Its schedules and tensors are by the names of their variables, in the file's order."""

    algorithm: Func | tuple[Func, ...] | None  # None in a file of schedules alone
    schedules: dict[str, Schedule]
    tensors: dict[str, Tensor]


def load(path: str | os.PathLike[str]) -> ConvFile:
    """Reads a .conv file. It is data: nothing in it is run."""
    path = as_path(path, "a .conv file")
    source = SourceText(str(path), read_text(path, MOST_CHARACTERS), AlgorithmError)
    reader = Reader(source, _modules(), Schedule)
    reader.run()
    schedules = {name: value for name, value in reader.variables.items() if isinstance(value, Schedule)}
    tensors = {name: value for name, value in reader.variables.items() if isinstance(value, Tensor)}
    if not reader.funcs and not schedules:
        raise AlgorithmError(f"{path} defines no Func and no schedule")
    return ConvFile(_algorithm(source, reader), schedules, tensors)


def _modules() -> dict[str, dict[str, Any]]:
    from .. import library  # which imports the whole package, as a user's code would

    own = inspect.getmembers(functions, lambda value: getattr(value, "__module__", None) == functions.__name__)
    language = {name: value for name, value in own if not name.startswith("_")}
    language |= {value.__name__: value for value in (Func, Input, Schedule, axes, border, constant, sizes)}
    return {"sc": language, "library": {name: getattr(library, name) for name in library.__all__}}


def _algorithm(source: SourceText, reader: Reader[Schedule]) -> Func | tuple[Func, ...] | None:
    """The variable `output`, or else the Funcs that no other reads."""
    if not reader.funcs:
        return None
    for func, place in reader.funcs:
        if func._defined is None:
            raise source.error(place, f"{func.name} is never defined; expected a line such as {func.name}[y, x] = ...")
    behind = tensors_behind([func._buffer for func, _ in reader.funcs])
    read = {access.buffer for tensor in behind if isinstance(tensor, Defined) for access in reads(tensor.body)}
    last = tuple(func for func, _ in reader.funcs if func._buffer not in read)
    algorithm = reader.variables.get(_OUTPUT, last if len(last) > 1 else last[0])
    place = reader.places.get(_OUTPUT, reader.funcs[-1][1])
    if not isinstance(algorithm, Func | tuple):
        raise source.error(place, f"expected {_OUTPUT} to be a Func or a tuple of them, not {describe(algorithm)}")
    try:
        pipeline_of(algorithm)
    except Error as error:
        raise source.error(place, str(error)) from None
    return algorithm
