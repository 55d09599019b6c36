"""Times filters and fused pipelines, one kernel each, beside the card's ceilings and cupyx, which checks them."""

from functools import partial

import cupy as cp
from cupyx.scipy import ndimage
from pipeline_workloads import CORNER_BIAS, SHARPNESS, WORKLOADS, Workload
from timing import card, copy_microseconds, extra_bytes

import schedconv as sc
from schedconv.runtime.cuda.timing import gpu_microseconds, multiply_adds_a_microsecond


def separable(image: cp.ndarray, weights: cp.ndarray) -> cp.ndarray:
    return ndimage.correlate1d(ndimage.correlate1d(image, weights, 1), weights, 0)


def unsharp_mask(image: cp.ndarray, weights: cp.ndarray) -> cp.ndarray:
    return image + SHARPNESS * (image - separable(image, weights))


def harris(image: cp.ndarray) -> cp.ndarray:
    gx, gy, window = ndimage.sobel(image, 1), ndimage.sobel(image, 0), cp.ones((3, 3), "float32")
    xx, xy, yy = (ndimage.correlate(a * b, window) for a, b in ((gx, gx), (gx, gy), (gy, gy)))
    return xx * yy - xy * xy - CORNER_BIAS * (xx + yy) ** 2


def dense(image: cp.ndarray, weights: cp.ndarray) -> cp.ndarray:
    return ndimage.correlate(image, weights[..., None] if weights.ndim < image.ndim else weights)


PEERS = {"blur": separable, "sharp": unsharp_mask, "corners": harris, "correlation": dense}


def row(work: Workload, rate: float) -> list[str]:
    random = cp.random.default_rng(0)
    inputs = {"image": (random.random(work.shape, "float32") * 255).astype(work.dtype)}
    if work.taps:
        weights = random.random(work.taps, "float32")
        inputs["weights"] = weights / weights.sum()
    on_host = {name: array.get() for name, array in inputs.items() if name == "weights"}
    kernel = partial(sc.compile(work.func, work.schedule), **inputs | on_host)
    peer = partial(PEERS[work.func.name], **inputs)

    got, want = kernel(), peer().astype("float32")
    allowed = 1 if work.dtype == "uint8" else 1e-5 * cp.abs(want).max()  # cupyx truncates where we round
    assert cp.abs(got - want).max() <= allowed, f"{work.func.name} is wrong"
    ours, theirs = gpu_microseconds(partial(kernel, out=got)), gpu_microseconds(peer, samples=3, calls=1)
    limit = max(copy_microseconds(got), got.size * work.multiply_adds / rate)
    elements = [f"{limit:,.0f}", f"{ours:,.0f}", f"{ours / limit:.2f}", f"{theirs:,.0f}", f"{theirs / ours:.1f}"]
    return [*elements, " / ".join(f"{extra_bytes(call) / 2**20:,.0f}" for call in (kernel, peer))]


def main() -> None:
    rate = multiply_adds_a_microsecond()
    print(f"{card()}: peak {2 * rate / 1e6:.1f} TFLOP/s\n")
    print("| work | limit | schedconv | over the limit | cupyx | speed-up | MiB beyond the output, ours / cupyx |")
    print("|---" * 7 + "|")
    for name, work in WORKLOADS.items():
        print(f"| {name} | {' | '.join(row(work, rate))} |", flush=True)


if __name__ == "__main__":
    main()
