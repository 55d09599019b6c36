"""`sc.constant`, in each tool that takes an algorithm, and arrays as the library's weights."""

import pickle

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import ndimage

import schedconv as sc
from schedconv import library, testing
from schedconv.cli import main
from schedconv.lang.algorithm.fingerprint import fingerprint
from schedconv.lang.algorithm.pipeline import pipeline_of

S = sc.Schedule()
H, W = sc.sizes("H W")
IMAGE = sc.Input("image", (H, W), "float32")
MASK = np.arange(9).reshape(3, 3) - 2.0
PIXELS = np.arange(20 * 37, dtype="float32").reshape(20, 37) % 11
BLUR, WANT = library.correlate(IMAGE, MASK), ndimage.correlate(PIXELS, MASK)
TILED = S.tile(y=4, x=16)
SCHEDULES = [None, TILED.place("weights", "constant"), TILED.place("weights", "parameter")]
SCHEDULES += [TILED.stage("weights", "shared"), TILED.stage("weights", "global", order=(1, 0))]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_it_is_placed_like_an_input_and_no_call_gives_it(device, schedule):
    kernel = sc.compile(BLUR, schedule, device=device)
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_array_equal(each(image=PIXELS), WANT)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel.bind(image=PIXELS)))(), WANT)


def test_a_value_for_it_is_refused():
    kernel = sc.compile(BLUR, S)
    for call in (kernel, kernel.bind, lambda **inputs: sc.reference(BLUR, **inputs)):
        with pytest.raises(sc.ArgumentError, match="weights is a constant"):
            call(image=PIXELS, weights=MASK)
    with pytest.raises(sc.ArgumentError, match=r"missing input image; the inputs of correlation are image$"):
        kernel()


def test_it_is_a_copy():
    func = library.correlate(IMAGE, mask := MASK.astype("float32"))
    mask[...] = 0
    np.testing.assert_array_equal(sc.reference(func, image=PIXELS), WANT)


@pytest.mark.parametrize(
    ("values", "dtype", "want"),
    [
        ([1, 2], None, "int32"),
        ([[1, 2.5]], None, "float32"),
        ([True], None, "bool"),
        (0.5, None, "float32"),
        (np.float64(0.5), None, "float64"),
        (np.arange(3), None, "int64"),
        (np.arange(6, dtype=">u2").reshape(2, 3).T, None, "uint16"),
        (torch.ones(2, dtype=torch.bfloat16), None, "bfloat16"),
        ([1.0, 255], "uint8", "uint8"),
        ([2**40], "int64", "int64"),
    ],
    ids=str,
)
def test_its_type(values, dtype, want):
    tensor = sc.constant(values, dtype=dtype)
    got = sc.reference(library.elementwise(lambda v: v, tensor))
    assert tensor.dtype == got.dtype == want
    np.testing.assert_array_equal(got.astype(float), values.float() if want == "bfloat16" else values)


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        ([[1, 2], [3]], None, "rows have one length"),
        (["a"], None, "must hold numbers"),
        ([1j], "float32", "cannot hold complex"),
        (None, None, "must hold numbers"),
        ([2**40], None, "int32, which cannot hold 1099511627776"),
        ([1e60], None, "float32, which cannot hold"),
        ([0.5], "uint8", "cannot hold 0.5"),
        ([-1], "uint32", "cannot hold -1"),
        (np.ma.array([1.0], mask=[True]), None, "masked"),
        (np.broadcast_to(np.int8(0), (1 << 31,)), None, "more than 1,073,741,824 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_refused(values, dtype, cause):
    with pytest.raises(sc.AlgorithmError, match=cause):
        sc.constant(values, dtype=dtype)


def test_those_with_no_name_do_not_clash():
    (i,), total = sc.axes(i=2), sc.Func("total")
    total[i] = sc.constant([1, 2])[i] + sc.constant([1, 2])[i] * sc.constant([10, 20])[i]
    assert sc.compile(total, S)().tolist() == [11, 42]


def test_its_values_bound_a_sum():
    image = sc.Input("image", (H, W), "uint16")
    small, large = (library.separable(image, [1, tap, 1]) for tap in (2, 2000))
    assert (small.dtype, large.dtype) == ("int32", "int64")
    white = np.full((3, 3), 65535, "uint16")
    assert (sc.compile(large, S)(image=white) == 65535 * 2002**2).all()
    # Programs are cached by this, and the narrow types in them rest on the values.
    assert fingerprint(pipeline_of(small)) != fingerprint(pipeline_of(library.separable(image, [1, 3, 1])))


def test_the_tools_take_it(records):
    testing.check(BLUR, SCHEDULES[1])
    testing.check_schedules(BLUR, examples=5)
    assert all(row.right for row in sc.compare(BLUR, SCHEDULES[1:3], H=64, W=64).rows)
    assert sc.compile(BLUR, TILED).report(H=64, W=64).multiply_adds == 9 * 64 * 64
    lazy = sc.compile(BLUR, SCHEDULES[-1])(image=da.from_array(PIXELS, 16))
    np.testing.assert_array_equal(lazy.compute(scheduler="synchronous"), WANT)


@pytest.mark.cpu
def test_the_tuner_takes_it(records):
    tuning = sc.tune(BLUR, {"image": PIXELS}, seconds=8, device="cpu", workers=1)
    assert not tuning.problems
    np.testing.assert_array_equal(tuning.kernel(image=PIXELS), WANT)


@pytest.mark.parametrize("device", [None, pytest.param("cpu", marks=pytest.mark.cpu)])
def test_an_export_holds_it(device, tmp_path, usual_devices):
    source, header = sc.compile(BLUR, TILED, device=device).export(tmp_path)
    assert "weights_bound" in source.read_text() and "weights" not in header.read_text().partition("_launch(")[2]


def test_a_file_holds_it(tmp_path, capsys):
    (path := tmp_path / "edge.conv").write_text(
        'signal = Input("signal", sizes("N"), "int16")\n'
        'slope = correlate(signal, constant([-1, 0, 1], "step"), "nearest", name="slope")\n'
        "smooth = correlate(slope, [1, abs(-2), 1], then=sigmoid)"
    )
    assert sc.reference(sc.load(path).algorithm, signal=[0, 0, 0]).tolist() == [0.5] * 3
    assert main(["run", str(path), "signal=0,0,0"]) == 0 and "0.5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("image", "weights", "want"),
    [
        ("float32", np.ones((3, 3)), "float32"),
        ("uint8", np.ones((3, 3)), "float32"),
        ("uint8", np.ones((3, 3), int), "int32"),
        ("float64", [[0.1]], "float64"),
        ("float16", np.ones((3, 3), "float16"), "float16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_librarys_weights_suit_the_image(image, weights, want):
    func = library.correlate(sc.Input("image", (H, W), image), weights, name="blur")
    assert pipeline_of(func).constants["blur_weights"].dtype == want


def test_the_library_takes_arrays_for_all_its_weights():
    rows = [1, 2, 1], np.float32([1, 0, -1])
    np.testing.assert_array_equal(
        sc.reference(library.separable(IMAGE, rows), image=PIXELS), ndimage.correlate(PIXELS, np.outer(*rows))
    )
    random = np.random.default_rng(0)
    values, w, b, dense = (random.integers(-3, 4, s).astype("f") for s in ((1, 2, 5, 5), (2, 2, 3, 3), (2,), (4, 50)))
    net = library.conv_layer(sc.Input("values", values.shape, "float32"), w, b)
    net = library.fully_connected(library.conv_transpose(net, w, b), dense)
    F, (x, tw, tb) = torch.nn.functional, map(torch.from_numpy, (values, w, b))
    want = F.conv_transpose2d(F.conv2d(x, tw, tb), tw, tb).numpy().reshape(1, -1) @ dense.T
    np.testing.assert_array_equal(sc.compile(net)(values=values), want)
