"""Fits an image's pages, rows, columns and bands to the axes that an input declares."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from ..ir.expr import Buffer
from ..ir.text import show_index, show_indices
from .images import Photo


def colour_axis(buffer: Buffer, bands: int = 0) -> int | None:
    """The axis that is declared as short as colours are, or else as the size C, or else as long as these `bands`."""
    rank = len(buffer.shape)
    tests = (
        (lambda n: n.fixed and n.const <= 4, (-1, -3, -4) if rank > 4 else (-1, -3)),  # of four, the first is a batch
        (lambda n: show_index(n).lower() in ("c", "channels"), (-1, -3, -4)),
        (lambda n: n.fixed and n.const == bands, (-1, -3)),
    )
    return next((a for test, axes in tests for a in axes if rank >= max(3, -a) and test(buffer.shape[a])), None)


def arranged(photo: Photo, buffer: Buffer, path: Path) -> tuple[NDArray[Any], int | None]:
    """The pixels as the input takes them, and the declared axis, from the end, that the bands fill.

    The array's axes are those of any pages that are run one at a time, one of such bands, and those declared.
    """
    shape = [n.const if n.fixed else None for n in buffer.shape]
    declared = f"{buffer.name} is declared ({show_indices(buffer.shape)})"
    if len(shape) < 2:
        raise ArgumentError(f"{declared}, which the image {path} cannot be")
    pixels, axis = photo.pixels, colour_axis(buffer, photo.bands)
    if axis and photo.bands == 1 and _pages_are_bands(photo, shape, axis):
        return _on_pages(pixels, shape[:-2], 2), None
    if axis:
        pixels = _with_bands(photo, shape.pop(axis), path, declared)
        return np.moveaxis(_on_pages(pixels[..., None], shape[:-2], 3), -1, axis), axis
    if len(photo.pages) < sum(length != 1 for length in shape[:-2]):
        if not photo.planar:
            raise ArgumentError(
                f"{declared}, which does not say where the colours of {path} go, and that is no stack of so many axes; "
                "declare the colours' axis as 3, or as a size named C"
            )
        pixels = np.moveaxis(photo.samples, -1, -3)[..., None]
    return _on_pages(pixels, shape[:-2], 2), None


def _pages_are_bands(photo: Photo, shape: list[int | None], axis: int) -> bool:
    """Whether a grey stack fills the colours' axis too, as a FITS cube does."""
    if photo.unnamed and len(photo.pages) + 2 == len(shape):
        return all(length in (None, n) for length, n in zip(shape, photo.pixels.shape))
    lengths = [length for length in shape[:-2] if length != 1]
    fits = all(length in (None, n) for length, n in zip(lengths[::-1], photo.pages[::-1]))
    return axis != -1 and shape[axis] != 1 and len(photo.pages) >= len(lengths) and fits


def _with_bands(photo: Photo, wanted: int | None, path: Path, declared: str) -> NDArray[Any]:
    """The pixels with the bands that are wanted.

    Grey is repeated to make RGB, and alpha is the second of two or the fourth of four.
    """
    pixels = photo.pixels
    if wanted in (None, photo.bands):
        return pixels
    if wanted in (3, 4) and (photo.bands == 1 or photo.rgb):
        pixels = np.broadcast_to(pixels[..., :3], (*pixels.shape[:-1], 3))
    if wanted in (2, 4) and pixels.shape[-1] == wanted - 1:
        alpha = np.full_like(pixels[..., :1], photo.opaque) if photo.alpha is None else photo.alpha
        pixels = np.concatenate([pixels, alpha], axis=-1)
    if pixels.shape[-1] != wanted:
        raise ArgumentError(f"{declared}, with {wanted} for the colours, and {path} has {photo.bands}")
    return pixels


def _on_pages(pixels: NDArray[Any], lengths: list[int | None], inner: int) -> NDArray[Any]:
    """The pixels with their last pages on the declared `lengths`, but for those of 1.

    `pixels` has pages, then `inner` axes, then the bands that are run one at a time.
    """
    pages = list(pixels.shape[: -inner - 1])
    filled = [pages.pop() if pages and length != 1 else 1 for length in reversed(lengths)][::-1]
    return np.moveaxis(pixels.reshape(*pages, *filled, *pixels.shape[-inner - 1 :]), -1, len(pages))
