"""Exported files build with nvcc alone, refuse bad calls, and on a GPU give the reference from a C++ `main`."""

import ctypes
import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filters import FUSED, SLICED, TILED, S, correlation, layer, rolled, separable, sliding, whole

import schedconv as sc
from schedconv import library
from schedconv.codegen.export.support import SUPPORT
from schedconv.codegen.helpers import HELPERS
from schedconv.lang.algorithm.shapes import declared_shapes, given_sizes, shape_of
from schedconv.runtime.cuda.nvrtc import find_tool
from schedconv.runtime.simulator.host import find_compiler

NVCC = find_tool("nvcc")
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="nvcc is not installed")
INVALID_VALUE = 1


def nvcc(*arguments, arch="sm_90"):
    libraries = f"-L{Path(NVCC).parent.parent / 'lib'}"  # where NVIDIA's wheels keep them
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    command = [NVCC, "-std=c++17", target, "-Werror=all-warnings", libraries, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def odd_types():
    """Two outputs, scalars, types that C spells differently, and names that C or the launcher uses."""
    (N,) = sc.sizes("stdin")
    (i,), first, second = sc.axes(EINVAL=N), sc.Func("select"), sc.Func("usual")
    half, wide = sc.Input("launch", (N,), "float16"), sc.Input("größe */", (N + 1,), "int64")
    first[i] = sc.cast(sc.maximum(half[i] * sc.Input("turn", (), "float16"), -np.inf), "bfloat16")
    second[i] = sc.select(sc.Input("int", (N,), "bool")[i], wide[i + 1] // 3, sc.Input("blocks", (), "int64"))
    return first, second


def dense_layer(channels, stride=1):
    H, W = sc.sizes("H W")
    image, weights = sc.Input("image", (1, H, W, channels), "float16"), sc.Input("w", (8, 3, 3, channels), "float16")
    return library.conv_layer(image, weights, padding=1, stride=stride, layout="NHWC")


def on_cores(rows):
    product = S.tile(y=8, x=8, f=8).persist(teams=2).tensorize(("y", "x"), "f", "c", rows=rows)
    held = product.stage("w", "global").stage("w", "shared", copy="bulk")
    return held.stage("image", "shared", per="team", copy="bulk").pipeline("turn", 2)


RING = SLICED.stage("weights", "global", order=(1, 2, 3, 0)).pipeline("c_slice", 2)
SPLIT = S.tile(y=32, x=128).per_thread(y=32).blocks("c").stage("image", "shared")
BY_TAPS = S.tile(y=4, x=8, f=8).stage("image", "shared", at="kx", copy="bulk")
CASES = {  # an algorithm, a schedule, and the inputs to bind
    "two kernels": (separable(), S, ()),
    "automatic": (separable(), None, ()),
    "strided box": (dense_layer(16, stride=2), BY_TAPS, ()),
    "constant": (correlation(5, "reflect"), TILED, ()),
    "bound constant": (correlation(5, "mirror"), TILED, ("weights",)),
    "vectors": (correlation(5, "wrap"), sliding(), ()),
    "bulk, persistent and bound": (correlation(5, "nearest", "float16"), rolled().persist(), ("weights",)),
    "large shared memory": (separable(25), FUSED, ()),
    "split, with a carveout": (layer(), SPLIT, ()),
    "repacked": (layer(), RING, ()),
    "repacked and bound": (layer(), RING, ("weights",)),
    "tensor cores": (dense_layer(64), on_cores(64), ("w",)),
    "tensor cores, short rows": (dense_layer(16), on_cores(64), ()),
    "tensor cores, a warp each": (dense_layer(16), on_cores(16), ()),
    "types and names": (odd_types(), S.tile(EINVAL=64).place("turn", "constant"), ()),
}
C_TYPES = {"float32": "float", "float16": "uint16_t", "bfloat16": "uint16_t", "int64": "int64_t", "bool": "bool"}


def exported(name, folder, device="simulator"):
    func, schedule, bound = CASES[name]
    kernel = sc.compile(func, schedule, device=device)
    pipeline = kernel._variants.pipeline
    values = {b.name: whole(b.fixed_shape, b.dtype, 7) for b in pipeline.inputs if b.name in bound}
    return kernel, values, kernel.bind(**values).export(folder, "job")


@needs_nvcc
@pytest.mark.parametrize("name", ["two kernels", "bulk, persistent and bound", "repacked and bound", "types and names"])
def test_it_builds_and_its_header_is_c(name, tmp_path):
    source, header = exported(name, tmp_path / "new folder")[2]
    assert (source.name, header.name) == ("job.cu", "job.h")
    (user := tmp_path / "user.c").write_text(f'#include "{header}"\nint main(void) {{ return !&job_launch; }}\n')
    nvcc(source, user, "-o", tmp_path / "user")


@needs_nvcc
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_arrays_and_constants_build(dtype, tmp_path):
    func = library.fft(sc.Input("a", (sc.sizes("N")[0], 60), dtype), then=lambda z: z * sc.Input("gain", (), dtype))
    source, _ = sc.compile(func, device="simulator").bind(gain=1j).export(tmp_path)
    nvcc("-c", source, "-o", tmp_path / "fft.o")


@needs_nvcc
def test_small_blocks_ask_for_a_carveout(tmp_path):
    source = sc.compile(layer(), SPLIT, device="simulator", arch="sm_90").export(tmp_path, "job")[0]
    assert "RETURN_IF_FAILED(spare_the_cache(" in source.read_text()
    nvcc("-c", source, "-o", tmp_path / "job.o")


@needs_nvcc
def test_a_long_sum_has_a_form_of_its_own(tmp_path):
    dense = library.fully_connected(*(sc.Input(name, (8, *sc.sizes("K")), "float32") for name in "ab"))
    source, _ = sc.compile(dense, S.tile(n=8, f=8).per_thread(n=2, f=2), device="simulator").export(tmp_path, "job")
    forms = {form.split()[0]: form for form in source.read_text().split("\nnamespace ")[2:]}
    assert {name: "double" in form for name, form in forms.items()} == {
        "usual": False,
        "long_sums": True,
        "general": True,
    }
    assert "K <= 32768" in forms["general"]  # in the launcher, which follows it
    nvcc("-c", source, "-o", tmp_path / "job.o")


@needs_nvcc
def test_wgmma_builds_by_the_command_in_its_file(tmp_path):
    source, _ = exported("tensor cores, short rows", tmp_path)[2]
    text = source.read_text()
    assert "{16, 10, 10, 1}, {1, 1, 1, 1}, 32)" in " ".join(text.split())  # the box, its steps and its swizzle
    _, *options = text.partition("Build with: ")[2].splitlines()[0].split()
    subprocess.run([NVCC, "-Werror=all-warnings", *options], cwd=tmp_path, check=True)


@needs_nvcc
def test_the_launcher_refuses_the_sizes_that_a_call_does(tmp_path):
    N, M, K = sc.sizes("N M K")
    signal, taps = sc.Input("signal", (N,), "float32"), sc.Input("taps", (K - 1,), "float32")
    (i, k), result = sc.axes(i=M, k=K - 1), sc.Func("result")
    result[i] = sc.sum(signal[(3 * i + 1) // 2 + k] * taps[k], k) + sc.border(signal, "wrap")[i - 1]
    source, _ = sc.compile(result, device="simulator").export(tmp_path)
    # Any call that gets past the checks reaches this, and so no GPU is needed.
    source.write_text(
        source.read_text().replace("return cudaLaunchKernelEx(&shape, kernel, arguments...)", "return cudaSuccess")
    )
    nvcc("-shared", "-Xcompiler", "-fPIC", "-diag-suppress=550", source, "-o", tmp_path / "result.so")
    launch = ctypes.CDLL(str(tmp_path / "result.so")).result_launch
    launch.argtypes = [ctypes.c_int64] * 7
    verdicts = set()
    for n, m, k in itertools.product(range(8), range(5), range(4)):
        try:
            sc.reference(result, signal=whole(n), taps=whole(max(k - 1, 0)), sizes={"M": m, "K": k})
            refused = False
        except sc.ArgumentError:
            refused = True
        assert launch(1000, 2000, 3000, n, k, m, 0) == INVALID_VALUE * refused, (n, m, k)
        verdicts.add(refused)
    assert verdicts == {True, False}
    for call in ((0, 2000, 3000, 7, 2, 2), (1000, 2000, 1024, 7, 2, 2), (1000, 2000, 3000, -7, 2, 2)):
        assert launch(*call, 0) == INVALID_VALUE
    assert launch(1000, 2000, 1028, 7, 2, 2, 0) == 0


MAIN = """
#include <cstdio>
#include <cstdlib>
#include <vector>
#include "job.h"
#define OK(call) if (cudaError_t error = (call)) return fprintf(stderr, "%s\\n", cudaGetErrorString(error)), 1

std::vector<char> next(size_t bytes) {
  std::vector<char> elements(bytes + 1);
  if (fread(elements.data(), 1, bytes, stdin) != bytes) exit(2);
  return elements;
}
template <class T> T value() { return *(T*)next(sizeof(T)).data(); }

int main() {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (int64_t calls = value<int64_t>(); calls--;) {
    const int64_t offset = value<int64_t>();
    BODY
  }
}"""


def array_in_c(n, buffer):
    return f"""const int64_t bytes{n} = value<int64_t>();
    {C_TYPES[buffer.dtype.name]}* a{n};
    OK(cudaMalloc((void**)&a{n}, bytes{n} + 16));
    a{n} += offset;
    OK(cudaMemcpy(a{n}, next(bytes{n}).data(), bytes{n}, cudaMemcpyHostToDevice));"""


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.parametrize("name", CASES)
def test_a_cpp_main_gets_the_reference(name, tmp_path):
    kernel, bound, (source, _) = exported(name, tmp_path, "cuda")
    pipeline = kernel._variants.pipeline
    buffers = [b for b in (*pipeline.inputs, *pipeline.outputs) if b.name not in bound]
    lines = [
        array_in_c(n, b) if b.shape else f"const auto a{n} = value<{C_TYPES[b.dtype.name]}>();"
        for n, b in enumerate(buffers)
    ]
    lines += [f"const int64_t a{len(buffers) + n} = value<int64_t>();" for n in range(len(pipeline.sizes))]
    passed = "".join(f"a{n}, " for n in range(len(lines)))
    lines += [f"OK(cudaDeviceSynchronize()); OK(job_launch({passed}stream)); OK(cudaStreamSynchronize(stream));"]
    for n in range(len(buffers) - len(pipeline.outputs), len(buffers)):
        copy = f"OK(cudaMemcpy(r.data(), a{n}, bytes{n}, cudaMemcpyDeviceToHost));"
        lines.append(f"{{ std::vector<char> r(bytes{n} + 1); {copy} fwrite(r.data(), 1, bytes{n}, stdout); }}")
    (tmp_path / "main.cpp").write_text(MAIN.replace("BODY", "\n".join(lines)))
    nvcc(source, tmp_path / "main.cpp", "-o", tmp_path / "main", arch=kernel._variants.usual.target(kernel.arch))

    calls = [((96, 640), 0), ((97, 331), 0), ((96, 640), 1), ((1, 1), 0), ((0, 0), 0)]
    given, want = [np.int64(len(calls))], []
    for lengths, offset in calls:
        named = {size.name: length for size, length in zip(pipeline.sizes, lengths[-len(pipeline.sizes) :])}
        sizes = given_sizes(pipeline, named)
        inputs = {b.name: whole(declared_shapes(pipeline, sizes)[b.name], b.dtype, 3) for b in pipeline.inputs} | bound
        given.append(np.int64(offset))
        for buffer in buffers:
            array = inputs.get(buffer.name, np.full(shape_of(buffer, sizes), 99, buffer.dtype))
            given += [np.int64(array.nbytes), array] if buffer.shape else [array]
        given += map(np.int64, named.values())
        results = sc.reference(CASES[name][0], **inputs)
        want += results if pipeline.several else [results]
    done = subprocess.run([tmp_path / "main"], input=b"".join(part.tobytes() for part in given), capture_output=True)
    assert done.returncode == 0, done.stderr
    start = 0
    for array in want:
        np.testing.assert_array_equal(np.frombuffer(done.stdout, array.dtype, array.size, start), array.ravel())
        start += array.nbytes
    assert start == len(done.stdout)


def test_it_replaces_only_its_own_files_and_hides_no_system_header(tmp_path):
    features = sc.Func("features")
    features[()] = 1
    kernel = sc.compile(features, device="simulator")
    source, header = kernel.export(tmp_path)
    assert header.name == "features_kernel.h" and kernel.export(tmp_path) == (source, header)
    source.write_text("// mine")
    with pytest.raises(sc.ArgumentError, match="would be lost"):
        kernel.export(tmp_path)
    assert source.read_text() == "// mine"


def test_a_bad_name_or_folder_leaves_old_files_whole(tmp_path):
    kernel = sc.compile(correlation(), TILED, device="simulator")
    source, header = kernel.export(tmp_path)
    assert (source.name, header.name) == ("blur.cu", "blur.h")
    with pytest.raises(sc.ArgumentError, match="ASCII letters"):
        kernel.export(tmp_path, "../other")
    with pytest.raises(sc.ArgumentError, match="cannot write"):
        kernel.export(source)
    before = source.read_text()
    header.unlink()
    header.mkdir()
    with pytest.raises(sc.ArgumentError, match=r"cannot write .*blur\.h"):
        sc.compile(correlation(), S, device="simulator").export(tmp_path)
    assert source.read_text() == before and sorted(path.name for path in tmp_path.iterdir()) == ["blur.cu", "blur.h"]


FAULTY_DRIVER = """
#include <cstdint>
#include <cstring>
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorNotSupported };
int cudaEnableDefault, version;
int set_all_bits(void* map) { return !memset(map, 0xff, 128); }
cudaError_t cudaDriverGetVersion(int* out) { return *out = version, cudaSuccess; }
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** out, int, int) {
  return *out = (void*)set_all_bits, cudaSuccess;
}
"""
CLEARED_BITS = """
extern "C" int cleared_bits(int driver, int rows) {
  TensorMap map;
  version = driver;
  return encode_map<2>(map, nullptr, 4, 256, {256, rows}, {4, 1}, {1, 1}) ? -1 : ~map.opaque[1];
}
"""


@pytest.mark.host
def test_the_map_of_a_small_array_is_mended_for_the_drivers_that_need_it(tmp_path):
    parts = FAULTY_DRIVER, HELPERS["TensorMap"].text, SUPPORT["RETURN_IF_FAILED"], SUPPORT["encode_map"], CLEARED_BITS
    command = [find_compiler(), "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "map.so"]
    subprocess.run(command, input="\n".join(parts), text=True, check=True)
    cleared = ctypes.CDLL(str(tmp_path / "map.so")).cleared_bits
    assert [cleared(13010, 127), cleared(13010, 128), cleared(13020, 1)] == [1 << 21, 0, 0]
