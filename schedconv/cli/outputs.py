"""Turns results into files, by their suffixes. Each is made whole in memory before any is written."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.pictures.canvas import encoded
from ..errors import ArgumentError, listing
from ..files import write_whole
from ..ir.expr import Buffer
from ..ir.ops import BFLOAT16
from .image_axes import colour_axis
from .images import encode_photo, format_of, holds_stacks
from .images.photo import white_of
from .inputs import TEXT_SUFFIXES, Given
from .terminal import write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURES = (".png", ".svg", ".pdf")


def check_targets(paths: Sequence[Path], outputs: Sequence[Buffer], read: Iterable[Path]) -> None:
    """Checks where the results are to go, before any work is done."""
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
            content = {"file": paths[n]} if paths else {"values": _listed(array)}
            described[output.name] = {"shape": array.shape, "dtype": array.dtype.name, **content}
        elif not paths:
            write(f"# {output.name}\n" * (len(outputs) > 1) + as_text(array))
    return described


def _listed(array: NDArray[Any]) -> Any:
    """The array as JSON's lists, with a pair for a complex number."""
    return (np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array).tolist()


def as_text(array: NDArray[Any], separator: str = " ") -> str:
    """A line for each row, with every digit that a value needs."""
    rows = (array.astype(np.uint8) if array.dtype == bool else array).reshape(-1, (array.shape or (1,))[-1] or 1)
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def encode(array: NDArray[Any], output: Buffer, path: Path, given: Given) -> bytes:
    """The bytes of a result's file.

    The array has the pages of `given.runs` before the output's axes, and any bands after them.
    """
    if (suffix := path.suffix.lower()) in TEXT_SUFFIXES:
        return as_text(array, {".csv": ",", ".tsv": "\t"}.get(suffix, " ")).encode()
    if array.dtype == BFLOAT16:
        array = array.astype(np.float32)  # exact, and .npy has no name for bfloat16
    if suffix == ".npy":
        np.save(file := io.BytesIO(), array)
        return file.getvalue()
    if array.dtype.kind == "c":
        raise ArgumentError(
            f"{output.name} is {array.dtype}, which is no image; write it to a .npy file, or take its abs"
        )
    main, pixels = given.main_photo(), _pixels(array, output, path, given)
    white, depth = _whites(array.dtype, given)
    return encode_photo(
        pixels.astype(np.uint8) if array.dtype == bool else pixels, white, depth, path, main and main[1]
    )


def _pixels(array: NDArray[Any], output: Buffer, path: Path, given: Given) -> NDArray[Any]:
    """The result, with the axes of a Photo's pixels."""
    rank, main = len(output.shape), given.main_photo()
    if rank < 2 or not array.size:
        raise ArgumentError(f"{output.name} has shape {array.shape}, which is no image; write it to a .npy file")
    axis = -1 if given.runs[-1] > 1 else None
    if axis is None and rank > 2:
        axis = colour_axis(output)
        if main and len(main[0].shape) > 2:
            as_input = given.band_axes[main[0]]
            stack = as_input is None and len(main[0].shape) == rank and holds_stacks(path)
            axis = None if stack else axis or (as_input if as_input and rank >= -as_input else None)
        else:
            axis = axis or next((each for each in (-1, -3) if array.shape[each] <= 4), None)
    pixels = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    return pixels.reshape(*(length for length in pixels.shape[:-3] if length > 1), *pixels.shape[-3:])


def _whites(dtype: np.dtype[Any], given: Given) -> tuple[int | None, int | None]:
    """White in a result of this type, or None for levels with no limit; and white in the input's file, if it had one.

    The input is the main photograph, or with none the largest array.
    """
    if main := given.main_photo():
        depth, scaled = main[1].white, main[0].dtype.kind not in "iu"
        fractions = scaled and (depth is not None or main[1].pixels.dtype.kind == "f")
    else:
        largest = max(given.arrays.values(), key=np.size, default=np.zeros(0))
        fractions = white_of(largest.dtype) is None
        depth = white_of(largest.dtype) or given.depth
    if dtype.kind == "b":
        return 1, 255
    if dtype.kind == "f":
        return 1 if fractions else depth, depth
    if fractions and depth:  # the kernel never saw the file's levels, so they cannot be those of its result
        depth = 65535 if depth > 255 else 255
    if own := white_of(dtype):  # the type says how many bits are wanted
        depth = depth if depth and (depth > 255) == (own > 255) else own
    return depth, depth


def check_picture(path: Path | None, read: Iterable[Path]) -> None:
    if path and path.suffix.lower() not in _PICTURES:
        raise ArgumentError(f"a picture's file ends with one of {listing(_PICTURES)}, and {path} does not")
    keep_inputs([path] if path else [], read)


def save_picture(figure: Figure, path: Path) -> None:
    write_whole({path: encoded(figure, path.suffix.lower()[1:])})
