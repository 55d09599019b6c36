"""Turns results into files, by their suffixes. Each is made whole in memory before any is written."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, listing
from ..files import write_whole
from ..ir.expr import Buffer
from ..ir.ops import BFLOAT16, is_float
from ..pictures.canvas import encoded
from .images import encode_photo, format_of
from .inputs import TEXT_SUFFIXES, Given, colour_axis
from .terminal import write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURES = (".png", ".svg", ".pdf")


def check_targets(paths: Sequence[Path], outputs: Sequence[Buffer], read: Iterable[Path]) -> None:
    """Before any work is done."""
    if paths and len(paths) != len(outputs):
        raise ArgumentError(
            f"give --output once for each of {listing(output.name for output in outputs)}, in that order"
        )
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise ArgumentError("two outputs would go to one file")
    for path in paths:
        if path.suffix.lower() not in (".npy", *TEXT_SUFFIXES) and format_of(path) is None:
            raise ArgumentError(
                f"cannot tell what kind of file {path} is; end it with .npy, .csv, .txt or an image's suffix"
            )
    keep_inputs(paths, read)


def keep_inputs(paths: Iterable[Path], read: Iterable[Path]) -> None:
    for source in read:
        if any(os.path.exists(path) and os.path.samefile(path, source) for path in paths):
            raise ArgumentError(f"the result would overwrite {source}, which is read; choose another file")


def deliver(
    results: Sequence[NDArray[Any]], outputs: Sequence[Buffer], paths: Sequence[Path], given: Given, json: bool
) -> dict[str, Any]:
    """Writes the results to the files, or with none prints them. For JSON it prints nothing, and describes them."""
    write_whole({path: encode(array, output, path, given) for path, array, output in zip(paths, results, outputs)})
    described = {}
    for n, (output, array) in enumerate(zip(outputs, results)):
        if json:
            content = {"file": paths[n]} if paths else {"values": array.tolist()}
            described[output.name] = {"shape": array.shape, "dtype": array.dtype.name, **content}
        elif not paths:
            write(f"# {output.name}\n" * (len(outputs) > 1) + as_text(array))
    return described


def as_text(array: NDArray[Any], separator: str = " ") -> str:
    """A line for each row, with every digit that a value needs."""
    rows = (array.astype(np.uint8) if array.dtype == bool else array).reshape(-1, (array.shape or (1,))[-1] or 1)
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def encode(array: NDArray[Any], output: Buffer, path: Path, given: Given) -> bytes:
    """With `given.planes`, the array has the colours as one more axis, its last."""
    if (suffix := path.suffix.lower()) in TEXT_SUFFIXES:
        return as_text(array, {".csv": ",", ".tsv": "\t"}.get(suffix, " ")).encode()
    if array.dtype == BFLOAT16:
        array = array.astype(np.float32)  # exact, and .npy has no name for bfloat16
    if suffix == ".npy":
        np.save(file := io.BytesIO(), array)
        return file.getvalue()
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array[:, :, None] if array.ndim == 2 else array
    main = given.main_photo()
    if pixels.ndim == 3 and len(output.shape) > 2 and not given.planes:
        as_input = colour_axis(main[0]) if main and len(main[0].shape) > 2 else None
        pixels = np.moveaxis(pixels, colour_axis(output) or as_input or (-1 if pixels.shape[2] <= 4 else -3), 2)
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise ArgumentError(f"{output.name} has shape {array.shape}, which is no image; write it to a .npy file")
    return encode_photo(pixels / given.white if is_float(pixels.dtype) else pixels, path, main[1] if main else None)


def check_picture(path: Path | None, read: Iterable[Path]) -> None:
    if path and path.suffix.lower() not in _PICTURES:
        raise ArgumentError(f"a picture's file ends with one of {listing(_PICTURES)}, and {path} does not")
    keep_inputs([path] if path else [], read)


def save_picture(figure: Figure, path: Path) -> None:
    write_whole({path: encoded(figure, path.suffix.lower()[1:])})
