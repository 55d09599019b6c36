"""Image files, each kind read and written by a library that is made for it and is imported only then."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from ...errors import ArgumentError
from ..terminal import note
from . import fits, netpbm, pictures, tiff
from .levels import on_levels
from .photo import Photo

__all__ = ["Photo", "encode_photo", "format_of", "holds_stacks", "read_photo"]

_SUFFIXES = {".btf": "TIFF", ".tf8": "TIFF", ".fts": "FITS", ".pam": "PAM", ".pfm": "PFM", ".pbm": "PBM"}


def format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    return _SUFFIXES.get(suffix) or Image.registered_extensions().get(suffix)


def holds_stacks(path: Path) -> bool:
    return format_of(path) in ("TIFF", "FITS")


def read_photo(path: Path) -> Photo:
    """An image's stored values, upright, with a palette or CMYK turned to RGB. Its first bytes tell the format."""
    try:
        with open(path, "rb") as file:
            start = file.read(8)
        reader = next((each.read for each in (tiff, fits, netpbm) if start.startswith(each.MARKS)), pictures.read)
        return reader(path)
    except Exception as error:  # the decoders raise a dozen kinds on a damaged file
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ArgumentError(f"cannot read {path} as an image: {cause}") from None


def encode_photo(values: NDArray[Any], white: int | None, depth: int | None, path: Path, like: Photo | None) -> bytes:
    """The bytes of an image file.

    `values` has the axes of a Photo's pixels. The other arguments are as for `on_levels`.
    """
    if (kind := format_of(path)) is None:
        raise ArgumentError(f"cannot write {path}: its suffix is no image's, such as .png")
    photo = on_levels(values, white, depth, kind, path, like)
    try:
        if holds_stacks(path):
            return tiff.encode(photo) if kind == "TIFF" else fits.encode(photo)
        if photo.pages and not (photo.durations and kind in pictures.ANIMATED):
            raise ValueError(f"it holds one image, and the result has {'x'.join(map(str, photo.pages))}")
        if photo.rgb and photo.bands > 3:
            note(f"{path} holds the red, green and blue of the result's {photo.bands} bands; .tiff would keep all")
            photo = replace(photo, pixels=photo.pixels[..., :3])
        if photo.bands not in (1, 3):
            raise ValueError(f"it holds grey or RGB, and the result has {photo.bands} bands")
        return (netpbm.encode if kind in netpbm.KINDS else pictures.encode)(photo, kind)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ArgumentError(f"cannot write {path} as {kind}: {error}; .tiff and .npy hold more") from None
