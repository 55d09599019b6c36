"""Lesson 11: let the report lead you to a good schedule.

A transpose does no arithmetic, so all its cost is in how it moves memory. Each warning names the next step.
"""

from pathlib import Path

import schedconv as sc

H, W = sc.sizes("H W")
image = sc.Input("image", (H, W), "float32")
y, x = sc.axes(y=W, x=H)
turned = sc.Func("turned")
turned[y, x] = image[x, y]

direct = sc.Schedule().tile(y=32, x=32).per_thread(y=4)  # a warp reads down a column
SCHEDULES = {
    "direct": direct,
    "staged": direct.stage(image, "shared"),  # now it does so in shared memory, where a column lies in one bank
    "padded": direct.stage(image, "shared", pad=4),  # rows of 36 elements spread a column over the banks
}

comparison = sc.compare(turned, SCHEDULES, H=8192, W=8192)
print(comparison)
for row in comparison.rows:
    print(f"\n{row.name}:", *row.report.warnings or ["no warnings"], sep="\n  ")
assert all(row.right for row in comparison.rows) and not comparison["padded"].report.warnings

kernel = sc.compile(turned, SCHEDULES["staged"])
print("\nWhat the padding changes:", kernel.diff(SCHEDULES["padded"]), sep="\n")
Path("output").mkdir(exist_ok=True)
kernel.draw(H=64, W=64).savefig("output/transpose.png")
print("Saved output/transpose.png.")
