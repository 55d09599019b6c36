"""Turns the NAME=VALUE words of a command into sizes and arrays."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, listing
from ..files import read_text
from ..ir.expr import Buffer
from ..ir.ops import BFLOAT16, is_float
from ..lang.algorithm.arguments import host_array
from ..lang.algorithm.pipeline import Pipeline
from .image_axes import arranged
from .images import Photo, format_of, read_photo
from .terminal import note
from .typed import read_typed

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
_MOST_TYPED = 1 << 24  # characters


@dataclass
class Given:
    """The sizes and inputs that a command's words give, and the files that were read for them."""

    sizes: dict[str, int] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    photos: dict[Buffer, Photo] = field(default_factory=dict)
    band_axes: dict[Buffer, int | None] = field(default_factory=dict)  # of the photographs
    # The axes that a photograph's array has before those declared: any of pages, and then one of bands.
    outer: dict[str, tuple[int, ...]] = field(default_factory=dict)
    depth: int | None = None  # white in a model's photographs, which its results take after in nothing else

    @property
    def runs(self) -> tuple[int, ...]:
        """The pages, and then the bands, for each of which the kernel is called."""
        try:
            return np.broadcast_shapes((1,), *self.outer.values())
        except ValueError:
            counts = (f"{name} has {'x'.join(map(str, outer))}" for name, outer in self.outer.items())
            raise ArgumentError(f"the images' pages and colours do not pair up: {listing(counts)}") from None

    def inputs(self, run: tuple[int, ...] | None = None) -> dict[str, NDArray[Any]]:
        """The inputs of one of the `runs`, or of the first."""
        runs, arrays = self.runs, dict(self.arrays)
        for name, outer in self.outer.items():
            every = np.broadcast_to(arrays[name], runs + arrays[name].shape[len(outer) :])
            arrays[name] = every[run or (0,) * len(runs)]
        return arrays

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of a run's inputs."""
        return {name: array.shape for name, array in self.inputs().items()}

    def main_photo(self) -> tuple[Buffer, Photo] | None:
        """The image that a result takes after, in any order of the words: a mask is seldom in colour or floats."""
        return max(self.photos.items(), key=lambda p: (is_float(p[0].dtype), p[1].bands, p[0].name), default=None)


def read_words(words: Sequence[str], pipeline: Pipeline) -> Given:
    given, inputs, sizes = Given(), {b.name: b for b in pipeline.given}, [size.name for size in pipeline.sizes]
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
    if is_array(path):
        return converted(read_npy(path), buffer, path)
    if format_of(path) is None:
        if len(text := read_text(path, _MOST_TYPED)) > _MOST_TYPED or "\0" in text:
            raise ArgumentError(f"{path} is not an image, a .npy file, or up to {_MOST_TYPED:,} characters of numbers")
        return _typed(text, buffer, str(path))
    photo = given.photos[buffer] = read_photo(path)
    pixels, given.band_axes[buffer] = arranged(photo, buffer, path)
    given.outer[buffer.name] = pixels.shape[: -len(buffer.shape)]
    if photo.white and buffer.dtype.kind not in "iu":
        pixels = pixels / photo.white
    return converted(pixels, buffer, path)


def _typed(text: str, buffer: Buffer, what: str) -> NDArray[Any]:
    shape = [extent.const if extent.fixed else None for extent in buffer.shape]
    array = read_typed(text, shape, what)
    if shape == [None, None] and len(array) == 1 and array.size > 1:
        note(f"{what} is read as one row of {array.size}; a semicolon would end a row")
    return host_array(array.tolist(), buffer)


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_npy(path: Path) -> NDArray[Any]:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever Python's parser does
        raise ArgumentError(f"cannot read {path} as an array: {getattr(error, 'strerror', None) or error}") from None


def converted(array: NDArray[Any], buffer: Buffer, path: Path) -> NDArray[Any]:
    """The array in the declared type. Floats may round, and nothing else may change."""
    if buffer.dtype == BFLOAT16 and array.dtype == "V2":  # all that np.save records of that type
        return array.view(BFLOAT16)
    if array.dtype.kind not in ("biufc" if buffer.dtype.kind == "c" else "biuf"):
        raise ArgumentError(f"{path} holds {array.dtype}, and {buffer.name} is declared {buffer.dtype}")
    with np.errstate(all="ignore"):
        cast = array.astype(buffer.dtype)
        lost = cast != array if buffer.dtype.kind in "biu" else np.isfinite(cast) != np.isfinite(array)
    if lost.any():
        raise ArgumentError(f"{buffer.name} is declared {buffer.dtype}, which cannot hold {array[lost][0]} from {path}")
    return cast
