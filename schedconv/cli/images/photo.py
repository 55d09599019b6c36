"""An image or a stack of them as arrays, and the steps that the readers of several formats share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError

MOST_SAMPLES = 1 << 32


@dataclass(frozen=True)
class Photo:
    """An image as its file holds it.

    `pixels` has any axes of pages, then rows, columns and bands. `alpha` has one band, on the same scale.
    """

    pixels: NDArray[Any]
    white: int | None  # None for measurements, which have no such level
    alpha: NDArray[Any] | None = None
    profile: bytes | None = None  # ICC
    rgb: bool = False  # the first three bands are red, green and blue
    premultiplied: bool = False
    planar: bool = False  # stored band by band, so that it can pass for a stack
    unnamed: bool = False  # saved from an array, with no word on which axis is what
    durations: tuple[float, ...] = ()  # of an animation's frames, in milliseconds

    @property
    def pages(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[:-3])

    @property
    def bands(self) -> int:
        return int(self.pixels.shape[-1])

    @property
    def opaque(self) -> int:
        return self.white or (1 if self.pixels.dtype.kind == "f" else int(np.iinfo(self.pixels.dtype).max))

    @property
    def samples(self) -> NDArray[Any]:
        """The bands, and then any alpha."""
        return self.pixels if self.alpha is None else np.concatenate([self.pixels, self.alpha], axis=-1)


def from_samples(samples: NDArray[Any], white: int | None, **fields: Any) -> Photo:
    """A Photo of grey or RGB on the last axis, either of which alpha may follow."""
    bands = samples.shape[-1]
    pixels, alpha = (samples[..., :-1], samples[..., -1:]) if bands in (2, 4) else (samples, None)
    return Photo(pixels, white, alpha, rgb=bands in (3, 4), **fields)


def white_of(dtype: np.dtype[Any], bits: int | None = None) -> int | None:
    """The value of white in samples of this type, if they have one.

    Signed, 32-bit and floating-point samples are measurements, which seldom come near their type's limit.
    """
    return (1 << (bits or 8 * dtype.itemsize)) - 1 if dtype.kind == "u" and dtype.itemsize <= 2 else None


def check_size(*lengths: int) -> None:
    """Refuses too large an image, before anything is decoded."""
    if not 0 < (count := math.prod(lengths)) <= MOST_SAMPLES:
        raise ArgumentError(f"it has {count:,} samples, and an image may have from 1 to {MOST_SAMPLES:,}")


def upright(photo: Photo, orientation: object) -> Photo:
    """The image turned upright, by TIFF's and Exif's tag, in which 1 or an unknown value means upright already."""

    def turned(array: NDArray[Any]) -> NDArray[Any]:
        array = array.swapaxes(-3, -2) if orientation in (5, 6, 7, 8) else array
        array = array[..., ::-1, :] if orientation in (2, 3, 6, 7) else array
        return array[..., ::-1, :, :] if orientation in (3, 4, 7, 8) else array

    return replace(photo, pixels=turned(photo.pixels), alpha=None if photo.alpha is None else turned(photo.alpha))


def grey_if_so(photo: Photo) -> Photo:
    """A palette's colours as grey if they all are, since a palette has no other way to hold grey."""
    grey = photo.pixels[..., :1]
    return replace(photo, pixels=grey, rgb=False) if (photo.pixels == grey).all() else photo


def stacked(pages: Sequence[Photo]) -> Photo:
    """The pages as one Photo.

    Grey pages may stand among colour ones, and opaque among transparent, as palettes make them.
    """
    first = max(pages, key=lambda page: page.rgb)
    if len(pages) == 1:
        return first

    def described(page: Photo) -> str:
        rows, columns, bands = page.pixels.shape
        bands = 3 if first.rgb and bands == 1 else bands
        return f"{rows}x{columns}x{bands} {page.pixels.dtype.name}" + (f" up to {page.white}" if page.white else "")

    if len(kinds := list(dict.fromkeys(map(described, pages)))) > 1:
        raise ArgumentError(f"it has pages of {kinds[0]} and of {kinds[1]}, which make no stack; save them apart")
    alpha = None
    if any(page.alpha is not None for page in pages):
        solid = np.full_like(first.pixels[..., :1], first.opaque)
        alpha = np.stack([solid if page.alpha is None else page.alpha for page in pages])
    return replace(first, pixels=np.stack(np.broadcast_arrays(*(page.pixels for page in pages))), alpha=alpha)
