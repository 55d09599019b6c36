"""Prints results to standard output, and all else to standard error."""

import dataclasses
import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from rich.console import Console
from rich.syntax import Syntax

from ..analysis.display import Printable
from ..errors import printable
from ..lang.schedule.schedule import Schedule


def write(text: str, stream: TextIO | None = None) -> None:
    """Writes the text, with escapes for what the stream's encoding lacks."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def note(message: str, kind: str = "note") -> None:
    write(f"{kind}: {printable(message)}\n", sys.stderr)


def print_table(table: Printable) -> None:
    if (console := Console()).is_terminal:
        console.print(table)
    else:
        write(f"{table}\n")


def print_code(code: str, language: str) -> None:
    """Prints code, coloured in a terminal, and untouched in a pipe or a file."""
    if (console := Console()).is_terminal:
        coloured = Syntax("", language, theme="ansi_dark", background_color="default").highlight(printable(code))
        console.print(coloured, soft_wrap=True, end="")
    else:
        write(code)


def print_json(value: object) -> None:
    write(json.dumps(_plain(value), indent=2) + "\n")


def _plain(value: Any) -> Any:
    """The value as JSON can hold it: infinity and NaN become null."""
    if isinstance(value, Schedule | os.PathLike):
        return str(value)
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
