"""Exports whose bound arrays lie in a file of their own, built and run from a C `main`."""

import subprocess

import numpy as np
import pytest
from filters import S, whole
from onnx_models import Graph, assert_close, expected, residual_network
from test_export import dense_layer, needs_nvcc, nvcc, on_cores

import schedconv as sc
import schedconv.onnx
from schedconv import library
from schedconv.codegen.c import FLAGS
from schedconv.runtime.simulator.host import find_compiler

UNREADABLE, FOREIGN, CUT_SHORT, DAMAGED, NO_MEMORY = range(1, 6)
COUNTED = "-Dmalloc=counted_malloc", "-Dfree=counted_free"
# It takes a weights file, a batch, and the bytes of the input and of the output. It exits with the status of loading.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "job.h"
#define CHECK(test) if (!(test)) return fprintf(stderr, "%s", #test), 99

static int blocks;
void* counted_malloc(size_t bytes) { return getenv("NO_MEMORY") ? NULL : (++blocks, malloc(bytes)); }
void counted_free(void* block) { blocks -= !!block, free(block); }

int main(int count, char** words) {
  job_weights* loaded = (job_weights*)words;
  const int free_file = dup(0);
  close(free_file);
  const schedconv_status status = job_load_weights(words[1], &loaded);
  if (status) {
    CHECK(!loaded && !blocks && (status == SCHEDCONV_CUDA_FAILED || dup(0) == free_file));
    job_free_weights(loaded);
    return status;
  }
  CHECK(count == 5);
  const size_t batch = atol(words[2]), in = atol(words[3]), out = atol(words[4]);
  float *input = (float*)malloc(in), *output = (float*)malloc(out);
  CHECK(fread(input, 1, in, stdin) == in);
#ifdef CUDART_VERSION
  float *there, *back;
  cudaStream_t stream;
  CHECK(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CHECK(!cudaMalloc((void**)&there, in) && !cudaMalloc((void**)&back, out));
  CHECK(!cudaMemcpyAsync(there, input, in, cudaMemcpyHostToDevice, stream));
  CHECK(job_launch(NULL, there, back, batch, stream) == cudaErrorInvalidValue);
  CHECK(!job_launch(loaded, there, back, batch, stream));
  job_free_weights(loaded);
  CHECK(!cudaMemcpy(output, back, out, cudaMemcpyDeviceToHost));
#else
  CHECK(job_launch(NULL, input, output, batch) && !job_launch(loaded, input, output, batch));
  job_free_weights(loaded);
#endif
  CHECK(!blocks && fwrite(output, 1, out, stdout) == out);
  return 0;
}"""


def built(kernel, folder):
    """The program, and its weights file."""
    source, _, weights = kernel.export(folder, "job", weights_file=True)
    (main := folder / "main.c").write_text(MAIN)
    if source.suffix == ".cu":
        nvcc(source, main, "-o", folder / "main", arch=kernel._variants.usual.target(kernel.arch))
    else:
        command = [find_compiler(), "-x", "c", *FLAGS, "-Werror", "-o"]
        subprocess.run([*command, folder / "job.o", "-c", *COUNTED, source], check=True)
        subprocess.run([*command, folder / "main", main, "-x", "none", folder / "job.o", "-lm"], check=True)
    return folder / "main", weights


def result(program, weights, array, like):
    words = [program, weights, *map(str, (len(array), array.nbytes, like.nbytes))]
    done = subprocess.run(words, input=array.tobytes(), capture_output=True)
    assert done.returncode == 0, done.stderr
    return np.frombuffer(done.stdout, like.dtype).reshape(like.shape)


def placed(device, seed=0, order=(1, 0)):
    """A kernel with an array in each memory, one that is read only repacked, and the names that the loader uses."""
    (N,) = sc.sizes("device")
    shapes = {"loaded": (3,), "upload": (5,), "FILE": (), "read_file": (70, 70), "words": (7,)}
    inputs = {name: sc.Input(name, shape, "float32") for name, shape in shapes.items()}
    (i, j, k, p), func = sc.axes(i=N, j=70, k=70, p=3), sc.Func("job_weights")
    small = sc.sum(inputs["loaded"][p] * inputs["upload"][p + 2] + inputs["words"][2 * p], p) * inputs["FILE"]
    func[i, j] = sc.sum(sc.Input("rows", (N, 70), "float32")[i, k] * inputs["read_file"][j, k], k) + small
    schedule = S.place("loaded", "parameter").place("upload", "constant").stage("read_file", "global", order=order)
    values = {name: whole(shape, seed=seed + n) + (not shape) * 9 for n, (name, shape) in enumerate(shapes.items())}
    rows = whole((4, 70))
    return sc.compile(func, schedule, device=device).bind(**values), rows, sc.reference(func, rows=rows, **values)


RUNS = [pytest.param("cpu", marks=[pytest.mark.cpu, pytest.mark.host])]
RUNS += [pytest.param("cuda", marks=[pytest.mark.gpu, needs_nvcc])]


@pytest.mark.parametrize("device", RUNS)
def test_a_network_gives_what_onnx_runtime_does(device, tmp_path):
    graph, dtype = residual_network(3), "float16" if device == "cuda" else None
    files = built(schedconv.onnx.load(model := graph.model(), dtype, device=device).kernel, tmp_path)
    for images in (graph.arrays[0], graph.arrays[0][:1]):
        (want,) = expected(model, images)
        assert_close(result(*files, images, want), [want], 1e-2 if dtype else 1e-4)


@pytest.mark.parametrize("device", [RUNS[1], pytest.param("simulator", marks=needs_nvcc)])
def test_the_parts_of_a_concatenation_lie_in_it(device, tmp_path):
    g = Graph(20)
    wide = g.Conv(g.input(2, 32, 12, 12, open_batch=True), g.filters(64, 32, 1, 1))
    g.Conv(g.Concat(g.Conv(wide, g.filters(64, 64, 3, 3), pads=[1] * 4), wide, axis=1), g.filters(16, 128, 1, 1))
    files = built(schedconv.onnx.load(model := g.model(), "float16", device=device).kernel, tmp_path)
    assert ", from column 64." in (tmp_path / "job.cu").read_text()
    if device == "cuda":
        (want,) = expected(model, *g.arrays)
        assert_close(result(*files, *g.arrays, want), [want], 1e-2)


@pytest.mark.parametrize("device", RUNS)
def test_other_values_need_no_new_build_and_another_layout_does(device, tmp_path):
    kernel, rows, want = placed(device)
    program, weights = built(kernel, tmp_path)
    np.testing.assert_array_equal(result(program, weights, rows, want), want)
    retrained, rows, want = placed(device, seed=10)
    source, _, weights = retrained.export(tmp_path / "again", "job", weights_file=True)
    assert source.read_text() == (tmp_path / source.name).read_text()
    np.testing.assert_array_equal(result(program, weights, rows, want), want)
    weights = placed(device, order=(0, 1))[0].export(tmp_path / "again", "job", weights_file=True)[2]
    assert subprocess.run([program, weights]).returncode == FOREIGN


@pytest.mark.parametrize("device", [RUNS[0], pytest.param("simulator", marks=needs_nvcc)])
def test_a_bad_file_is_told_apart_and_leaves_nothing_held(device, tmp_path):
    program, weights = built(placed(device)[0], tmp_path)
    data = weights.read_bytes()
    assert 4 * 70 * 70 < len(data) < 2 * 4 * 70 * 70  # the repack, without its source
    flipped = [data[:at] + bytes([data[at] ^ 0x80]) + data[at + 1 :] for at in (20, 55, 999, len(data) - 1)]
    swapped = data[:2059] + data[2067:2075] + data[2059:2067] + data[2075:]
    cases = {b"a text": FOREIGN, flipped[0]: FOREIGN} | dict.fromkeys([*flipped[1:], swapped, data + b"\0"], DAMAGED)
    cases |= {data[:length]: CUT_SHORT for length in (0, 30, 55, 999, -1)}
    for contents, status in cases.items():
        weights.write_bytes(contents)
        assert subprocess.run([program, weights]).returncode == status, len(contents)
    for path in (tmp_path / "missing", tmp_path):
        assert subprocess.run([program, path]).returncode == UNREADABLE
    if device == "cpu":
        assert subprocess.run([program, weights], env={"NO_MEMORY": "1"}).returncode == NO_MEMORY


@needs_nvcc
def test_layers_whose_shared_memory_is_aligned_differently_build_with_no_warning(tmp_path):
    blur = library.correlate(sc.Input("plane", (99, 999), "float32"), sc.Input("taps", (3, 3), "float32"), name="blur")
    schedule = on_cores(64).on(blur).tile(y=64, x=256).per_thread(y=8, x=8).stage("plane", "shared")
    kernel = sc.compile((dense_layer(64), blur), schedule, device="simulator", arch="sm_90")
    assert kernel.source.count("extern __shared__") > 1
    source = kernel.export(tmp_path, "job", weights_file=True)[0]  # with nothing bound
    nvcc("-ptx", source, "-o", tmp_path / "job.ptx", arch="sm_90a")


def test_only_an_earlier_weights_file_is_replaced(tmp_path):
    kernel = placed("simulator")[0]
    paths = kernel.export(tmp_path, "job", weights_file=True)
    assert [path.name for path in paths] == ["job.cu", "job.h", "job.weights"]
    assert kernel.export(tmp_path, "job", weights_file=True) == paths
    paths[2].write_bytes(b"\0\1mine")
    paths[0].unlink()
    with pytest.raises(sc.ArgumentError, match=r"job\.weights was not exported by schedconv"):
        kernel.export(tmp_path, "job", weights_file=True)
    assert paths[2].read_bytes() == b"\0\1mine" and not paths[0].exists()
