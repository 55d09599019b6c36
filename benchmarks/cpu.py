"""Times work with no schedule on the CPU, beside its peers. Each result is checked.

cpu.py [filters] [integers] [pipelines] [layers] [networks] [overheads] [--threads N]

It needs opencv-python-headless, torch and onnxruntime. Halide is timed too if it is installed. A time is the least of
many calls, with the contenders taking turns, in milliseconds.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import cpu_pipelines
import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from network_workloads import WORKLOADS
from scipy import ndimage

import schedconv as sc
from schedconv import library

Times = dict[str, float]
RANDOM = np.random.default_rng(0)
SHAPES = (2048, 2048), (2047, 2049), (480, 641)
# name: side, channels, filters, taps, stride, groups
LAYERS = {
    "3x3, 64 channels, 56 x 56": (56, 64, 64, 3, 1, 1),
    "3x3, 128 channels, 28 x 28": (28, 128, 128, 3, 1, 1),
    "3x3, 256 channels, 14 x 14": (14, 256, 256, 3, 1, 1),
    "3x3, 512 channels, 7 x 7": (7, 512, 512, 3, 1, 1),
    "3x3 by 2, 128 channels, 56 x 56": (56, 128, 128, 3, 2, 1),
    "1x1, 256 to 64, 56 x 56": (56, 256, 64, 1, 1, 1),
    "1x1, 256 to 1024, 14 x 14": (14, 256, 1024, 1, 1, 1),
    "1x1, 24 to 144, 56 x 56": (56, 24, 144, 1, 1, 1),
    "7x7 by 2, 3 to 64, 224 x 224": (224, 3, 64, 7, 2, 1),
    "5x5, 96 to 256, 2 groups, 27 x 27": (27, 96, 256, 5, 1, 2),
    "depthwise 3x3, 144, 56 x 56": (56, 144, 144, 3, 1, 144),
    "depthwise 5x5, 240, 28 x 28": (28, 240, 240, 5, 1, 240),
}
FIRST_CALL = """
import time, numpy as np, schedconv as sc
from schedconv import library
start, (H, W) = time.perf_counter(), sc.sizes("H W")
blur = library.correlate(sc.Input("image", (H, W), "float32"), sc.Input("weights", (5, 5), "float32"))
sc.compile(blur, device="cpu")(image=np.ones((2048, 2048), "float32"), weights=np.ones((5, 5), "float32"))
print(time.perf_counter() - start)"""


def race(calls: Mapping[str, Callable[[], object]], seconds: float = 0.6) -> Times:
    best, spent = dict.fromkeys(calls, np.inf), dict.fromkeys(calls, 0.0)
    for turn in range(1, 5):
        for name, call in calls.items():
            time.sleep(0.05 * (sc.get_threads() > 1))  # until the last one's threads have stopped spinning
            while spent[name] < seconds * turn / 4:
                start = time.perf_counter()
                call()
                took = time.perf_counter() - start
                best[name], spent[name] = min(best[name], took * 1e3), spent[name] + took
    return best


def ours(func: sc.Func, image: Any, **bound: Any) -> tuple[Callable[[], object], Any]:
    kernel = sc.compile(func, device="cpu").bind(**bound)
    return partial(kernel, image=image, out=(out := kernel(image=image))), out


def filters() -> Iterator[tuple[str, Times]]:
    for shape in SHAPES:
        a, theirs = RANDOM.random(shape, np.float32), np.empty(shape, np.float32)
        image, border = sc.Input("image", sc.sizes("H W"), "float32"), {"dst": theirs, "borderType": cv2.BORDER_REFLECT}
        for taps, dense in (3, True), (5, True), (7, True), (15, True), (9, False), (25, False):
            w = RANDOM.random((taps, taps), np.float32) if dense else cv2.getGaussianKernel(taps, 0, cv2.CV_32F).ravel()
            func = (library.correlate if dense else library.separable)(image, sc.Input("w", w.shape, "float32"))
            call, got = ours(func, a, w=w)
            opencv = (
                partial(cv2.filter2D, a, -1, w, **border) if dense else partial(cv2.sepFilter2D, a, -1, w, w, **border)
            )
            np.testing.assert_allclose(got, opencv(), rtol=1e-4)
            calls = {"schedconv": call, "OpenCV": opencv}
            if shape == SHAPES[0] and sc.get_threads() == 1:
                calls["SciPy"] = (
                    partial(ndimage.correlate, a, w, theirs) if dense else partial(_two_passes, a, w, theirs)
                )
            yield f"{f'{taps}x{taps}' if dense else f'Gaussian, {taps} taps'}, {shape[0]} x {shape[1]}", race(calls)


def _two_passes(image: Any, taps: Any, out: Any) -> None:
    ndimage.correlate1d(ndimage.correlate1d(image, taps, 1), taps, 0, out)


def integers() -> Iterator[tuple[str, Times]]:
    """Through the drop-ins, which give SciPy's own values."""
    for dtype in ("uint8", "uint16"):
        a = RANDOM.integers(0, np.iinfo(dtype).max, SHAPES[0]).astype(dtype)
        cases = {f"{n}x{n}": ("correlate", RANDOM.dirichlet(np.ones(n * n)).reshape(n, n)) for n in (3, 7)}
        cases |= {"Gaussian, sigma 3": ("gaussian_filter", 3), "maximum, 5x5": ("maximum_filter", 5)}
        for name, (function, argument) in cases.items():
            with sc.ndimage.watch(device="cpu"):
                calls = {"schedconv": sc.ndimage, "SciPy": ndimage}
                calls = {who: partial(getattr(module, function), a, argument) for who, module in calls.items()}
                assert np.abs(calls["schedconv"]().astype(int) - calls["SciPy"]()).max() <= 2
                yield f"{dtype} {name}", race(calls)


def pipelines() -> Iterator[tuple[str, Times]]:
    a = RANDOM.random(SHAPES[0], np.float32)
    for name, (algorithm, in_opencv, in_halide) in cpu_pipelines.PIPELINES.items():
        call, got = ours(algorithm(), a)
        opencv = in_opencv(a)
        want = opencv()
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
        calls = {"schedconv": call, "OpenCV": opencv}
        if importlib.util.find_spec("halide"):
            tries = {
                str(n): each for n, each in enumerate(cpu_pipelines.halide_calls(in_halide, a, sc.get_threads() > 1))
            }
            times = race(tries, 0.1)
            calls["Halide"] = tries[min(times, key=times.__getitem__)]
            np.testing.assert_allclose(calls["Halide"]()[9:-9, 9:-9], want[9:-9, 9:-9], atol=1e-4 * np.abs(want).max())
        yield name, race(calls)


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = sc.get_threads(), 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def layers() -> Iterator[tuple[str, Times]]:
    """With bias and ReLU, and weights packed ahead. Ours and oneDNN's are NHWC, and ONNX Runtime's is its own."""
    helper, ratios = onnx.helper, []
    for name, (side, channels, count, taps, stride, groups) in LAYERS.items():
        shapes = {"image": (1, side, side, channels), "w": (count, taps, taps, channels // groups), "b": (count,)}
        a, w, b = (RANDOM.standard_normal(shape, np.float32) for shape in shapes.values())
        options = {"stride": stride, "padding": taps // 2, "groups": groups, "layout": "NHWC", "then": library.relu}
        call, got = ours(
            library.conv_layer(*(sc.Input(*each, "float32") for each in shapes.items()), **options), a, w=w, b=b
        )
        x, weights = (torch.from_numpy(each).permute(0, 3, 1, 2) for each in (a, w))
        geometry = [taps // 2] * 2, [stride] * 2, [1, 1], groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, list(x.shape))
        dnn = partial(
            torch.ops.mkldnn._convolution_pointwise, x, packed, torch.from_numpy(b), *geometry, "relu", [], ""
        )
        np.testing.assert_allclose(got, dnn().permute(0, 2, 3, 1), atol=1e-3)
        conv = helper.make_node(
            "Conv", ["x", "w", "b"], ["c"], strides=[stride] * 2, pads=[taps // 2] * 4, group=groups
        )
        ends = [
            [helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, s)] for end, s in (("x", x.shape), ("y", None))
        ]
        held = [onnx.numpy_helper.from_array(*each) for each in ((weights.contiguous().numpy(), "w"), (b, "b"))]
        graph = helper.make_graph([conv, helper.make_node("Relu", ["c"], ["y"])], "layer", *ends, held)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        runtime = partial(session(model).run, None, {"x": x.contiguous().numpy()})
        times = race({"schedconv": call, "oneDNN": dnn, "ONNX Runtime": runtime})
        ratios.append(min(times["oneDNN"], times["ONNX Runtime"]) / times["schedconv"])
        yield name, times
    print(
        f"Over the faster peer: {statistics.geometric_mean(ratios):.2f} in geometric mean, at least {min(ratios):.2f}"
    )


def networks() -> Iterator[tuple[str, Times]]:
    for name, workload in WORKLOADS.items():
        model = workload.model(module := workload.module())
        net, runtime = sc.onnx.load(model, device="cpu"), session(model)
        for batch in (1, 16):
            a = (x := workload.images(batch)).numpy()
            calls = {"schedconv": partial(net, a), "PyTorch": partial(module, x)}
            calls["ONNX Runtime"] = partial(runtime.run, None, {"image": a})
            (want,) = calls["ONNX Runtime"]()
            np.testing.assert_allclose(net(a), want, atol=1e-4 * np.abs(want).max())
            yield f"{name}, batch {batch}", race(calls, 2)


def overheads() -> Iterator[tuple[str, Times]]:
    func = library.correlate(sc.Input("image", sc.sizes("H W"), "float32"), sc.Input("w", (3, 3), "float32"))
    kernel, a, w = sc.compile(func, device="cpu"), np.ones((8, 8), np.float32), np.ones((3, 3), np.float32)
    yield "1,000 calls on 8 x 8", race({"schedconv": lambda: [kernel(image=a, w=w) for _ in range(1000)]})
    with tempfile.TemporaryDirectory() as cache:
        program = f"import os; os.environ['SCHEDCONV_CACHE'] = {cache!r}{FIRST_CALL}"
        for name in ("a first call", "the same from the disk cache"):
            yield name, {"schedconv": 1e3 * float(subprocess.check_output([sys.executable, "-c", program]))}


def main() -> None:
    parts = {part.__name__: part for part in (filters, integers, pipelines, layers, networks, overheads)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--threads", type=int, default=1, help="for every contender; default: 1")
    options = parser.parse_args()
    for set_threads in (sc.set_threads, cv2.setNumThreads, torch.set_num_threads):
        set_threads(options.threads)
    for part in options.parts:
        for name, times in parts[part]():
            own = times.pop("schedconv")
            print(f"{name}: {own:.3g}", *(f"| {who} {t:.3g} ({t / own:.2f})" for who, t in times.items()), flush=True)


if __name__ == "__main__":
    main()
