"""TIFF, by tifffile."""

import contextlib
import io
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError
from . import pictures
from .photo import Photo, check_size, grey_if_so, stacked, upright, white_of

MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FAX_AND_OLD_JPEG = (2, 3, 4, 6)  # compressions, whose names differ between tifffile's releases
_MOST_TAGS = 1 << 20  # bytes
# tifffile only logs these, and goes on with fewer pages or with zeros.
_LOSSES = re.compile(
    r"invalid page offset|invalid offset to page|corrupted tag list|circular reference|Missing data|missing data offset"
    r"|incorrect Strip|missing files|incompletely written"
)


def read(path: Path) -> Photo:
    import tifffile

    with _losses_refused(), tifffile.TiffFile(path) as file:
        series: list[Any] = [each for each in file.series if _is_image(each.keyframe)] or file.series[:1]
        if not series:
            raise ArgumentError("it has no pages")
        check_size(sum(each.size for each in series))
        # Where the pages belie their description, tifffile makes a series of the first alone.
        belied = series[0].kind == "shaped" and len(series[0].pages) == 1 < len(file.pages)
        described = len(series) == 1 and series[0].kind not in ("generic", "uniform") and not belied
        if described and not _for_pillow(series[0].keyframe):
            _check_whole(series[0].keyframe, path)
            return _photo(series[0].asarray(), series[0].axes, series[0].keyframe)
        # With no description of the stack, each page has its own orientation and palette.
        pages: list[Any] = [page.aspage() for page in file.pages]
        # An editor that saves one page keeps the stack's description, but not the bytes of the others.
        if file.is_imagej and path.stat().st_size > sum(sum(page.databytecounts) for page in pages) + _MOST_TAGS:
            raise ArgumentError("it is cut short, or its ImageJ description does not fit its pages")
        return stacked([_page(page, path) for page in list(filter(_is_image, pages)) or pages[:1]])


@contextlib.contextmanager
def _losses_refused() -> Iterator[None]:
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    (logger := logging.getLogger("tifffile")).addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
    if loss := next(filter(_LOSSES.search, messages), None):
        raise ArgumentError(f"it is damaged or cut short: {re.sub(r'^<.*?> ', '', loss)}")


def _is_image(page: Any) -> bool:
    """Whether a page is an image, and not a thumbnail, a level of a pyramid or a mask."""
    return not (page.is_reduced or page.is_mask)


def _check_whole(page: Any, path: Path) -> None:
    if max(map(sum, zip(page.dataoffsets, page.databytecounts)), default=0) > path.stat().st_size:
        raise ArgumentError("it is cut short")


def _for_pillow(page: Any) -> bool:
    """Whether Pillow must read it.

    tifffile leaves these colour spaces unconverted, and only its later releases decode fax.
    """
    from tifffile import COMPRESSION, PHOTOMETRIC

    spaces = page.photometric in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB) and page.compression != COMPRESSION.JPEG
    return bool(spaces or page.compression in _FAX_AND_OLD_JPEG)


def _page(page: Any, path: Path) -> Photo:
    _check_whole(page, path)
    if not _for_pillow(page):
        return _photo(page.asarray(), page.axes, page)
    if page.bitspersample > 8:
        raise ArgumentError(f"{page.photometric.name} of {page.bitspersample} bits is not read; save it as RGB")
    with pictures.opened(path.read_bytes()) as image:
        image.seek(page.index)
        image.load()  # which turns it upright
        return pictures.decoded(image)


def _photo(array: NDArray[Any], axes: str, page: Any) -> Photo:
    """The samples as a Photo.

    `axes` has tifffile's letters: Y and X, S for a pixel's samples, C for channels and Q for one with no name.
    """
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    band = next((letter for letter in "SC" if letter in axes), None)
    array, order = (array, [axes.index(band)]) if band else (array[..., None], [-1])
    array = np.moveaxis(array, [axes.index("Y"), axes.index("X"), *order], [-3, -2, -1])
    array = array.reshape(*(length for length in array.shape[:-3] if length > 1), *array.shape[-3:])
    array = array.astype(np.uint8) if array.dtype == bool else array
    if array.dtype.kind == "c":
        raise ArgumentError("its samples are complex numbers")
    bits = page.bitspersample if isinstance(page.bitspersample, int) else None  # tifffile stretches 5-6-5 to bytes
    white, space, alpha = white_of(array.dtype, bits), page.photometric, None

    extras = list(page.extrasamples)
    if space == PHOTOMETRIC.RGB and page.samplesperpixel == 4 and not extras:
        extras = [EXTRASAMPLE.UNASSALPHA]  # as writers that leave out the tag mean it
    if kind := next((extra for extra in extras if extra != EXTRASAMPLE.UNSPECIFIED), None):
        index = array.shape[-1] - len(extras) + extras.index(kind)
        array, alpha = np.delete(array, index, axis=-1), array[..., index, None]
    photo = Photo(array, white, alpha, page.iccprofile, premultiplied=kind == EXTRASAMPLE.ASSOCALPHA)
    photo = replace(photo, planar=bool(band) and axes[-1] != band, unnamed="Q" in axes)

    if space == PHOTOMETRIC.PALETTE and photo.bands == 1:
        photo = _through_palette(photo, page.colormap)
    elif space == PHOTOMETRIC.MINISWHITE and array.dtype.kind != "f":
        photo = replace(photo, pixels=white - array if white else ~array)
    elif space == PHOTOMETRIC.SEPARATED and photo.bands == 4 and white:
        light = white - array.astype(np.float64)
        colours = np.rint(light[..., :3] * light[..., 3:] / white).astype(array.dtype)
        photo = replace(photo, pixels=colours, rgb=True, profile=None, planar=False)
    elif space in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):  # JPEG's decoder has made RGB of the latter
        photo = replace(photo, rgb=True)
    return upright(photo, page.tags.valueof("Orientation"))


def _through_palette(photo: Photo, palette: NDArray[Any]) -> Photo:
    """The colours of a palette's indices.

    A palette always has 16 bits. Writers widen 8 by 257, by 256 or not at all.
    """
    step = 1 if palette.max() < 256 else next((step for step in (257, 256) if not (palette % step).any()), None)
    palette, white = ((palette // step).astype(np.uint8), 255) if step else (palette, 65535)
    alpha = None if photo.alpha is None else np.rint(photo.alpha * (white / photo.opaque)).astype(palette.dtype)
    return grey_if_so(replace(photo, pixels=palette.T[photo.pixels[..., 0]], white=white, alpha=alpha, rgb=True))


def encode(photo: Photo) -> bytes:
    import tifffile

    samples = photo.samples
    extras = ["unspecified"] * (photo.bands - (3 if photo.rgb else 1))
    if photo.alpha is not None:
        extras.append("assocalpha" if photo.premultiplied else "unassalpha")
    tifffile.imwrite(
        file := io.BytesIO(),
        samples if samples.shape[-1] > 1 else samples[..., 0],
        photometric="rgb" if photo.rgb else "minisblack",
        planarconfig="contig" if samples.shape[-1] > 1 else None,
        extrasamples=extras or None,
        iccprofile=photo.profile,
    )
    return file.getvalue()
