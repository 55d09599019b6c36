"""The imaging lessons in Halide, for its automatic schedulers. Each takes its lesson's module and the input."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import halide as hl
import numpy as np

x, y, c, k, z = map(hl.Var, "xyckz")
edged, f32 = hl.BoundaryConditions.repeat_edge, hl.f32


def func(at: tuple[Any, ...], value: Any) -> Any:
    made = hl.Func()
    made[at] = value
    return made


def floats(value: Any) -> Any:
    return hl.cast(hl.Float(32), value)


def whole(value: Any) -> Any:
    return hl.cast(hl.Int(32), value)


def equalised(lesson: Any, image: Any) -> Any:
    weighed = sum(weight * whole(image[x, y, n]) for n, weight in enumerate((77, 150, 29)))
    luma, (width, height) = func((x, y), hl.cast(hl.UInt(8), (weighed + 128) >> 8)), (image.width(), image.height())
    counts, below = func((k,), 0), func((k,), 0)
    pixels, levels = hl.RDom([(0, width), (0, height)]), hl.RDom([(0, 256)])
    counts[whole(luma[pixels.x, pixels.y])] += 1
    below[levels.x] = below[levels.x - 1] + counts[levels.x]
    curve = func((k,), below[k] * 255 / (width * height) - k)
    return func((x, y, c), hl.cast(hl.UInt(8), hl.clamp(image[x, y, c] + curve[whole(luma[x, y])], 0, 255)))


def smooth(lesson: Any, image: Any) -> Any:
    cell, steps, grid = lesson.CELL, lesson.STEPS, func((x, y, z, c), f32(0))
    r, taps = hl.RDom([(0, cell), (0, cell)]), [(d, f32(float(w))) for d, w in enumerate(lesson.BELL, -2)]
    pixel = hl.clamp(edged(image)[x * cell + r.x - cell // 2, y * cell + r.y - cell // 2], 0, 1)
    grid[x, y, whole(pixel * steps + f32(0.5)), c] += hl.select(c == 0, pixel, f32(1))
    for dx, dy, dz in (0, 0, 1), (0, 1, 0), (1, 0, 0):
        grid = func((x, y, z, c), sum(w * grid[x + d * dx, y + d * dy, z + d * dz, c] for d, w in taps))
    depth = hl.clamp(image[x, y], 0, 1) * steps

    def across(z: Any, row: Any) -> Any:
        return hl.lerp(grid[x / cell, row, z, c], grid[x / cell + 1, row, z, c], floats(x % cell) / cell)

    low, high = (
        hl.lerp(across(n, y / cell), across(n, y / cell + 1), floats(y % cell) / cell)
        for n in (whole(depth), whole(depth) + 1)
    )
    sliced = func((x, y, c), hl.lerp(low, high, depth - whole(depth)))
    return func((x, y), sliced[x, y, 0] / sliced[x, y, 1])


def detailed(lesson: Any, image: Any) -> Any:
    curves, fine, source = lesson.CURVES, lesson.FINE, edged(image)
    taps = [(d, f32(w)) for d, w in enumerate((1 / 8, 3 / 8, 3 / 8, 1 / 8), -1)]

    def halved(f: Any, *rest: Any) -> Any:
        tall = func((x, y, *rest), sum(w * f[x, 2 * y + d, *rest] for d, w in taps))
        return func((x, y, *rest), sum(w * tall[2 * x + d, y, *rest] for d, w in taps))

    def doubled(f: Any, *rest: Any) -> Any:
        wide = func((x, y, *rest), f32(0.75) * f[x / 2, y, *rest] + f32(0.25) * f[x / 2 - 1 + 2 * (x % 2), y, *rest])
        return func(
            (x, y, *rest), f32(0.75) * wide[x, y / 2, *rest] + f32(0.25) * wide[x, y / 2 - 1 + 2 * (y % 2), *rest]
        )

    grey = func((x, y), sum(f32(w) * source[x, y, n] for n, w in enumerate((0.299, 0.587, 0.114))))
    step = hl.clamp(whole(grey[x, y] * ((curves - 1) * fine)), 0, (curves - 1) * fine)
    greys, pyramids = [grey], [func((x, y, k), grey[x, y] + hl.Buffer(lesson.BOOST)[step + (curves - 1 - k) * fine])]
    for _ in range(1, lesson.LEVELS):
        greys.append(halved(greys[-1]))
        pyramids.append(halved(pyramids[-1], k))
    coarser = None
    for level in reversed(range(lesson.LEVELS)):
        place, details = greys[level][x, y] * (curves - 1), pyramids[level]
        if coarser is not None:
            details = func((x, y, k), details[x, y, k] - doubled(pyramids[level + 1], k)[x, y, k])
        curve = hl.clamp(whole(place), 0, curves - 2)
        detail = hl.lerp(details[x, y, curve], details[x, y, curve + 1], place - curve)
        coarser = func((x, y), detail if coarser is None else detail + doubled(coarser)[x, y])
    return func((x, y, c), hl.clamp(image[x, y, c] + coarser[x, y] - grey[x, y], 0, 1))


def blurred(lesson: Any, image: Any) -> Any:
    """Down and up the columns, and then the same for the transposed image."""
    share, rest, source = f32(lesson.SHARE), f32(1 - lesson.SHARE), image
    for length in image.height(), image.width():
        blur, r = func((x, y, c), source[x, y, c]), hl.RDom([(1, length - 1)]).x
        for row, before in (r, r - 1), (length - 1 - r, length - r):
            blur[x, row, c] = share * blur[x, row, c] + rest * blur[x, before, c]
        source = func((x, y, c), blur[y, x, c])
    return source


def smaller(lesson: Any, image: Any) -> Any:
    r, scale = hl.RDom([(0, int(2 * lesson.RADIUS))]).x, lesson.DOWN / lesson.UP

    def sinc(value: Any) -> Any:
        return hl.select(value == 0, f32(1), hl.sin(value * f32(np.pi)) / (value * f32(np.pi)))

    def window(axis: Any) -> tuple[Any, Any]:
        centre = (hl.cast(hl.Float(64), axis) + hl.f64(0.5)) * hl.f64(scale) - hl.f64(0.5)
        # In integers, since Adams2019 aborts on an index that comes from floats.
        start = (2 * lesson.DOWN * axis - 5 * lesson.DOWN + lesson.UP - 1) / (2 * lesson.UP)
        distance = floats(start + k - centre) * f32(1 / scale)
        raw = func((axis, k), sinc(distance) * sinc(distance / 3))
        total = func((axis,), f32(0))
        total[axis] += raw[axis, r]
        return start, func((axis, k), raw[axis, k] / total[axis])

    (top, down), (left, across) = window(y), window(x)
    shorter, result = func((x, y, c), f32(0)), func((x, y, c), f32(0))
    shorter[x, y, c] += down[y, r] * edged(image)[x, top + r, c]
    result[x, y, c] += across[x, r] * shorter[left + r, y, c]
    return func((x, y, c), result[x, y, c])


def developed(lesson: Any, image: Any) -> Any:
    raw = hl.BoundaryConditions.mirror_interior(image)

    def around(*steps: tuple[int, int]) -> Any:
        return sum(floats(raw[x + dx, y + dy]) + floats(raw[x - dx, y - dy]) for dy, dx in steps)

    def by_site(a: Any, b: Any, c: Any, d: Any) -> Any:
        return func((x, y), hl.select(y % 2 == 0, hl.select(x % 2 == 0, a, b), hl.select(x % 2 == 0, c, d)))

    own, corners = floats(raw[x, y]), around((1, 1), (1, -1))
    beside, above, far_beside, far_above = (around(step) for step in ((0, 1), (1, 0), (0, 2), (2, 0)))
    cross = (4 * own + 2 * (beside + above) - far_beside - far_above) / 8
    row = (5 * own + 4 * beside - corners - far_beside + far_above / 2) / 8
    column = (5 * own + 4 * above - corners - far_above + far_beside / 2) / 8
    far = (6 * own + 2 * corners - f32(1.5) * (far_beside + far_above)) / 8
    colours = by_site(own, row, column, far), by_site(cross, own, own, cross), by_site(far, column, row, own)
    mixed = sum(hl.Buffer(lesson.MATRIX)[n, c] * colour[x, y] for n, colour in enumerate(colours))
    return func((x, y, c), hl.Buffer(lesson.TONES)[hl.clamp(whole(mixed), 0, lesson.WHITE)])


def calls(lesson: Any, image: Any, out: Any) -> Iterator[Callable[[], Any]]:
    """One for each of two automatic schedulers, which are told the sizes and that there is one core."""
    # With its usual beam of 32, Adams2019 takes many minutes over the grid and the pyramids.
    for name, options in (
        ("Adams2019", {"beam_size": "4" if lesson.result.name in ("smooth", "detailed") else "32"}),
        ("Mullapudi2016", {}),
    ):
        hl.load_plugin(str(next(Path(hl.__file__).parent.rglob(f"*autoschedule_{name.lower()}.*"))))
        source, result = hl.ImageParam(hl.Buffer(image).type(), image.ndim), hl.Buffer(out)
        for d, length in enumerate(image.shape[::-1]):
            source.dim(d).set_bounds(0, length).set_estimate(0, length)
        last = globals()[lesson.result.name](lesson, source)
        last.set_estimates([(0, length) for length in out.shape[::-1]])
        pipeline, target = hl.Pipeline(last), hl.get_jit_target_from_environment()
        pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(name, {"parallelism": "1", **options}))
        compiled, given = pipeline.compile_to_callable([source], target), hl.Buffer(image)
        yield lambda call=compiled, given=given, result=result: (call(given, result), out)[1]
