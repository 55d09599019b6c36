"""Times whole models under our backend of `torch.compile` beside Inductor. Each result is checked against float32.

--inference NAME...   float16, at batch 1 and 64 (16 for our own three), with frozen and with live weights
--training NAME...    a step forward and back under bfloat16 autocast, at batch 64
--start NAME          the seconds to a first result in a new process, from cold caches and from warm ones

Both sides have their channels last and run in a CUDA graph, and cuDNN is autotuned. Workers compile side by side, and
take turns to tune and to time.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import architectures
import torch
import torch.nn.functional as F
from torch import Tensor

SIDES = ("schedconv", "inductor")
TRACING = "aot_eager"  # the backend that only traces, as all must
MOST_ERROR = 3  # times that of eager PyTorch in the same types, or else this:
SMALL_ERROR = 3e-3
FOLDED_ERROR = 1e-2  # or, frozen, this: a norm's scale rounds the weights anew, alike for all the pixels of a mean
STEPS, SAMPLES = 20, 15
Row = tuple[str, dict[str, float]]  # the kind of weights, and the figures
FIRST_CALL = """
import sys, time, architectures, torch
model = architectures.make(sys.argv[1]).eval().half().cuda().to(memory_format=torch.channels_last)
images = torch.randn(1, 3, 224, 224).half().cuda().to(memory_format=torch.channels_last)
start = time.perf_counter()
with torch.no_grad():
    torch.compile(model, backend=sys.argv[2])(images).sum().item()
print(time.perf_counter() - start)
"""
turn: Any = None  # a lock on the GPU, which a worker holds but while it compiles


def off_turn(owner: Any, name: str) -> None:
    function = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        if off_turn.active:
            return function(*arguments, **options)
        torch.cuda.synchronize()
        off_turn.active = True
        turn.release()
        try:
            return function(*arguments, **options)
        finally:
            turn.acquire()
            off_turn.active = False

    setattr(owner, name, call)


def warm_up() -> None:
    import torch._dynamo.convert_frame
    import torch._inductor.compile_fx

    from schedconv.frontends.torch.backend.segment import Segment

    off_turn.active = False
    off_turn(torch._dynamo.convert_frame, "_compile")
    off_turn(torch._inductor.compile_fx, "fx_codegen_and_compile")
    off_turn(Segment, "__init__")
    off_turn(Segment, "_prepared")
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.cache_size_limit = 64
    torch.set_num_threads(1)
    image = torch.ones(8, 8, 8, 8, dtype=torch.float16, device="cuda").to(memory_format=torch.channels_last)
    F.conv2d(image @ image, image).sum().item()


def compiled(model: torch.nn.Module, side: str, freeze: bool = False) -> Callable[..., Tensor]:
    torch.compiler.reset()
    torch._inductor.config.freezing = freeze and side == "inductor"
    options = {"strict": True, "freeze": freeze} if side == "schedconv" else None
    return torch.compile(model, backend=side, options=options, fullgraph=True, dynamic=False)


def in_a_graph(call: Callable[[], Any]) -> tuple[float, Any]:
    """Its time, and what the replays gave. The least sample counts, since workers that compile use the card too."""
    from schedconv.runtime.cuda.timing import gpu_microseconds

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        call()
        stream.synchronize()
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        result = call()
        graph.capture_end()
    return min(gpu_microseconds(graph.replay, samples=1, calls=2) for _ in range(SAMPLES)), result


def error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


def inference(name: str, batch: int, sides: list[str]) -> Iterator[Row]:
    torch.set_grad_enabled(False)
    side = architectures.side_of(name)
    images = torch.randn(max(batch, 8), 3, side, side, device="cuda")
    model, images = architectures.settled(architectures.make(name).cuda(), images[:8]).half(), images[:batch].half()
    # In planes, or cuDNN would remember its untuned choices.
    want = copy.deepcopy(model).float()(images.float())
    allowed = max(MOST_ERROR * error(model(images), want), SMALL_ERROR)
    model, images = (each.to(memory_format=torch.channels_last) for each in (model, images))
    torch.backends.cudnn.benchmark = True
    for weights in ("frozen", "live"):
        row, most = {}, max(allowed, FOLDED_ERROR * (weights == "frozen"))
        for side in sides:
            with turn:
                row[side], got = in_a_graph(partial(compiled(model, side, weights == "frozen"), images))
                off = error(got, want)
            assert off <= most, f"{side} is off by {off}, and {most} is allowed"
            row[f"{side} error %"] = 100 * off
        yield weights, row


def training(name: str, batch: int, sides: list[str]) -> Iterator[Row]:
    start, row = architectures.make(name), {}
    with turn:
        torch.backends.cudnn.benchmark = "inductor" in sides
        images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
        labels, curves = torch.randint(1000, (batch,), device="cuda"), {}
        for side in ("eager", *sides):
            model = copy.deepcopy(start).cuda().to(memory_format=torch.channels_last)
            call = model if side == "eager" else compiled(model, side)

            def step(model: torch.nn.Module = model, call: Any = call) -> Tensor:
                model.zero_grad()
                with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                    loss = F.cross_entropy(call(images), labels)
                loss.backward()
                return loss.detach()

            torch.manual_seed(1)
            optimizer, curves[side] = torch.optim.SGD(model.parameters(), 0.01), []
            for _ in range(STEPS):
                curves[side].append(step().item())
                optimizer.step()
            if side != "eager":
                torch.cuda.reset_peak_memory_stats()
                step()
                row[f"{side} MB"] = torch.cuda.max_memory_allocated() / 1e6
                row[f"{side} drift"] = max(abs(a - b) for a, b in zip(curves[side], curves["eager"]))
                row[side], _ = in_a_graph(step)
            del model, call, optimizer, step
            torch.compiler.reset()
    yield "training", row | {"first loss": curves["eager"][0], "last loss": curves["eager"][-1]}


def attempt(job: tuple[Any, ...]) -> list[Row] | None:
    rows = []
    try:
        warm_up()
        for kind, row in job[0](*job[1:]):
            print(*job[1:3], kind, {name: round(value, 3) for name, value in row.items()}, flush=True)
            rows.append((kind, row))
    except Exception:
        print(job, traceback.format_exc()[-1500:], flush=True)
        return None
    return rows


def start(name: str, side: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        caches = "SCHEDCONV_CACHE", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        own = {cache: f"{folder}/{cache}" for cache in caches}
        own |= {"CUDA_CACHE_DISABLE": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-c", FIRST_CALL, name, side]
        cold, warm = (float(subprocess.check_output(command, env=os.environ | own).split()[-1]) for _ in range(2))
    return f"{name} under {side}: {cold:.1f} s cold, {warm:.1f} s warm"


def main() -> None:
    global turn
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inference", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--training", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--start", metavar="NAME")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    jobs = [(training, name, 64, options.sides) for name in options.training]
    for name in options.inference:
        jobs += [(inference, name, batch, options.sides) for batch in (1, 16 if name in architectures.OWN else 64)]
    turn, results = multiprocessing.Lock(), []
    if jobs:  # each has a process, since some always wait
        with multiprocessing.get_context("fork").Pool(len(jobs), maxtasksperchild=1) as pool:
            results = pool.map(attempt, jobs, 1)
    for kind in ("frozen", "live", "training") if len(options.sides) > 1 else ():
        rows = [row for each in results for own, row in each or () if own == kind]
        if gains := [row["inductor"] / row["schedconv"] for row in rows]:
            print(f"{kind}: {statistics.geometric_mean(gains):.2f} in geometric mean, {min(gains):.2f} at least")
    if options.start:
        print(*ThreadPoolExecutor().map(partial(start, options.start), [*options.sides, TRACING]), sep="\n")
    from timing import card

    print(f"{card()}, PyTorch {torch.__version__}; microseconds")
    if not all(results):
        raise SystemExit("a case failed; its error is above")


if __name__ == "__main__":
    main()
