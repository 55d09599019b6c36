"""Reads and writes the lessons' photographs, as float32 colour planes with values from 0 to 1."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from skimage import data

Image.MAX_IMAGE_PIXELS = None  # which would refuse a phone's 200 megapixels
_PNG_DEPTH = 24  # the byte of its header
_whites = [255]  # of the photographs read, so that a result has as many bits as they had


def load(path: Path | None, longest_side: int | None = None) -> NDArray[np.float32]:
    """With no path, NASA's public-domain portrait of Eileen Collins, which scikit-image ships."""
    planes = _read(path) if path else _planes(data.astronaut())
    height, width = planes.shape[1:]
    if longest_side and max(height, width) > longest_side:
        print(f"Scaling the {width} x {height} photograph down to {longest_side} pixels a side.")
        size = tuple(max(1, round(length * longest_side / max(height, width))) for length in (width, height))
        return _each(planes, lambda plane: plane.resize(size))
    return planes


def square(path: Path | None, side: int) -> NDArray[np.float32]:
    """The largest square at the centre, scaled. With no path, of Chelsea the cat, whom scikit-image ships too."""
    planes = _read(path) if path else _planes(data.chelsea())
    return _each(planes, lambda plane: ImageOps.fit(plane, (side, side)))


def _read(path: Path) -> NDArray[np.float32]:
    try:
        with Image.open(io.BytesIO(stored := path.read_bytes())) as image:
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # a camera's other frames are previews
                print(f"{path} is a stack, and the lesson takes its first page.")
            pixels = _deep_colours(image, stored) if _has_deep_colours(image, stored) else _pixels(image)
    except Exception as error:  # the decoders raise a dozen kinds on a damaged file
        cause = "it is damaged, or of an unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise SystemExit(f"cannot read {path} as a photograph: {cause}") from None
    _whites.append(65535 if pixels.dtype.name == "uint16" else 255)
    return _planes(pixels)


def _pixels(image: Image.Image) -> NDArray[Any]:
    """The upright image: as RGBA, or as grey if that has more than 8 bits."""
    upright = ImageOps.exif_transpose(image)
    pixels = np.atleast_3d(upright if image.mode[0] in "IF" else upright.convert("RGBA"))
    return pixels.astype(np.uint16) if (image.format, image.mode) == ("PPM", "I") else pixels  # which Pillow widens


def _has_deep_colours(image: Image.Image, stored: bytes) -> bool:
    """Whether it is a PNG or a TIFF with several samples of 16 bits, of which Pillow would keep 8."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF"):
        return False
    return stored[_PNG_DEPTH] == 16 if image.format == "PNG" else 16 in image.tag_v2[ExifTags.Base.BitsPerSample]


def _deep_colours(image: Image.Image, stored: bytes) -> NDArray[Any]:
    import imagecodecs  # slow to import

    samples, tags = imagecodecs.imread(stored, image.format.lower()), image.getexif()
    planes = samples if tags.get(ExifTags.Base.PlanarConfiguration) == 2 else samples.transpose(2, 0, 1)
    greys = [Image.fromarray(plane) for plane in planes[: 3 if len(planes) > 2 else 1]]
    for grey in greys:
        grey.getexif()[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
    return np.dstack([_pixels(grey) for grey in greys])


def _planes(pixels: NDArray[Any]) -> NDArray[np.float32]:
    values = pixels[:, :, :3].astype(np.float32)
    if pixels.dtype.kind == "u":
        values /= np.iinfo(pixels.dtype).max
    else:  # measurements, which are stretched only if they leave the range
        finite = values[np.isfinite(values)]
        low, high = finite.min(initial=0), finite.max(initial=1)
        values = np.nan_to_num((values - low) / (high - low), posinf=1, neginf=0)
    return np.ascontiguousarray(np.broadcast_to(values, (*values.shape[:2], 3)).transpose(2, 0, 1))


def _each(planes: NDArray[np.float32], change: Callable[[Image.Image], Image.Image]) -> NDArray[np.float32]:
    """Pillow scales deep samples only a plane at a time."""
    return np.clip([np.asarray(change(Image.fromarray(plane))) for plane in planes], 0, 1)


def save(planes: NDArray[np.float32], path: Path) -> None:
    """With 16 bits if a photograph had them, and the file is a PNG or a TIFF."""
    white = max(_whites) if path.suffix.lower() in (".png", ".tif", ".tiff") else 255
    levels = np.rint(np.dstack(np.clip(planes, 0, 1)) * white)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if white == 255:
            Image.fromarray(levels.astype(np.uint8)).save(path, quality=95, lossless=True)  # for JPEG, and WebP
        else:
            import imagecodecs

            imagecodecs.imwrite(path, levels.astype(np.uint16))
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"cannot write {path}: {error}") from None
