"""PNG, JPEG and the other everyday formats. Pillow has the 8-bit ones, and imagecodecs those of other depths."""

import io
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from ...errors import ArgumentError
from .photo import Photo, check_size, from_samples, grey_if_so, stacked, upright, white_of

ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_SAVING: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True, "exact": True}}
_PNG_HEADER = 33  # bytes of the signature and IHDR


def opened(data: bytes) -> Image.Image:
    Image.MAX_IMAGE_PIXELS = None  # which refuses a phone's 200 megapixels; check_size is the limit
    try:
        return Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        raise ArgumentError("it is damaged, or of an unknown format or depth") from None


def read(path: Path) -> Photo:
    with opened(data := path.read_bytes()) as image:
        # The other frames of these are a camera's previews, and layers.
        count = 1 if image.format in ("MPO", "PSD") else getattr(image, "n_frames", 1)
        check_size(count, *image.size, len(image.getbands()))
        bits, frames, durations = _bits(image, data), [], []
        first = int(count > 1 and bool(image.info.get("default_image")))  # an APNG's stand-in for old viewers
        for index in range(first, count):
            if index:
                image.seek(index)
            frames.append(decoded(image) if bits == 8 else _exact(data, image.format, bits, index, count))
            durations.append(image.info.get("duration") or 0)
        photo = stacked(frames)
        photo = grey_if_so(photo) if image.format == "GIF" else photo
        photo = upright(photo, image.getexif().get(ExifTags.Base.Orientation))
        profile = image.info.get("icc_profile") if image.mode not in ("CMYK", "LAB") else None
        return replace(photo, profile=profile, durations=tuple(durations) if photo.pages else ())


def decoded(image: Image.Image) -> Photo:
    """The frame that Pillow stands at."""
    if image.mode == "1" or image.mode == "F" or image.mode.startswith("I"):
        grey = np.asarray(image)[:, :, None]
        return Photo(grey.astype(np.uint8), 1) if image.mode == "1" else Photo(grey, white_of(grey.dtype))
    mode = ("L" if image.mode in ("L", "LA") else "RGB") + "A" * image.has_transparency_data
    photo = from_samples(np.atleast_3d(np.asarray(image.convert(mode))), 255)
    return grey_if_so(photo) if image.mode in ("P", "PA") else photo


def _bits(image: Image.Image, data: bytes) -> int:
    """The bits of a sample, from the headers of the formats that Pillow would rescale."""
    if image.mode in ("P", "PA"):
        return 8
    if image.format == "PNG":
        return data[24]
    if image.format == "JPEG2000":  # SIZ's first component; the high bit is for a sign
        size = data[data.index(b"\xff\x4f\xff\x51") + 42]
        return (size % 128 + 1) * (-1 if size > 127 else 1)
    if image.format == "AVIF":
        flags = data[data.index(b"av1C") + 6]
        return 12 if flags & 0x20 else 10 if flags & 0x40 else 8
    if image.format == "SGI" and data[3] > 1:
        raise ArgumentError("SGI files of 16 bits are not read; save it as TIFF or PNG")
    return 8


def _exact(data: bytes, kind: str | None, bits: int, index: int, count: int) -> Photo:
    """A frame at its own depth. Negative `bits` are of signed samples."""
    import imagecodecs

    samples: NDArray[Any]
    if kind == "JPEG2000":
        samples = imagecodecs.jpeg2k_decode(data)
    elif kind == "AVIF":
        samples = imagecodecs.avif_decode(data, index)
    else:
        samples = imagecodecs.png_decode(data) if count == 1 else imagecodecs.apng_decode(data)[index]
        samples = samples // (255 // (2**bits - 1)) if bits < 8 else samples  # libpng stretches these to bytes
    return from_samples(np.atleast_3d(samples), white_of(samples.dtype, abs(bits)))


def encode(photo: Photo, kind: str) -> bytes:
    samples = photo.samples[..., 0] if photo.samples.shape[-1] == 1 else photo.samples
    if photo.white != 255:
        return _encode_deep(np.ascontiguousarray(samples), photo, kind)
    frames = [Image.fromarray(frame) for frame in (samples if photo.pages else [samples])]
    if photo.alpha is not None and kind not in ("PNG", "JPEG2000"):  # few have grey with alpha
        frames = [frame.convert("RGBA") for frame in frames]
    options = _SAVING.get(kind, {}) | ({"icc_profile": photo.profile} if photo.profile else {})
    if photo.pages:
        options |= {"save_all": True, "append_images": frames[1:], "duration": list(photo.durations), "loop": 0}
        options |= {"disposal": 2} if kind == "GIF" and photo.alpha is not None else {}  # or old frames show through
    options |= {"sizes": [frames[0].size]} if kind == "ICO" else {}
    if (kind == "ICO" and max(frames[0].size) > 256) or (kind == "ICNS" and frames[0].size != (1024, 1024)):
        sides = "up to 256x256" if kind == "ICO" else "1024x1024"  # to which Pillow would scale it
        raise ValueError(f"it holds {sides} pixels, and the result has {frames[0].width}x{frames[0].height}")
    frames[0].save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _encode_deep(samples: NDArray[Any], photo: Photo, kind: str) -> bytes:
    import imagecodecs

    if photo.pages:
        raise ValueError("an animation is written with 8 bits, and the result has 16")
    if kind == "JPEG2000":
        return bytes(imagecodecs.jpeg2k_encode(samples, 0, reversible=True, planar=False))
    data, file = bytes(imagecodecs.png_encode(samples)), io.BytesIO()
    if photo.profile:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC profile\0\0" + zlib.compress(photo.profile))
    return data[:_PNG_HEADER] + file.getvalue() + data[_PNG_HEADER:]
