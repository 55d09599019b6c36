"""Sets the report's sectors and shared-memory passes beside those that Nsight Compute counts. It needs `ncu`."""

import csv
import subprocess
import sys

import cupy as cp
from timing import card

import schedconv as sc

SIDE = 1792  # of the outputs: whole tiles of 28 and of 256
METRICS = {
    ("global", "load"): "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    ("global", "store"): "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    ("shared", "load"): "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    ("shared", "store"): "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
}

image, weights = sc.Input("image", (SIDE + 4, SIDE + 4), "float32"), sc.Input("weights", (5, 5), "float32")
y, x, ky, kx = sc.axes(y=SIDE, x=SIDE, ky=5, kx=5)
blur, turned = sc.Func("blur"), sc.Func("turned")
blur[y, x] = sc.sum(image[y + ky, x + kx] * weights[ky, kx], (ky, kx))  # no border, so every block is interior
turned[y, x] = image[x, y]

square = sc.Schedule().tile(y=32, x=32)
wide = sc.Schedule().tile(y=8, x=256).place(weights, "constant").stage(image, "shared")
CASES = {
    "5x5, basic": (blur, square),
    "5x5, input tile": (
        blur,
        sc.Schedule().tile(y=28, x=28).place(weights, "constant").stage(image, "shared", block="input"),
    ),
    "5x5, output tile": (blur, square.place(weights, "constant").stage(image, "shared")),
    "5x5, 4 columns a thread": (blur, wide.per_thread(x=4).stage(image, "registers", at=ky).vectorize(x)),
    "5x5, 8 columns a thread": (blur, wide.per_thread(x=8).stage(image, "registers", at=ky).vectorize(x)),
    "transpose": (turned, square),
    "transpose, staged": (turned, square.stage(image, "shared")),
    "transpose, staged, pad=1": (turned, square.stage(image, "shared", pad=1)),
}


def launch_each() -> None:
    arrays = {tensor.name: cp.ones(tensor.shape, "float32") for tensor in (image, weights)}
    for func, schedule in CASES.values():
        sc.compile(func, schedule)(**(arrays if func is blur else {"image": arrays["image"]}))
    cp.cuda.Device().synchronize()


def counted() -> dict[tuple[int, str], float]:
    """By the number of the case, and the metric."""
    command = ["ncu", "--csv", "--clock-control=none", "--kernel-name=regex:^(blur|turned)_kernel", "--metrics"]
    printed = subprocess.check_output(
        [*command, ",".join(METRICS.values()), sys.executable, __file__, "launch"], text=True
    )
    rows = csv.DictReader(line for line in printed.splitlines() if line.startswith('"'))
    return {(int(row["ID"]), row["Metric Name"]): float(row["Metric Value"].replace(",", "")) for row in rows}


def main() -> None:
    measured = counted()
    print(f"{card()}: for one block, the report's count / Nsight Compute's\n")
    print("| kernel | sectors loaded | sectors stored | shared passes, loads | shared passes, stores |")
    print("|---" * 5 + "|")
    for n, (name, (func, schedule)) in enumerate(CASES.items()):
        report, elements = sc.compile(func, schedule).report(), []
        for kind, metric in METRICS.items():
            ours = sum(access.transactions for access in report.accesses if (access.memory, access.action) == kind)
            elements.append(f"{ours:,} / {measured[n, metric] / report.blocks:,.0f}")
        print(f"| {name} | {' | '.join(elements)} |")


if __name__ == "__main__":
    launch_each() if sys.argv[1:] else main()
