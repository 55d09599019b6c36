"""Photographs, as arrays of rows, columns and colours, read and written by Pillow."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..errors import ArgumentError
from .terminal import note

_GREY = ("1", "L", "LA", "La")
_LUMA = (0.299, 0.587, 0.114)
_SAVING: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}


@dataclass(frozen=True)
class Photo:
    """`pixels` has one colour or three. A float has no `white`."""

    pixels: NDArray[Any]
    alpha: NDArray[Any] | None = None
    profile: bytes | None = None

    @property
    def white(self) -> int | None:
        return None if self.pixels.dtype.kind == "f" else int(np.iinfo(self.pixels.dtype).max)


def format_of(path: Path) -> str | None:
    return Image.registered_extensions().get(path.suffix.lower())


def read_photo(path: Path) -> Photo:
    """Upright, and with a palette or CMYK turned to RGB."""
    try:
        with Image.open(path) as file:
            if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":  # a camera's JPEG, with a preview
                note(f"{path} has several frames, and the first is read")
            if file.mode not in ("I", "I;16", "I;16B", "I;16L") and any(";16" in str(tile[3]) for tile in file.tile):
                note(f"{path} has 16 bits a colour, of which 8 are read; a .npy file would keep them all")
            image = ImageOps.exif_transpose(file)
    except Exception as error:  # Pillow's decoders raise a dozen kinds on a damaged file
        raise ArgumentError(f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}") from None
    profile = image.info.get("icc_profile") if image.mode != "CMYK" else None
    if image.mode.startswith("I") or image.mode == "F":
        grey = np.asarray(image)[:, :, None]
        whole = image.mode != "F" and grey.min() >= 0 and grey.max() <= 65535
        return Photo(grey.astype(np.uint16 if whole else np.float64), None, profile)
    cells = np.asarray(image.convert("RGBA"))
    grey_palette = image.mode in ("P", "PA") and (cells[:, :, :3] == cells[:, :, :1]).all()
    colours = 1 if image.mode in _GREY or grey_palette else 3
    return Photo(cells[:, :, :colours], cells[:, :, 3] if image.has_transparency_data else None, profile)


def fitted(photo: Photo, rows: int, columns: int, colours: int) -> NDArray[np.float32]:
    """Scaled to cover this size and cropped at the centre, from 0 to 1. What is transparent lies on white."""
    pixels = photo.pixels.astype(np.float32) / (photo.white or 1)
    if photo.alpha is not None:
        pixels = 1 + (pixels - 1) * (photo.alpha[:, :, None] / np.float32(255))
    if pixels.shape[2] > colours:
        pixels = pixels @ np.array(_LUMA, np.float32)[:, None]
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))  # as floats, which keep 16 bits
    small = [np.asarray(ImageOps.fit(plane, (columns, rows), Image.Resampling.BILINEAR)) for plane in planes]
    return np.broadcast_to(np.dstack(small), (rows, columns, colours))


def encode_photo(values: NDArray[Any], path: Path, like: Photo | None) -> bytes:
    """Floats run from 0 to 1, and integers to the white of the photograph that came in, whose alpha is kept."""
    kind, colours = format_of(path), values.shape[2]
    white = 65535 if values.dtype == np.uint16 and not like else (like and like.white) or 255
    white = 255 if values.dtype.itemsize == 1 else white
    deep = white > 255 and colours == 1 and kind in ("PNG", "TIFF")
    if like and like.white is None and colours == 1 and kind == "TIFF":
        image = Image.fromarray(values[:, :, 0].astype(np.float32))
    else:
        cells = _levels(values if values.dtype.kind in "fb" else values / white, 65535 if deep else 255, path)
        image = Image.fromarray(cells[:, :, 0] if colours == 1 else cells)
    if (
        like
        and like.alpha is not None
        and like.alpha.shape == values.shape[:2]
        and colours in (1, 3)
        and kind != "JPEG"
    ):
        image.putalpha(Image.fromarray(like.alpha))
    profile = {"icc_profile": like.profile} if like and like.profile and like.pixels.shape[2] == colours else {}
    try:
        image.save(file := io.BytesIO(), kind, **_SAVING.get(kind or "", {}), **profile)
    except (OSError, ValueError, KeyError) as error:
        raise ArgumentError(f"cannot write {path} as {kind}: {error}; .png, .tiff and .npy hold more") from None
    return file.getvalue()


def _levels(fractions: NDArray[Any], white: int, path: Path) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        levels = np.rint(fractions.astype(np.float64) * white)
    if outside := np.count_nonzero(~((levels >= 0) & (levels <= white))):
        note(
            f"{outside:,} of {levels.size:,} values are past black or white, and are clipped in {path}; .npy keeps them"
        )
    return np.asarray(np.clip(np.nan_to_num(levels), 0, white), np.uint8 if white == 255 else np.uint16)
