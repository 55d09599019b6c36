"""Turns the files of a command into a model's inputs: arrays as they are, and photographs fitted and normalised."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..errors import ArgumentError, listing
from ..ir.expr import Buffer
from ..ir.text import show_indices
from .images import Photo, read_photo
from .images.photo import white_of
from .inputs import converted, is_array, read_npy
from .typed import read_typed

# By the number of colours: ImageNet's, and for grey none.
_MEANS = {3: (0.485, 0.456, 0.406), 1: (0.0,)}
_DEVIATIONS = {3: (0.229, 0.224, 0.225), 1: (1.0,)}
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Batch:
    array: NDArray[Any]
    examples: list[dict[str, Any]]  # the file of each, and its page if that has several; an array has one
    white: int | None = None  # of the deepest photograph


def read_shapes(words: Sequence[str]) -> dict[str, tuple[int | None, ...]]:
    shapes = {}
    for word in words:
        name, _, text = word.rpartition("=")
        lengths = re.split(r"\s*[,x]\s*", text.strip("()[] "))
        if not name or not all(re.fullmatch(r"[1-9][0-9]{0,8}|N", length) for length in lengths):
            raise ArgumentError(f"--shape is as in image=N,3,224,224, with N for a batch of any size, not {word!r}")
        shapes[name] = tuple(None if length == "N" else int(length) for length in lengths)
    return shapes


def files_of(words: Sequence[str], inputs: Sequence[Buffer]) -> dict[Buffer, list[Path]]:
    """The files of each input.

    A word is NAME=FILE, or for a model of one input just the file. Only photographs may be several.
    """
    files: dict[Buffer, list[Path]] = {buffer: [] for buffer in inputs}
    named = {buffer.name: buffer for buffer in inputs}
    for word in words:
        name, equals, value = word.partition("=")
        if not (equals and name in named):
            if len(inputs) != 1 or (equals and not os.path.exists(os.path.expanduser(word))):
                raise ArgumentError(f"expected NAME=FILE and found {word!r}; the model's inputs are {listing(named)}")
            name, value = inputs[0].name, word
        files[named[name]].append(Path(os.path.expanduser(value)))
    for buffer, paths in files.items():
        if not paths:
            raise ArgumentError(f"give a photograph or a .npy file for the input {_declared(buffer)}")
        if len(paths) > 1 and any(map(is_array, paths)):
            raise ArgumentError(f"{buffer.name} takes photographs or one .npy file, not {listing(paths)}")
    return files


def read_array(path: Path, buffer: Buffer) -> Batch:
    """Reads a model's input from an array file. One example may lack the axis of the batch."""
    array = converted(read_npy(path), buffer, path)
    batch = array[None] if array.ndim == len(buffer.shape) - 1 else array
    if batch.ndim != len(buffer.shape) or any(n.fixed and n.const != got for n, got in zip(buffer.shape, batch.shape)):
        raise ArgumentError(f"{path} has shape {array.shape}, and the model's input is {_declared(buffer)}")
    return Batch(batch, [{"file": path}])


def read_photos(paths: Sequence[Path], buffer: Buffer, mean: str | None, std: str | None) -> Batch:
    """Reads photographs as a batch of their pages, with the colours second if that axis has 1 or 3, or else last."""
    lengths = [length.const for length in buffer.shape[1:]]
    if len(lengths) != 3 or not {lengths[0], lengths[2]} & {1, 3}:
        raise ArgumentError(
            f"the model's input is {_declared(buffer)}, which is no batch of grey or colour images; give a .npy file"
        )
    axis = 0 if lengths[0] in (1, 3) else 2
    colours = lengths.pop(axis)
    shift = _MEANS[colours] if mean is None else _for_each_colour(mean, colours, "--mean")
    scale = _DEVIATIONS[colours] if std is None else _for_each_colour(std, colours, "--std")
    if whole := buffer.dtype.kind in "iu":  # such a model takes levels, and normalises them itself
        shift, scale = shift if mean else (0.0,), scale if std else (1 / (white_of(buffer.dtype) or 255),)
    if min(scale) == 0:
        raise ArgumentError("--std divides the pixels, so it cannot be 0")
    batch, examples, white = list[NDArray[Any]](), [], 0
    for path in paths:
        white = max(white, (photo := read_photo(path)).white or 0)
        for option, values in (("--mean", shift), ("--std", scale)):
            if photo.white and not all(0 <= value <= 1 for value in values):
                raise ArgumentError(
                    f"{option} is for pixels from 0 to 1; for bytes, write 128/255 or [124 116 104] / 255"
                )
        if photo.white is None and photo.pixels.dtype.kind != "f" and std is None:
            raise ArgumentError(
                f"{path} holds {photo.pixels.dtype}, which has no white; give --mean and --std on its scale"
            )
        if photo.bands not in (1, 3) and not photo.rgb:
            raise ArgumentError(f"{path} has {photo.bands} bands, and the model's input is {_declared(buffer)}")
        for number, page in enumerate(np.ndindex(photo.pages)):
            pixels = (_fitted(photo, page, lengths[0], lengths[1], colours) - shift) / scale
            if batch and np.moveaxis(pixels, 2, axis).shape != batch[0].shape:
                raise ArgumentError(f"{paths[0]} and {path} differ in size; run each alone, or {shape_advice(buffer)}")
            batch.append(converted(np.moveaxis(np.rint(pixels) if whole else pixels, 2, axis), buffer, path))
            examples.append({"file": path, "page": number} if page else {"file": path})
    return Batch(np.stack(batch), examples, white or None)


def _fitted(photo: Photo, page: tuple[int, ...], rows: int, columns: int, colours: int) -> NDArray[np.float32]:
    """The image, scaled to cover this size and cropped at the centre, from 0 to 1.

    A length of 0 is open, and follows the image. What is transparent lies on white.
    """
    pixels = photo.pixels[page][:, :, :3].astype(np.float32) / (photo.white or 1)
    if photo.alpha is not None:
        cover = photo.alpha[page].astype(np.float32) / photo.opaque
        pixels = (pixels if photo.premultiplied else pixels * cover) + (1 - cover)
    if pixels.shape[2] > colours:
        pixels = pixels @ np.array(_LUMA, np.float32)[:, None]
    height, width = pixels.shape[:2]
    scale = rows / height or columns / width or 1
    rows, columns = rows or max(round(height * scale), 1), columns or max(round(width * scale), 1)
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))  # as floats, which keep 16 bits
    small = [np.asarray(ImageOps.fit(plane, (columns, rows), Image.Resampling.BILINEAR)) for plane in planes]
    return np.broadcast_to(np.dstack(small), (rows, columns, colours))


def _for_each_colour(text: str, colours: int, option: str) -> tuple[float, ...]:
    alone = re.fullmatch(r"[^\s,;]+", text.strip())
    values = tuple(map(float, read_typed(text, [1 if alone else colours], option)))
    if not all(map(math.isfinite, values)):
        raise ArgumentError(f"{option} must be finite")
    return values


def shape_advice(buffer: Buffer) -> str:
    lengths = [str(n.const if n.fixed else 224) for n in buffer.shape]
    lengths[0] = lengths[0] if buffer.shape[0].fixed else "N"
    return f"give a size, as in --shape {buffer.name}={','.join(lengths)}"


def _declared(buffer: Buffer) -> str:
    return f"{buffer.name} ({show_indices(buffer.shape)})"
