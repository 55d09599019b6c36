"""Times whole models under our backend of `torch.compile` beside Inductor. Each result is checked against float32.

compiled.py inference NAME...   float16, at batch 1 and 64 (16 for our own three), with live and with frozen weights
compiled.py training NAME...    a step forward and back under bfloat16 autocast, at batch 64

Both sides have their channels last and run in a CUDA graph, and cuDNN is autotuned. Workers compile side by side, and
take turns on the GPU.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable
from typing import Any

import architectures
import torch
import torch.nn.functional as F
from torch import Tensor

SIDES = ("schedconv", "inductor")
MOST_ERROR = 3  # times that of eager PyTorch in the same types, or else this:
SMALL_ERROR = 3e-3
STEPS = 20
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
    """Its time, and what the replays gave."""
    from schedconv.runtime.cuda.timing import gpu_microseconds

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        call()
        stream.synchronize()
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        result = call()
        graph.capture_end()
    return gpu_microseconds(graph.replay, samples=7, calls=4), result


def error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


def inference(name: str, batch: int, weights: str, sides: list[str]) -> dict[str, float]:
    model, side = architectures.make(name), architectures.side_of(name)
    with turn, torch.no_grad():
        images = torch.randn(max(batch, 8), 3, side, side, device="cuda").to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = False
        model = architectures.settled(model.cuda().to(memory_format=torch.channels_last), images[:8]).half()
        images = images[:batch].half()
        want = copy.deepcopy(model).float()(images.float())
        torch.backends.cudnn.benchmark = "inductor" in sides
        allowed, row = max(MOST_ERROR * error(model(images), want), SMALL_ERROR), {}
        for side in sides:
            call = compiled(model, side, weights == "frozen")
            row[side], got = in_a_graph(lambda: call(images))  # noqa: B023
            assert (off := error(got, want)) <= allowed, f"{side} is off by {off}, and {allowed} is allowed"
        return row


def training(name: str, batch: int, weights: str, sides: list[str]) -> dict[str, float]:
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
        return row | {"first loss": curves["eager"][0], "last loss": curves["eager"][-1]}


def attempt(job: tuple[Any, ...]) -> dict[str, float] | None:
    try:
        row = globals()[job[0]](*job[1:])
    except Exception:
        print(job, traceback.format_exc()[-1500:], flush=True)
        return None
    finally:
        torch.cuda.empty_cache()
    print(*job[1:4], {name: round(value, 2) for name, value in row.items()}, flush=True)
    return row


def main() -> None:
    global turn
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("inference", "training"))
    parser.add_argument("names", nargs="+")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    cases = (
        [(1, "frozen"), (64, "frozen"), (1, "live"), (64, "live")] if options.part == "inference" else [(64, "live")]
    )
    jobs = [
        (options.part, name, min(batch, 16) if name in architectures.OWN else batch, weights, options.sides)
        for name in options.names
        for batch, weights in cases
    ]
    turn = multiprocessing.Lock()
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), len(jobs)), warm_up) as pool:
        rows = pool.map(attempt, jobs, 1)
    for weights in ("frozen", "live") if len(options.sides) > 1 else ():
        if gains := [row["inductor"] / row["schedconv"] for job, row in zip(jobs, rows) if row and job[3] == weights]:
            print(f"{weights}: {statistics.geometric_mean(gains):.2f} in geometric mean, {min(gains):.2f} at least")
    from timing import card

    print(f"{card()}, PyTorch {torch.__version__}; microseconds")
    if not all(rows):
        raise SystemExit("a case failed; its error is above")


if __name__ == "__main__":
    main()
