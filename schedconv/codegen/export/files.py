"""Names the files of an export and writes them, over none but an earlier export's."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...errors import ArgumentError
from ...files import read_text, write_whole
from ..names import identifier
from ..variants import Variants
from .c_files import c_files
from .cuda_files import cuda_files
from .interface import MARK
from .weights import MAGIC

# On the include path, a header of one of these names would hide the system's.
_SYSTEM_HEADERS = """alloca assert complex ctype cuda elf endian err errno error fcntl features fenv glob inttypes
limits link locale malloc math memory mma omp paths poll pthread regex sched search setjmp signal stdarg stdbool stddef
stdint stdio stdlib string strings time unistd values wait wchar wctype"""


def export(
    variants: Variants, bound: Mapping[str, NDArray[Any]], folder: Path, name: str | None, weights_file: bool
) -> tuple[Path, ...]:
    if name is None:
        name = name_after(variants.pipeline.output.name)
    elif not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name)):
        raise ArgumentError(
            f"name= names C files and a function, so it takes ASCII letters, digits and _, not {name!r}"
        )
    texts, weights = (c_files if variants.arch.simd_bytes else cuda_files)(variants, bound, name, weights_file)
    contents = {folder / file: text.encode() for file, text in texts.items()}
    if weights:
        contents[folder / f"{name}.weights"] = weights.contents()
    for path in contents:
        if os.path.isfile(path) and not _was_exported(path):
            raise ArgumentError(
                f"{path} was not exported by schedconv, and would be lost; choose another folder or name"
            )
    write_whole(contents)
    return tuple(contents)


def name_after(text: str) -> str:
    """A name for the files and the function."""
    name = identifier(text).rstrip("_")
    return name + "_kernel" * (name.lower() in _SYSTEM_HEADERS.split())


def _was_exported(path: Path) -> bool:
    if path.suffix != ".weights":
        return read_text(path, len(MARK)).startswith(MARK)
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
