"""Schedules of the real pipelines written by hand for an H200, to hold the automatic ones against."""

from itertools import accumulate, pairwise
from typing import Any, Literal

import schedconv as sc

S = sc.Schedule()
Pair = tuple[int, int]


def _staged(
    s: sc.Schedule, tensors: str, space: Literal["shared", "registers"] = "registers", **options: Any
) -> sc.Schedule:
    for tensor in tensors.split():
        s = s.stage(tensor, space, **options)
    return s


def _part(s: sc.Schedule, **part: int) -> sc.Schedule:
    """A thread's outputs, stored in vectors along the last axis named."""
    axis, length = list(part.items())[-1]
    return s.per_thread(**part).vectorize(axis) if length > 1 else s.per_thread(**part)


def _tiled(s: sc.Schedule, tile: Pair, part: Pair) -> sc.Schedule:
    return _part(s.tile(y=tile[0], x=tile[1]), y=part[0], x=part[1])


def _strips(s: sc.Schedule, rows: int, tile: Pair, part: Pair, *, blocks: str = "", terms: str = "") -> sc.Schedule:
    """A block walks down a strip of so many rows, a tile in each step of the loop `step`."""
    s = s.split("y", rows, outer="strip").split("y", tile[0], outer="step").split("y", part[0], outer="y_thread")
    s = s.split("x", tile[1], outer="x_block").split("x", part[1], outer="x_thread")
    s = s.blocks(*blocks.split(), "strip", "x_block").threads("y_thread", "x_thread")
    s = s.reorder("step", *terms.split(), "y", "x").unroll("y")
    return s.vectorize("x") if part[1] > 1 else s


def _shared(s: sc.Schedule, func: str, reads: str, at: str | None = None, **part: int) -> sc.Schedule:
    """The Func is computed in shared memory from windows in registers."""
    return _staged(_part(s.on(func).compute_at("shared", at=at), **part), reads)


def _across(s: sc.Schedule, func: str, reads: str, **part: int) -> sc.Schedule:
    """The same for a reduction along x, which takes a row at a time."""
    row = next(iter(part))
    return _staged(_shared(s, func, "", **part).reorder(row, "k", "x").unroll("k"), reads, at=row)


def _joined(s: sc.Schedule, funcs: str) -> sc.Schedule:
    for func in funcs.split():
        s = s.on(func).compute_with()
    return s


def _inlined(s: sc.Schedule, funcs: str) -> sc.Schedule:
    for func in funcs.split():
        s = s.on(func).inline()
    return s


def _private(s: sc.Schedule, funcs: str, at: str | None = None) -> sc.Schedule:
    """Each thread computes what it needs of the Funcs in registers. At `step` it keeps their old rows."""
    for func in funcs.split():
        s = s.on(func).compute_at("registers", at=at, keep=at == "step")
    return s


def wave_boxes(tile: tuple[int, int, int], part: Pair) -> sc.Schedule:
    """The copy engine fetches all three inputs at once, and a thread has few enough outputs to leave room for many."""
    s = _part(S.tile(**dict(zip("zyx", tile))), z=part[0], y=part[1], x=4)
    return _staged(s, "now before speed", "shared", copy="bulk").stage("now", "registers")


def chain(names: list[str], groups: tuple[int, ...], tile: Pair, part: Pair) -> sc.Schedule:
    """Each group of stencils is a kernel, on tiles that the halos bring up to whole warps."""
    s = S
    for first, last in pairwise(accumulate(groups, initial=0)):
        s = s.on(names[last]).compute_root() if last < len(names) - 1 else s.on()
        s = _tiled(s, tile, part).stage(names[first], "shared", copy="bulk").stage(names[last - 1], "registers")
        for link in range(last - 1, first, -1):
            s = _shared(s, names[link], names[link - 1], y=part[0], x=part[1])
    return s


def reaction_tiles(tile: Pair, part: Pair, private: tuple[int, ...] = ()) -> sc.Schedule:
    """All four steps in one kernel. Those that are `private` stay in their reader's registers."""
    s = _staged(_tiled(S, tile, part), "u v", "shared", copy="bulk")
    shared = [step for step in (3, 2, 1) if step not in private]
    s = _staged(s, f"u{shared[0]} v{shared[0]}" if shared else "u v")
    for step in (3, 2, 1):
        before = f"u{step - 1} v{step - 1}" if step > 1 else "u v"
        for func in (f"v{step}", f"u{step}"):
            s = _private(s, func) if step in private else _shared(s, func, before, y=part[0], x=4)
    return s


def means_by_row(tile: Pair, part: Pair, column: Pair) -> sc.Schedule:
    """A whole row of offsets between two barriers, so that the seven share each vector of the image that is read."""
    s = _part(S.tile(c=3, y=tile[0], x=tile[1]), c=3, y=part[0], x=part[1]).unroll("dy", by=1).unroll("dx")
    s = s.stage("image", "shared", copy="bulk")
    s = s.on("blur").compute_at("registers", at="dx").unroll("k").stage("blur_y", "registers")
    s = _shared(s, "blur_y", "", "dy", y=column[0], x=column[1]).slide("y", "k", into="row")
    s = _shared(s.stage("difference", "registers", at="row"), "difference", "", "dy", dx=7, x=4).unroll("c")
    return _joined(s, "norm total")


def camera_quads(tile: Pair, width: int) -> sc.Schedule:
    """A thread makes whole quads of the mosaic, so that every choice by parity is made at compile time."""
    s = S.place("colour_weights", "parameter").tile(y=tile[0], x=tile[1], c=3).per_thread(y=2, x=width, c=3)
    s = s.fuse("x", "c", into="run").vectorize("run").stage("raw", "shared", copy="bulk")
    s = _inlined(_private(s, "red green blue"), "r_gr r_gb r_b b_gr b_gb b_r")
    for func in ("dr", "db", "g_r", "g_b", "gr", "r", "b", "gb"):
        s = _shared(s, func, "", "c_block", i=3, j=1)
    return s


MOMENTS = "first second first_first second_second first_second"


def _each(prefix: str, names: str) -> str:
    return " ".join(prefix + name for name in names.split())


def ssim_columns(rows: int, tile: Pair, width: int) -> sc.Schedule:
    """A thread walks down its own columns and keeps their row sums in registers, while a ring fetches ahead."""
    s = _joined(S.place("weights", "parameter"), _each("mean_", MOMENTS)).on()
    s = _strips(s, rows, tile, (tile[0], width), blocks="n", terms="k").unroll("k")
    s = _staged(s.pipeline("step", 3), "first second", "shared", at="step", copy="bulk")
    s = _staged(s, "first second", at="step")
    for name in _each("rows_", MOMENTS).split():
        s = _private(s, name, "step").unroll("k")
    return s


def guided_fused(tile: Pair, part: Pair, run: int) -> sc.Schedule:
    """One kernel for both rounds of means."""
    s = _joined(S, "mean_a mean_b mean_square mean_product").on()
    s = _tiled(s, tile, part).slide("y", "k", into="row")
    s = _staged(s, "rows_a rows_b", at="row")
    s = _staged(s, "guide source", "shared", copy="bulk")
    for name in "ba":
        s = _across(s, f"rows_{name}", name, y=1, x=run)
    s = _shared(s, "b", "a mean_guide mean_source", y=2, x=4)
    means = {"a": "rows_square rows_product", "mean_guide": "rows_guide", "mean_source": "rows_source"}
    for func, reads in means.items():
        s = _staged(_shared(s, func, "", y=part[0], x=part[1]).slide("y", "k", into="row"), reads, at="row")
    for name, reads in {"square": "guide", "product": "guide source", "guide": "guide", "source": "source"}.items():
        s = _across(s, f"rows_{name}", reads, y=1, x=run)
    return s


def _level(s: sc.Schedule, func: str, tile: Pair, part: Pair, channels: int = 1) -> sc.Schedule:
    """A level of a pyramid in a kernel of its own."""
    s = s.on(func).compute_root().tile(c=channels, y=tile[0], x=tile[1])
    return _part(s, c=channels, y=part[0], x=part[1])


def interpolation(stored: tuple[int, ...], tile: Pair, part: Pair) -> sc.Schedule:
    """Small kernels that read through the cache. On the way up, only the `stored` levels get one."""
    s = _part(S.tile(rgb=3, y=tile[0], x=tile[1]), rgb=3, y=part[0], x=part[1]).stage("image", "registers")
    s = _level(s, "down1", (8, 64), (1, 2), 4).stage("image", "shared", copy="bulk").stage("image", "registers")
    for level in range(2, 7):
        s = _level(s, f"down{level}", (8, 32), (2 if level == 2 else 1, 1))
    for level in range(1, 7):
        name = f"filled{level}"
        s = _level(s, name, (8, 32), (1, 1), 4) if level in stored else s.on(name).compute_at("shared")
    return s


def blend(stored: tuple[int, ...], tile: Pair, part: Pair) -> sc.Schedule:
    """Each halving is one pass through registers. On the way up, only the `stored` levels get a kernel."""
    s = _staged(_part(S.tile(c=3, y=tile[0], x=tile[1]), c=3, y=part[0], x=part[1]), "left right mask")
    s = _staged(s, "left1 right1 blend1" if 1 in stored else "left1 right1", "shared", copy="async")
    s = _staged(s, "left1 right1 blend1")
    for name in ("left", "right", "mask"):
        for level, source in enumerate((name, f"{name}1"), 1):
            s = _level(s, f"{name}{level}", (16, 64), (4, 2)).stage(source, "shared", copy="async")
            s = s.stage(source, "registers")
        s = _level(_level(s, f"{name}3", (8, 32), (1, 1)), f"{name}4", (8, 32), (1, 1))
    for level in (1, 2, 3):
        name = f"blend{level}"
        s = _level(s, name, (16, 64), (2, 2)) if level in stored else s.on(name).compute_at("shared")
    return s


def unsharp(tile: Pair, rows: int) -> sc.Schedule:
    """The ratio is shared, so that the last phase can run along the interleaved colours and its stores coalesce."""
    s = S.split("y", tile[0], outer="y_block").split("y", rows, outer="y_thread").split("x", tile[1], outer="x_block")
    s = s.fuse("x", "c", into="run").split("run", 4, outer="x_thread").blocks("y_block", "x_block")
    s = s.threads("y_thread", "x_thread").unroll("y").vectorize("run").stage("image", "shared", copy="async")
    s = _shared(_inlined(_shared(s, "ratio", "blur_x", y=4, x=4), "sharp blur"), "blur_x", "gray", y=3, x=4)
    return _shared(s, "gray", "image", y=3, x=4)


def bilateral(tile: Pair, part: Pair) -> sc.Schedule:
    """A thread takes a row of the window at a time from registers."""
    s = S.tile(y=tile[0], x=tile[1], c=3).per_thread(y=part[0], x=part[1], c=3).reorder("ky", "y", "kx", "x", "c")
    s = s.unroll("ky", "kx").fuse("x", "c", into="run").vectorize("run")
    s = s.stage("image", "shared", copy="bulk").on("distance").compute_at("registers", at="ky").unroll("c")
    s = s.on("colour").compute_at("shared", at="c_block").per_thread(y=3, x=4, c=3).fuse("x", "c", into="run")
    return _joined(s.vectorize("run").stage("image", "registers"), "norm total")


def harris(tile: Pair, part: Pair) -> sc.Schedule:
    """The gradients fill as many threads as the response does."""
    s = _tiled(S, tile, part).stage("image", "shared", copy="bulk")
    return _shared(_shared(_staged(s, "Ix Iy"), "Ix", "image", y=part[0], x=4), "Iy", "image", y=part[0], x=4)


def canny(tile: Pair, rows: int) -> sc.Schedule:
    """Only the blur and the magnitude are shared: the gradients are cheaper to compute twice than to store."""
    s = _staged(_tiled(S, tile, (rows, 4)).stage("image", "shared", copy="bulk"), "magnitude blur")
    return _shared(_shared(s, "magnitude", "blur", y=rows, x=4), "blur", "image", y=rows, x=4)


def flow(tile: Pair, part: Pair) -> sc.Schedule:
    """All five sums in one nest, which reads each row of the three derivatives once."""
    s = _tiled(S, tile, part).slide("y", "ky", into="row").unroll("kx")
    s = _staged(_staged(s, "before after", "shared", copy="bulk"), "Ix Iy It", at="row")
    for func, reads in {"Ix": "before", "Iy": "before", "It": "before after"}.items():
        s = _shared(s, func, reads, y=4, x=4)
    return _joined(s, "Ix_Ix Iy_Iy Ix_Iy Ix_It Iy_It")


def octave(stored: int, tile: Pair, part: Pair) -> sc.Schedule:
    """Each of the first `stored` blurs is a kernel, and the rest share one with the bands."""
    s = _tiled(S, tile, part).stage(f"blur{stored - 1}", "shared", copy="bulk")
    s = _staged(s, "blur0 blur1 blur2 rows3")
    links = ("rows3", "blur2", "rows2", "blur1", "rows1", "blur0")[: 8 - 2 * stored]
    for func, reads in pairwise(links):
        s = _shared(s, func, reads, y=6, x=4)
    for level, source in enumerate(("image", "blur0", "blur1")[:stored]):
        s = _tiled(s.on(f"blur{level}").compute_root(), (54, 128), (9, 4)).stage(source, "shared", copy="bulk")
        s = _shared(s.stage(f"rows{level}", "registers"), f"rows{level}", source, y=8, x=4)
    return s


def top_hat(tile: Pair, part: Pair, run: Pair) -> sc.Schedule:
    """All four passes in one kernel."""
    s = _tiled(S, tile, part).slide("y", "k", into="row").stage("image", "shared", copy="bulk")
    s = _across(s.stage("dilate_x", "registers", at="row"), "dilate_x", "eroded", y=run[0], x=run[1])
    s = _shared(s, "eroded", "", y=part[0], x=part[1]).slide("y", "k", into="row")
    s = _across(s.stage("erode_x", "registers", at="row"), "erode_x", "image", y=run[0], x=run[1])
    return _joined(s, "opened")


def matching(tile: Pair, part: Pair, run: int, batch: int) -> sc.Schedule:
    """A batch of disparities between two barriers. Only the sums along x go through shared memory."""
    s = _tiled(S, tile, part).split("d", batch, outer="batch").unroll("batch", by=1).unroll("d")
    s = _staged(s, "left right", "shared", copy="bulk")
    s = s.on("cost").compute_at("registers", at="d").slide("y", "k", into="row").stage("rows", "registers", at="row")
    s = _shared(s, "rows", "left right", "batch", d=batch, x=run).unroll("k")
    return _joined(s.on("difference").compute_at("registers"), "best")


def phases(periods: int, part: int) -> sc.Schedule:
    """A thread keeps the weights of one phase in registers, for many periods."""
    s = S.split("n", 160, inner="phase").tile(n=periods, phase=160).per_thread(n=part).unroll("k")
    return s.stage("audio", "shared", copy="bulk").stage("weights", "registers")


def cascade(outputs: int, parts: tuple[int, int, int]) -> sc.Schedule:
    """Three phases of about as many threads each."""
    s = S.place("first_weights", "parameter").place("second_weights", "parameter").place("third_weights", "parameter")
    s = _part(s.tile(n=outputs), n=parts[2]).unroll("k").stage("audio", "shared", copy="bulk")
    s = _shared(s.stage("halved1", "registers"), "halved1", "halved0", n=parts[1]).unroll("k")
    return _shared(s, "halved0", "audio", n=parts[0]).unroll("k")


# Each is the fastest of 4 to 8 candidates.
SCHEDULES = {
    "non-local means": means_by_row((26, 56), (1, 4), (13, 2)),
    "pyramid interpolation": interpolation((3,), (16, 64), (2, 2)),
    "stencil chain": chain(["image", *(f"stage{n}" for n in range(16))], (3, 3, 3, 3, 2, 2), (56, 120), (8, 4)),
    "unsharp mask": unsharp((32, 64), 8),
    "camera pipe": camera_quads((32, 32), 2),
    "bilateral filter": bilateral((16, 64), (1, 4)),
    "guided filter": guided_fused((32, 48), (8, 1), 8),
    "Laplacian blend": blend((1, 2), (16, 64), (2, 2)),
    "Harris": harris((14, 124), (2, 4)),
    "Canny": canny((28, 56), 4),
    "Lucas-Kanade": flow((28, 64), (2, 4)),
    "difference of Gaussians": octave(2, (48, 64), (6, 2)),
    "top-hat": top_hat((64, 48), (16, 1), (3, 8)),
    "block matching": matching((60, 48), (10, 1), 12, 4),
    "SSIM": ssim_columns(272, (4, 128), 2),
    "Gray-Scott": reaction_tiles((28, 56), (4, 4), (3,)),
    "wave step": wave_boxes((12, 12, 32), (4, 1)),
    "Perona-Malik": chain(["image", *(f"image{n}" for n in range(1, 6))], (1,) * 5, (32, 32), (8, 1)),
    "polyphase resampling": phases(32, 32),
    "decimating cascade": cascade(384, (14, 14, 6)),
}
