"""Turns the NAME=VALUE words of a command into sizes and arrays."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algorithm.arguments import host_array
from ..algorithm.pipeline import Pipeline
from ..errors import ArgumentError, listing
from ..files import read_text
from ..ir.expr import Buffer
from ..ir.ops import BFLOAT16, is_float
from ..ir.text import show_index, show_indices
from .images import Photo, format_of, read_photo
from .terminal import note
from .typed import read_typed

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
_MOST_TYPED = 1 << 24  # characters


@dataclass
class Given:
    sizes: dict[str, int] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    planes: set[str] = field(default_factory=set)  # the arrays that have an axis of colours before those declared
    files: list[Path] = field(default_factory=list)
    photos: dict[Buffer, Photo] = field(default_factory=dict)

    def main_photo(self) -> tuple[Buffer, Photo] | None:
        """The one that a result takes after, in any order of the words: a mask is seldom in colour or floats."""
        return max(
            self.photos.items(), key=lambda p: (is_float(p[0].dtype), p[1].pixels.shape[2], p[0].name), default=None
        )

    @property
    def white(self) -> int:
        """In the array that the main photograph became; with none, 255 if the largest array is of bytes."""
        if main := self.main_photo():
            return 1 if main[0].dtype.kind not in "iu" else main[1].white or 1
        largest = max(self.arrays.values(), key=np.size, default=None)
        return 255 if largest is not None and largest.dtype == np.uint8 else 1


def read_words(words: Sequence[str], pipeline: Pipeline) -> Given:
    given, inputs, sizes = Given(), {b.name: b for b in pipeline.inputs}, [size.name for size in pipeline.sizes]
    known = f"the inputs are {listing(inputs)}, and the sizes {listing(sizes)}"
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise ArgumentError(f"expected NAME=VALUE, in quotes if it has spaces, and found {word!r}; {known}")
        if name in given.sizes or name in given.arrays:
            raise ArgumentError(f"{name} is given twice")
        if name in inputs:
            given.arrays[name] = _read(value, inputs[name], given)
        elif name not in sizes:
            raise ArgumentError(f"unknown name {name!r}; {known}")
        elif re.fullmatch(r"[0-9]{1,18}", value):
            given.sizes[name] = int(value)
        else:
            raise ArgumentError(f"size {name} must be a whole number in plain digits, such as 8192, not {value!r}")
    return given


def _read(value: str, buffer: Buffer, given: Given) -> NDArray[Any]:
    path = Path(os.path.expanduser(value))
    named = re.fullmatch(r"\.[A-Za-z]\w*", path.suffix) and not re.fullmatch(r"\.e\d+", path.suffix, re.I)
    if not (named or (os.path.exists(path) and re.search(r"[^\d\s.,;+/-]", value))):
        return _typed(value, buffer, buffer.name)
    given.files.append(path)
    if path.suffix.lower() == ".npy":
        return converted(read_npy(path), buffer, path)
    if format_of(path) is None:
        if len(text := read_text(path, _MOST_TYPED)) > _MOST_TYPED or "\0" in text:
            raise ArgumentError(f"{path} is not an image, a .npy file, or up to {_MOST_TYPED:,} characters of numbers")
        return _typed(text, buffer, str(path))
    photo = given.photos[buffer] = read_photo(path)
    pixels = _arranged(photo, buffer, path)
    if pixels.ndim > len(buffer.shape):
        given.planes.add(buffer.name)
    if photo.white and buffer.dtype.kind not in "iu":
        pixels = pixels / photo.white
    return converted(pixels, buffer, path)


def _typed(text: str, buffer: Buffer, what: str) -> NDArray[Any]:
    shape = [extent.const if extent.fixed else None for extent in buffer.shape]
    array = read_typed(text, shape, what)
    if shape == [None, None] and len(array) == 1 and array.size > 1:
        note(f"{what} is read as one row of {array.size}; a semicolon would end a row")
    return host_array(array.tolist(), buffer)


def read_npy(path: Path) -> NDArray[Any]:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever Python's parser does
        raise ArgumentError(f"cannot read {path} as an array: {getattr(error, 'strerror', None) or error}") from None


def converted(array: NDArray[Any], buffer: Buffer, path: Path) -> NDArray[Any]:
    """Floats may round. Nothing else may change."""
    if buffer.dtype == BFLOAT16 and array.dtype == "V2":  # all that np.save records of that type
        return array.view(BFLOAT16)
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{path} holds {array.dtype}, and {buffer.name} is declared {buffer.dtype}")
    with np.errstate(all="ignore"):
        cast = array.astype(buffer.dtype)
        lost = np.isfinite(cast) != np.isfinite(array) if is_float(buffer.dtype) else cast != array
    if lost.any():
        raise ArgumentError(f"{buffer.name} is declared {buffer.dtype}, which cannot hold {array[lost][0]} from {path}")
    return cast


def colour_axis(buffer: Buffer) -> int | None:
    """The last axis or the last but two: the one that is declared as short as colours are, or as the size C."""
    for short in (lambda n: n.fixed and n.const <= 4, lambda n: show_index(n).lower() in ("c", "channels")):
        if axis := next((axis for axis in (-1, -3) if short(buffer.shape[axis])), None):
            return axis
    return None


def _arranged(photo: Photo, buffer: Buffer, path: Path) -> NDArray[Any]:
    """In the declared axes, or for rows and columns alone as a plane for each colour."""
    pixels, rank = photo.pixels, len(buffer.shape)
    if rank == 2:
        return pixels[:, :, 0] if pixels.shape[2] == 1 else np.moveaxis(pixels, 2, 0)
    if rank not in (3, 4):
        raise ArgumentError(
            f"{buffer.name} is declared ({show_indices(buffer.shape)}), which the image {path} cannot be"
        )
    if (axis := colour_axis(buffer)) is None:
        raise ArgumentError(
            f"{buffer.name} is declared ({show_indices(buffer.shape)}), which does not say where the colours of {path} "
            "go; declare that axis as 3, or as a size named C"
        )
    colours = buffer.shape[axis]
    if pixels.shape[2] == 1 and colours in (3, 4):
        pixels = np.repeat(pixels, 3, axis=2)
    if colours == 4:
        pixels = np.dstack(
            [pixels, np.full_like(pixels[:, :, 0], photo.white or 1) if photo.alpha is None else photo.alpha]
        )
    return np.moveaxis(pixels, 2, axis)[(None,) * (rank - 3)]
