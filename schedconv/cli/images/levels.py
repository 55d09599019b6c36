"""Puts a result on the levels of an image file, with as many of its bits as the format holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..terminal import note
from .photo import Photo, from_samples

_ANY_TYPE = ("TIFF", "FITS")
_ANY_WHITE = ("PPM", "PBM", "PAM")
_SIXTEEN_BITS = (*_ANY_TYPE, *_ANY_WHITE, "PNG", "JPEG2000")
_OPAQUE = ("JPEG", "MPO", "FITS", "PPM", "PBM", "PFM")


def on_levels(
    values: NDArray[Any], white: int | None, depth: int | None, kind: str, path: Path, like: Photo | None
) -> Photo:
    """The Photo to write as a file of this kind, with the alpha and the profile of the one that it is `like`.

    `white` is that value in `values`, and None for whole levels with no limit. `depth` is white in the file that they
    came from, and None if that had no white.
    """
    if kind == "PFM":
        elements, depth = (values / (white or 1)).astype(np.float32), None
    elif depth is None and kind in _ANY_TYPE:
        elements = values
    else:
        white = white or (65535 if (values >= 255.5).any() else 255)
        depth = _depth_in(kind, depth or max(white, 255), path)
        elements = _levels(values, white, depth, path)
    if like and like.bands == elements.shape[-1]:
        photo = Photo(elements, depth, profile=like.profile, rgb=like.rgb)
    else:
        photo = from_samples(elements, depth)
    if not like:
        return photo
    photo = replace(photo, durations=like.durations if like.pages == photo.pages else ())
    if like.alpha is None or photo.alpha is not None or like.alpha.shape[:-1] != elements.shape[:-1] or kind in _OPAQUE:
        return photo
    cover = like.alpha / like.opaque
    alpha = cover * photo.opaque if elements.dtype.kind == "f" else np.rint(cover * photo.opaque)
    if like.premultiplied and kind != "TIFF":  # the only format that can say so
        straight = np.divide(elements, cover, out=np.zeros(elements.shape), where=cover > 0)
        photo = replace(photo, pixels=np.rint(np.minimum(straight, photo.opaque)).astype(elements.dtype))
    return replace(photo, alpha=alpha.astype(elements.dtype), premultiplied=like.premultiplied and kind == "TIFF")


def _depth_in(kind: str, wanted: int, path: Path) -> int:
    if kind in _ANY_WHITE:
        return wanted
    if wanted > 255 and kind not in _SIXTEEN_BITS:
        note(f"{kind} holds 8 bits of the result's {wanted.bit_length()}; {path.with_suffix('.png')} would keep all")
    return 65535 if wanted > 255 and kind in _SIXTEEN_BITS else 255


def _levels(values: NDArray[Any], white: int, depth: int, path: Path) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        levels = np.rint(values.astype(np.float64) * (depth / white))
    if outside := np.count_nonzero(~((levels >= 0) & (levels <= depth))):
        note(
            f"{outside:,} of {levels.size:,} values are past black or white, and are clipped in {path}; .npy keeps them"
        )
    return np.asarray(np.clip(np.nan_to_num(levels), 0, depth), np.uint8 if depth < 256 else np.uint16)
