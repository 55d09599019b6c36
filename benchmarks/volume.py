"""Filters a Zarr volume many times a worker's memory limit into another, and samples the workers' resident memory.

Spilling to disk is off, so a worker that passes its limit is ended, and the run fails.
"""

import argparse
import contextlib
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import zarr
from distributed import Client, LocalCluster
from scipy import ndimage

import schedconv as sc
from schedconv import library
from schedconv.runtime.cuda.device import present_card, why_no_gpu

TAPS = np.float32([1, 4, 6, 4, 1])  # on small whole numbers, so that results are exact
ROOM = 120  # chunks allowed beyond what an idle worker holds; 80 is too few on a busy machine
PARTS = 10
MB = 1e6


@contextlib.contextmanager
def cluster(workers: int, threads: int, limit: int | None, folder: Path) -> Iterator[Client]:
    settings = {f"distributed.worker.memory.{step}": False for step in ("target", "spill", "pause")}
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": quiet, "silence_logs": logging.ERROR}
    with (
        dask.config.set(settings | {"temporary-directory": str(folder)}),
        LocalCluster(n_workers=workers, threads_per_worker=threads, memory_limit=limit, **options) as local,
        Client(local) as client,
    ):
        yield client


def new_volume(path: Path, shape: Sequence[int], chunk: Sequence[int]) -> zarr.Array:
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle", typesize=4)
    return zarr.create_array(path, shape=tuple(shape), chunks=tuple(chunk), dtype="float32", compressors=codec)


def noise(path: Path, shape: Sequence[int], chunk: Sequence[int]) -> zarr.Array:
    volume = new_volume(path, shape, chunk)
    elements = da.random.default_rng(0).integers(0, 16, volume.shape, dtype=np.uint8, chunks=volume.chunks)
    da.store(elements.astype("float32"), volume, lock=False)
    return volume


def sampled(client: Client, work: Callable[[], object]) -> np.ndarray:
    """The time, the bytes of all chunks held, and each worker's resident bytes, about 50 times a second."""
    workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
    samples = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            held = sum(worker.nbytes for worker in list(client.cluster.scheduler.workers.values()))
            try:
                samples.append((time.perf_counter(), held, *(worker.memory_info().rss for worker in workers)))
            except psutil.NoSuchProcess:
                client.close()
                raise SystemExit(
                    "a worker was ended, as one that passes its limit is; raise --limit, or lower --across"
                ) from None
            time.sleep(0.02)
        running.result()
    return np.array(samples)


def filtered(
    client: Client, kernel: sc.Kernel, folder: Path, shape: Sequence[int], chunk: Sequence[int]
) -> tuple[zarr.Array, zarr.Array, np.ndarray]:
    source, target = noise(folder / "in.zarr", shape, chunk), new_volume(folder / "out.zarr", shape, chunk)
    result = kernel(volume=da.from_zarr(source))
    return source, target, sampled(client, lambda: da.store(result, target, lock=False, scheduler=client))


def check(source: zarr.Array, target: zarr.Array) -> int:
    """Boxes at two corners of the volume, and at corners where chunks meet all the way along it."""
    shape, chunk, reach = np.array(source.shape), np.array(source.chunks), len(TAPS) // 2
    centres = [chunk * np.round(shape // chunk * share).astype(int) for share in np.linspace(0, 1, 7)]
    for centre in centres:
        low, high = np.maximum(centre - 20, 0), np.minimum(centre + 20, shape)
        start = np.maximum(low - reach, 0)
        want = source[tuple(map(slice, start.tolist(), np.minimum(high + reach, shape).tolist()))]
        for axis in range(3):
            want = ndimage.correlate1d(want, TAPS, axis)
        got = target[tuple(map(slice, low.tolist(), high.tolist()))]
        np.testing.assert_array_equal(got, want[tuple(map(slice, low - start, high - start))])
    return len(centres)


def main() -> None:
    gpu = why_no_gpu() is None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4 if gpu else 2)
    parser.add_argument("--threads", type=int, default=2 if gpu else 1, help="of each worker")
    parser.add_argument("--chunk", type=int, nargs=3, default=(32, 128, 128))
    parser.add_argument("--across", type=int, default=3 if gpu else 2, help="chunks along each side of a plane")
    parser.add_argument("--limit", type=float, help=f"of a worker, in MB; by default its base and {ROOM} chunks")
    parser.add_argument("--times", type=float, default=10, help="the volume's size, in limits")
    parser.add_argument("--folder", help="where to make the temporary folder")
    options = parser.parse_args()
    chunk, chunk_bytes = options.chunk, 4 * math.prod(options.chunk)

    blur = library.separable(sc.Input("volume", sc.sizes("D H W"), "float32"), sc.Input("taps", TAPS.shape, "float32"))
    kernel = sc.compile(blur).bind(taps=TAPS)
    card = gpu and present_card()
    print(f"{card.name if card else kernel.device}, Dask {dask.__version__}, Zarr {zarr.__version__}")

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        if options.limit is None:
            with cluster(1, options.threads, None, folder) as client:
                base = filtered(client, kernel, folder / "small", (64, 64, 64), (32, 64, 64))[2][:, 2].max()
            print(f"a worker that has filtered 1 MB holds {base / MB:.0f} MB")
        limit = int(base + ROOM * chunk_bytes if options.limit is None else options.limit * MB)
        deep = math.ceil(options.times * limit / (chunk_bytes * options.across**2))
        shape = (deep * chunk[0], options.across * chunk[1], options.across * chunk[2])
        size = 4 * math.prod(shape)
        print(f"{options.workers} workers of {options.threads} thread(s), each limited to {limit / MB:.0f} MB")
        print(f"float32 {shape} in chunks of {tuple(chunk)}: {size / MB:.0f} MB, {size / limit:.1f} limits", flush=True)
        with cluster(options.workers, options.threads, limit, folder) as client:
            source, target, samples = filtered(client, kernel, folder, shape, chunk)
        times, held, resident = samples[:, 0] - samples[0, 0], samples[:, 1], samples[:, 2:]
        print("\n| part of the run | largest worker (MB) | of the limit | all workers (MB) | their chunks (MB) |")
        print("|---|---|---|---|---|")
        parts = np.minimum(times * PARTS // times[-1], PARTS - 1)
        for part in np.unique(parts):
            peak, total, data = (values[parts == part].max() / MB for values in (resident, resident.sum(axis=1), held))
            print(f"| {part + 1:.0f} of {PARTS} | {peak:.0f} | {peak * MB / limit:.0%} | {total:.0f} | {data:.0f} |")
        print(f"\nfiltered in {times[-1]:.1f} s, {size / MB / times[-1]:.0f} MB/s", end="; ")
        print(f"{check(source, target)} boxes equal SciPy's")


if __name__ == "__main__":
    main()
