"""An unsharp mask and Harris corners: in the language, as OpenCV's calls into arrays made ahead, and in Halide."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np

import schedconv as sc

BELL = np.float32([1, 8, 28, 56, 70, 56, 28, 8, 1]) / 256
TAPS = [(k - 4, float(weight)) for k, weight in enumerate(BELL)]
NEAR = list(itertools.product((-1, 0, 1), repeat=2))
EDGE = {"borderType": cv2.BORDER_REPLICATE}


def _start() -> tuple[Any, sc.Axis, sc.Axis]:
    H, W = sc.sizes("H W")
    return sc.border(sc.Input("image", (H, W), "float32"), "nearest"), *sc.axes(y=H, x=W)


def unsharp() -> sc.Func:
    (image, y, x), rows, sharp = _start(), sc.Func("rows"), sc.Func("sharp")
    rows[y, x] = sum(weight * image[y, x + k] for k, weight in TAPS)
    sharp[y, x] = 2.5 * image[y, x] - 1.5 * sum(weight * sc.border(rows, "nearest")[y + k, x] for k, weight in TAPS)
    return sharp


def unsharp_in_opencv(image: Any) -> Callable[[], Any]:
    blur, out = np.empty_like(image), np.empty_like(image)
    return lambda: cv2.addWeighted(image, 2.5, cv2.sepFilter2D(image, -1, BELL, BELL, blur, **EDGE), -1.5, 0, out)


def unsharp_in_halide(hl: Any, image: Any, x: Any, y: Any) -> tuple[Any, list[Any]]:
    rows, sharp = hl.Func("rows"), hl.Func("sharp")
    rows[x, y] = sum(hl.f32(weight) * image[x + k, y] for k, weight in TAPS)
    sharp[x, y] = hl.f32(2.5) * image[x, y] - hl.f32(1.5) * sum(hl.f32(weight) * rows[x, y + k] for k, weight in TAPS)
    return sharp, [rows]


def _sobel(at: Callable[[int, int], Any]) -> tuple[Any, Any]:
    across = at(-1, 1) - at(-1, -1) + 2 * (at(0, 1) - at(0, -1)) + at(1, 1) - at(1, -1)
    return across, at(1, -1) - at(-1, -1) + 2 * (at(1, 0) - at(-1, 0)) + at(1, 1) - at(-1, 1)


def _response(ix: Callable[[int, int], Any], iy: Callable[[int, int], Any], k: Any) -> Any:
    xx, yy, xy = (sum(a(*d) * b(*d) for d in NEAR) for a, b in ((ix, ix), (iy, iy), (ix, iy)))
    return xx * yy - xy * xy - k * (xx + yy) * (xx + yy)


def harris() -> sc.Func:
    (image, y, x), ix, iy, response = _start(), sc.Func("ix"), sc.Func("iy"), sc.Func("response")
    ix[y, x], iy[y, x] = _sobel(lambda dy, dx: image[y + dy, x + dx])
    near = (partial(lambda f, dy, dx: sc.border(f, "nearest")[y + dy, x + dx], f) for f in (ix, iy))
    response[y, x] = _response(*near, 0.04)
    return response


def harris_in_opencv(image: Any) -> Callable[[], Any]:
    ix, iy, spare, xx, yy, xy = (np.empty_like(image) for _ in range(6))

    def call() -> Any:
        cv2.Sobel(image, -1, 1, 0, ix, **EDGE)
        cv2.Sobel(image, -1, 0, 1, iy, **EDGE)
        for a, b, total in (ix, ix, xx), (iy, iy, yy), (ix, iy, xy):
            cv2.boxFilter(cv2.multiply(a, b, spare), -1, (3, 3), total, normalize=False, **EDGE)
        cv2.subtract(cv2.multiply(xx, yy, ix), cv2.multiply(xy, xy, iy), ix)
        return cv2.scaleAdd(cv2.multiply(cv2.add(xx, yy, spare), spare, iy), -0.04, ix, xy)

    return call


def harris_in_halide(hl: Any, image: Any, x: Any, y: Any) -> tuple[Any, list[Any]]:
    ix, iy, response = hl.Func("ix"), hl.Func("iy"), hl.Func("response")
    ix[x, y], iy[x, y] = _sobel(lambda dy, dx: image[x + dx, y + dy])
    near = (partial(lambda f, dy, dx: f[x + dx, y + dy], f) for f in (ix, iy))
    response[x, y] = _response(*near, hl.f32(0.04))
    return response, [ix, iy]


def halide_calls(algorithm: Callable[..., Any], array: Any, parallel: bool) -> Iterator[Callable[[], Any]]:
    """One for each of 12 schedules: strips whose producers slide or not, with vectors and rows of several sizes."""
    import halide as hl

    out = np.empty_like(array)
    for lanes, (strip, rows) in itertools.product((8, 16, 32), ((128, 1), (128, 2), (128, 4), (16, 0))):
        x, y, yo, yi, row = map(hl.Var, ("x", "y", "yo", "yi", "row"))
        last, producers = algorithm(hl, hl.BoundaryConditions.repeat_edge(hl.Buffer(array)), x, y)
        last.split(y, yo, yi, strip).vectorize(x, lanes)
        if rows > 1:
            last.split(yi, yi, row, rows).reorder(row, x, yi).unroll(row)
        for producer in producers:
            producer.store_at(last, yo).compute_at(last, yi if rows else yo).vectorize(x, lanes)
        for producer in producers[1:]:
            producer.compute_with(producers[0], x)
        call = (last.parallel(yo) if parallel else last).compile_to_callable([])
        yield partial(lambda call, buffer: (call(buffer), out)[1], call, hl.Buffer(out))


PIPELINES = {
    "unsharp mask, 9 taps": (unsharp, unsharp_in_opencv, unsharp_in_halide),
    "Harris corners": (harris, harris_in_opencv, harris_in_halide),
}
