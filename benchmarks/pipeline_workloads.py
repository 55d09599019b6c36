"""The filters and fused pipelines that the benchmarks time, and the best schedule found for each."""

from dataclasses import dataclass

import schedconv as sc
from schedconv import library

PLANE, LINE, VOLUME, FRAME = (8192, 8192), (2**26,), (256, 512, 512), (4320, 7680, 3)
SHARPNESS, CORNER_BIAS = 1.5, 0.04
S = sc.Schedule()


@dataclass(frozen=True)
class Workload:
    """The input is named image, and its filter, if it takes one, weights."""

    func: sc.Func
    schedule: sc.Schedule
    shape: tuple[int, ...]
    taps: tuple[int, ...]
    multiply_adds: int  # for one output, with nothing computed twice
    dtype: str = "float32"


def _image(rank: int) -> sc.Input:
    return sc.Input("image", sc.sizes("D H W")[-rank:], "float32")


def _weights(*taps: int) -> sc.Input:
    return sc.Input("weights", taps, "float32")


def _rows_in_registers(schedule: sc.Schedule) -> sc.Schedule:
    """A thread slides down its columns, and blurs each row that it meets along x."""
    return schedule.on("blur_x").compute_at("registers", at="row").unroll("kx").stage("image", "registers")


def short_gaussian(taps: int) -> Workload:
    tiled = S.tile(y=32, x=128).per_thread(y=8, x=4).vectorize("x").place("weights", "parameter")
    schedule = _rows_in_registers(tiled.stage("image", "shared", copy="bulk").slide("y", "ky", into="row"))
    return Workload(library.separable(_image(2), _weights(taps), name="blur"), schedule, PLANE, (taps,), 2 * taps)


def long_gaussian(taps: int) -> Workload:
    """With a tall halo, the rows are worth sharing among the threads."""
    schedule = (
        S.tile(y=64, x=64).per_thread(y=4, x=2).vectorize("x").place("weights", "parameter")
        .slide("y", "ky", into="row").stage("blur_x", "registers", at="row")
        .on("blur_x").compute_at("shared").per_thread(y=4, x=4).reorder("y", "kx", "x").unroll("kx").vectorize("x")
        .stage("image", "shared", copy="bulk").stage("image", "registers", at="y")
    )  # fmt: skip
    return Workload(library.separable(_image(2), _weights(taps), name="blur"), schedule, PLANE, (taps,), 2 * taps)


def line(taps: int, threads: int, outputs: int) -> Workload:
    schedule = S.tile(x=threads * outputs).per_thread(x=outputs).vectorize("x").place("weights", "parameter")
    schedule = schedule.unroll("kx").stage("image", "shared", copy="async").stage("image", "registers")
    return Workload(library.correlate(_image(1), _weights(taps)), schedule, LINE, (taps,), taps)


def volume(taps: int, tile: tuple[int, int, int], part: tuple[int, int, int]) -> Workload:
    schedule = (
        S.tile(**dict(zip("zyx", tile))).per_thread(**dict(zip("zyx", part))).vectorize("x")
        .place("weights", "parameter").stage("image", "shared", copy="bulk").unroll("kx")
        .slide("z", "kz", into="plane").slide("y", "ky", into="row").reorder("plane", "row", "z", "y", "kx", "x")
        .stage("image", "registers", at="row")
    )  # fmt: skip
    return Workload(library.correlate(_image(3), _weights(*[taps] * 3)), schedule, VOLUME, (taps,) * 3, taps**3)


def unsharp_mask(taps: int) -> Workload:
    image = _image(2)
    blur = library.separable(image, _weights(taps), name="blur")
    sharp = library.elementwise(lambda soft, pixel: pixel + SHARPNESS * (pixel - soft), blur, image, name="sharp")
    schedule = (
        S.tile(y=48, x=128).per_thread(y=6, x=4).vectorize("x").place("weights", "parameter")
        .stage("image", "shared", copy="async")
        .on("blur").compute_at("registers").reorder("ky", "y", "x").slide("y", "ky", into="row")
    )  # fmt: skip
    return Workload(sharp, _rows_in_registers(schedule), PLANE, (taps,), 2 * taps + 2)


def harris() -> Workload:
    image = _image(2)
    y, x, ky, kx = sc.axes(y=image.shape[0], x=image.shape[1], ky=3, kx=3)
    padded, gx, gy, corners = sc.border(image, "reflect"), sc.Func("gx"), sc.Func("gy"), sc.Func("corners")
    above, level, below = (padded[y + d, x + 1] - padded[y + d, x - 1] for d in (-1, 0, 1))
    gx[y, x] = above + 2 * level + below
    above, below = (padded[y + d, x - 1] + 2 * padded[y + d, x] + padded[y + d, x + 1] for d in (-1, 1))
    gy[y, x] = below - above
    u, v = (sc.border(gradient, "reflect")[y + ky - 1, x + kx - 1] for gradient in (gx, gy))
    xx, xy, yy = (sc.sum(product, (ky, kx)) for product in (u * u, u * v, v * v))
    corners[y, x] = xx * yy - xy * xy - CORNER_BIAS * (xx + yy) ** 2

    schedule = (
        S.tile(y=32, x=64).per_thread(y=4, x=4).vectorize("x").slide("y", "ky", into="row").unroll("kx")
        .stage("image", "shared", copy="bulk").stage("gx", "registers", at="row").stage("gy", "registers", at="row")
    )  # fmt: skip
    for gradient in (gx, gy):
        schedule = schedule.on(gradient).compute_at("shared").per_thread(y=17).stage("image", "registers")
    return Workload(corners, schedule, PLANE, (), 42)


def colour(taps: int) -> Workload:
    image = sc.Input("image", (*sc.sizes("H W"), 3), "uint8")
    blur = library.correlate(
        image, _weights(taps, taps), layout="yxc", then=lambda total: sc.cast(total, "uint8", saturate=True)
    )
    schedule = (
        S.tile(y=32, x=64, c=3).per_thread(y=4, x=4, c=3).place("weights", "parameter")
        .stage("image", "shared", vector=4, copy="async").slide("y", "ky", into="row").unroll("kx")
        .stage("image", "registers", at="row").fuse("x", "c", into="byte").vectorize("byte")
    )  # fmt: skip
    return Workload(blur, schedule, FRAME, (taps, taps), taps**2, "uint8")


WORKLOADS = {
    "Gaussian, 9 taps": short_gaussian(9),
    "Gaussian, 25 taps": long_gaussian(25),
    "1D, 9 taps": line(9, threads=256, outputs=4),
    "1D, 129 taps": line(129, threads=64, outputs=12),
    "3D, 3x3x3": volume(3, tile=(4, 16, 64), part=(2, 4, 4)),
    "3D, 5x5x5": volume(5, tile=(8, 16, 32), part=(2, 2, 4)),
    "unsharp mask": unsharp_mask(9),
    "Harris corners": harris(),
    "RGB uint8, 5x5": colour(5),
}
