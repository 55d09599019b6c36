"""Checks whole models against PyTorch by both ways in: `torch.compile` in strict mode, and ONNX.

zoo.py [NAME...]   by default all of torchvision's convolutional classifiers, and our own three

On a GPU they run in float16, and may be as far from float32 as `compiled.py` allows. With none they run in float32.
"""

import copy
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings

import architectures
import torch
from compiled import MOST_ERROR, SMALL_ERROR, error

import schedconv.onnx

BATCH = 2


def check(job: tuple[str, str]) -> bool:
    (name, way), on_gpu = job, torch.cuda.is_available()
    place, side, dtype = "cuda" if on_gpu else "cpu", architectures.side_of(name), torch.half if on_gpu else torch.float
    torch.set_num_threads(1)
    torch.compiler.reset()
    try:
        with torch.device(place):
            model, images = architectures.make(name), torch.randn(8, 3, side, side)
        model, images = architectures.settled(model, images).to(dtype), images[:BATCH].to(dtype)
        exact = copy.deepcopy(model).float()
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            want = exact(images.float())
            if way == "onnx":
                torch.onnx.export(exact, (images.float(),), path := f"{folder}/model.onnx", dynamo=False)
                got = schedconv.onnx.load(path, "float16" if on_gpu else None)(images)
            else:
                got = torch.compile(model, backend="schedconv", options={"strict": True}, fullgraph=True)(images)
            off, eager = error(got, want), error(model(images), want)
    except Exception:
        print(name, way, "FAILED", traceback.format_exc()[-700:], flush=True)
        return False
    right = off <= max(MOST_ERROR * eager, SMALL_ERROR if on_gpu else 1e-4)
    print(f"{name} {way}: {off:.1e}, eager {eager:.1e}{'' if right else ' WRONG'}", flush=True)
    return right


def main() -> None:
    warnings.simplefilter("ignore")
    names = sys.argv[1:] or [*architectures.classifiers(), *architectures.OWN]
    jobs = [(name, way) for name in names for way in ("compile", "onnx")]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        right = pool.map(check, jobs, 1)
    print(f"{sum(right)} of {len(jobs)} match")
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
