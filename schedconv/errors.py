"""The three errors that bad input can cause."""

import importlib
from collections.abc import Iterable
from typing import Any


class Error(ValueError):
    """The base of every error that schedconv raises for bad input."""


class AlgorithmError(Error):
    """The algorithm is malformed, whatever its schedule and arguments."""


class ScheduleError(Error):
    """A directive does not fit the algorithm or the hardware."""

    _kernel: str | None = None  # the Func whose kernel was being lowered
    _directive: object = None  # the one that it blames


class ArgumentError(Error):
    """The arrays, sizes or options of a call do not fit the algorithm."""


def listing(names: Iterable[object]) -> str:
    """The choices that an error offers."""
    return ", ".join(str(name) for name in names) or "none"


def printable(words: str) -> str:
    """The text with its control codes escaped, since a user's names must not reach the terminal as those."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in words)


def how_to_add(extra: str) -> str:
    """No index has schedconv itself, so the command names the extra's own packages."""
    from importlib import metadata  # slow to import

    try:
        declared = [line.partition(";") for line in metadata.requires("schedconv") or ()]
    except metadata.PackageNotFoundError:
        declared = []
    packages = " ".join(f'"{package.strip()}"' for package, _, marker in declared if f'extra == "{extra}"' in marker)
    command = f"pip install {packages}" if packages else f'in the folder of its source, pip install ".[{extra}]"'
    return f"schedconv's extra [{extra}] adds it: {command}"


def optional(module: str, purpose: str, extra: str) -> Any:
    """Imports a module that only one of the package's extras brings."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Error(f"{purpose} needs {package}, which is not installed; {how_to_add(extra)}") from error
