"""The dense filters that the benchmarks time, and the best schedule found for each."""

import schedconv as sc

SIDE = 8192
ODD_SHAPE = (8191, 8193)
MODES = ("reflect", "constant", "nearest", "mirror", "wrap")


def correlation(taps: int, mode: str = "reflect") -> sc.Func:
    H, W = sc.sizes("H W")
    image, weights = sc.Input("image", (H, W), "float32"), sc.Input("weights", (taps, taps), "float32")
    y, x, ky, kx = sc.axes(y=H, x=W, ky=taps, kx=taps)
    blur, padded = sc.Func("blur"), sc.border(image, mode)
    blur[y, x] = sc.sum(padded[y + ky - taps // 2, x + kx - taps // 2] * weights[ky, kx], (ky, kx))
    return blur


def _tiled(tile: tuple[int, int], part: tuple[int, int], copy: str) -> sc.Schedule:
    schedule = (
        sc.Schedule()
        .tile(y=tile[0], x=tile[1])
        .per_thread(y=part[0], x=part[1])
        .place("weights", "parameter")
        .stage("image", "shared", copy=copy)
        .unroll("kx")
    )
    return schedule.vectorize("x") if part[1] > 1 else schedule


def sliding(tile: tuple[int, int], part: tuple[int, int], copy: str) -> sc.Schedule:
    """All unrolled: a thread reads each row of its window once."""
    return _tiled(tile, part, copy).slide("y", "ky", into="row").stage("image", "registers", at="row")


def rolled(tile: tuple[int, int], part: tuple[int, int]) -> sc.Schedule:
    """The filter's rows stay a loop, which keeps the code of a large filter in the instruction cache."""
    rows = _tiled(tile, part, "bulk").reorder("ky", "y", "kx", "x").unroll("ky", by=1)
    return rows.stage("image", "registers", at="y")


SCHEDULES = {
    3: sliding((6, 256), (6, 1), "async"),
    5: sliding((16, 128), (8, 1), "async"),
    7: sliding((24, 128), (3, 4), "async"),
    11: sliding((64, 32), (4, 4), "bulk"),
    15: rolled((48, 96), (3, 12)),
    31: rolled((64, 96), (4, 12)),
}
