"""Lesson 12: from a plain layer to a tuned one on tensor cores.

A layer is a matrix product in disguise: pixels are its rows, filters its columns, and channels its terms. The
algorithm below never changes. Each schedule removes the cost that is largest in the one before.
"""

import schedconv as sc
from schedconv import library

H, W = sc.sizes("H W")
image, weights = sc.Input("image", (H, W, 32), "float16"), sc.Input("weights", (32, 3, 3, 32), "float16")
bias = sc.Input("bias", (32,), "float32")
layer = library.conv_layer(
    image, weights, bias, padding=1, layout="HWC", then=lambda total: sc.cast(library.relu(total), "float16")
)

tile = sc.Schedule().tile(y=8, x=16, f=32)
plain = tile.per_thread(x=4, f=4).stage(image, "shared").stage(weights, "shared", order=(1, 2, 3, 0))

# One warp multiplies 16 pixels by 32 filters, 16 channels at a time. Its threads fetch their elements one by one.
one_warp = tile.tensorize(("y", "x"), "f", "c", rows=16).threads("y_part")

# Four warps take 64 pixels from shared memory, where each of the nine taps is only another start in one tile.
staged = tile.tensorize(("y", "x"), "f", "c").stage(image, "shared").stage(weights, "shared")


def packed(schedule: sc.Schedule, per: str | None = None) -> sc.Schedule:
    """The copy engine fills the tiles, borders too. `bind` packs the filters so that a thread stores 16 bytes."""
    schedule = schedule.tensorize(("y", "x"), "f", "c").stage(weights, "global").stage(weights, "shared", copy="bulk")
    return schedule.stage(image, "shared", per=per, copy="bulk").stage(bias, "registers")


# The filters are copied once, and two teams each fetch their next tile while they multiply this one.
tuned = packed(tile.persist(teams=2), per="team").pipeline("turn", 2)

SCHEDULES = {"plain": plain, "one warp": one_warp, "staged": staged, "packed": packed(tile), "tuned": tuned}
comparison = sc.compare(layer, SCHEDULES, H=1080, W=1920)
print(comparison)
for row in comparison.rows:
    print(f"\n{row.name}:", *(row.report.warnings if row.report else [row.problem]) or ["no warnings"], sep="\n  ")
assert all(row.right for row in comparison.rows)
print(f"\n{sc.compile(layer, tuned).loops}")
