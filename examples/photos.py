"""Reads and writes the lessons' photographs, as float32 colour planes with values from 0 to 1."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from skimage import data


def load(path: Path | None, longest_side: int | None = None) -> NDArray[np.float32]:
    """With no path, NASA's public-domain portrait of Eileen Collins, which scikit-image ships."""
    photo = _read(path) if path else Image.fromarray(data.astronaut())
    if longest_side and max(photo.size) > longest_side:
        print(f"Scaling the {photo.width} x {photo.height} photograph down to {longest_side} pixels a side.")
        photo.thumbnail((longest_side, longest_side))
    return _planes(photo)


def square(path: Path | None, side: int) -> NDArray[np.float32]:
    """The largest square at the centre, scaled. With no path, of Chelsea the cat, whom scikit-image ships too."""
    photo = _read(path) if path else Image.fromarray(data.chelsea())
    return _planes(ImageOps.fit(photo, (side, side)))


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            photo = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SystemExit(f"cannot read {path} as a photograph: {error}") from None
    if photo.mode.startswith("I") or photo.mode == "F":  # Pillow would clip these deep greys to 255
        grey = np.asarray(photo, np.float64)
        white = 65535 if photo.mode != "F" else 255 if grey.max() > 1 else 1
        photo = Image.fromarray(_bytes(grey / white))
    return photo.convert("RGBA").convert("RGB")


def _planes(photo: Image.Image) -> NDArray[np.float32]:
    return np.ascontiguousarray(np.asarray(photo).transpose(2, 0, 1), np.float32) / 255


def save(planes: NDArray[np.float32], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(_bytes(planes.transpose(1, 2, 0))).save(path)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot write {path}: {error}") from None


def _bytes(values: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.rint(np.clip(values, 0, 1) * 255).astype(np.uint8)
