"""Indices from data: their values, what is refused, and that no schedule or data takes a read outside its array."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_algorithms import MODES, Builder, drawing

import schedconv as sc
from schedconv import testing

S = sc.Schedule()
H, W, V = sc.sizes("H W V")
y, x, u = sc.axes(y=H, x=W, u=V)
image, shift = sc.Input("image", (H, W), "uint8"), sc.Input("shift", (H, W), "int32")
curve, level = sc.Input("curve", (256,), "float32"), sc.Input("level", (H, W), "float32")
RANDOM = np.random.default_rng(0)
IMAGE, SHIFT = RANDOM.integers(0, 256, (9, 37), "uint8"), RANDOM.integers(-6, 7, (9, 37), "int32")
CURVE, (ROWS, COLUMNS) = RANDOM.random(256, "float32"), np.indices(IMAGE.shape)
PADS = {"constant": "constant", "nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "wrap": "wrap"}


def defined(value, axes=(y, x), name="f"):
    func = sc.Func(name)
    func[axes] = value
    return func


TONED = defined(curve[image[y, x]])
MOVED = defined(sc.border(image, "nearest")[y, x + sc.clamp(shift[y, x], -4, 4)])
WANT_MOVED = IMAGE[ROWS, np.clip(COLUMNS + np.clip(SHIFT, -4, 4), 0, 36)]


@pytest.mark.parametrize("schedule", [None, S.tile(y=4, x=16).stage(curve, "shared"), S.place(curve, "constant")])
def test_a_table(device, schedule):
    np.testing.assert_array_equal(sc.compile(TONED, schedule, device=device)(image=IMAGE, curve=CURVE), CURVE[IMAGE])


def test_the_automatic_schedule_keeps_a_table_out_of_constant_memory():
    assert "place" not in str(sc.compile(TONED).schedule)


def test_a_stage_holds_the_range(device):
    kernel = sc.compile(MOVED, S.tile(y=4, x=16).stage(image, "shared"), device=device)
    np.testing.assert_array_equal(kernel(image=IMAGE, shift=SHIFT), WANT_MOVED)
    inner = defined(image[y, x] + 1, name="inner")
    fused = defined(sc.border(inner, "nearest")[y, x + sc.clamp(shift[y, x], -4, 4)])
    assert "4x24 elements" in sc.compile(fused, S.tile(y=4, x=16).on(inner).compute_at("shared")).source


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("mode", MODES)
def test_a_border_takes_any_number(device, mode, dtype):
    (N,), info = sc.sizes("N"), np.iinfo(dtype)
    (i,), places = sc.axes(i=N), [n for n in (*range(-20, 20), info.min, info.max - 1, info.max) if n >= info.min]
    read = sc.border(sc.Input("table", (V,), "int16"), mode)[sc.Input("place", (N,), dtype)[i]]
    kernel = sc.compile(defined(read, i), S, device=device)
    for length in (1, 2, 7):
        table, period = np.arange(1, length + 1, dtype="int16"), 168  # of each mode at each length
        near = [min(max(n, -99), 99) if mode in ("constant", "nearest") else n % period for n in places]
        want = np.pad(table, 200, PADS[mode])[np.array(near) + 200]
        np.testing.assert_array_equal(kernel(table=table, place=np.array(places, dtype)), want)


@pytest.mark.parametrize(
    ("place", "want"),
    [
        (sc.clamp(shift[y, x], 0, W - 1), np.clip(SHIFT, 0, 36)),
        (sc.maximum(sc.minimum(shift[y, x], W - 2), 0) + 1, np.clip(SHIFT, 0, 35) + 1),
        (shift[y, x] % W, SHIFT % 37),
        (sc.cast(shift[y, x], "uint32") % W, SHIFT.astype("uint32") % 37),
        (defined(sc.clamp(shift[y, x] * 9, 0, W - 1), name="column")[y, x], np.clip(SHIFT * 9, 0, 36)),
        (image[y, x] // 16 + (shift[y, x] & 7), IMAGE // 16 + (SHIFT & 7)),
        (sc.constant([5, 30, 2])[image[y, x] % 3], np.array([5, 30, 2])[IMAGE % 3]),
        (sc.minimum(2 * x, W - 1), np.minimum(2 * COLUMNS, 36)),
    ],
    ids=lambda value: "",
)
def test_what_keeps_an_index_inside(device, place, want):
    func = defined(image[y, place] + shift[y, x])
    kernel = sc.compile(func, S.tile(y=4, x=16).per_thread(x=4), device=device)
    np.testing.assert_array_equal(kernel(image=IMAGE, shift=SHIFT), IMAGE[ROWS, want] + SHIFT)


def test_an_index_is_divided_by_a_size_exactly(device):
    kernel = sc.compile(defined(image[y, u * W // V], (y, u)), S, device=device)
    for count in (0, 5, 100):
        want = IMAGE[:, np.arange(count) * 37 // max(count, 1)]
        np.testing.assert_array_equal(kernel(image=IMAGE, sizes={"V": count}), want)
    long = RANDOM.integers(0, 256, (1, 70_000), "uint8")
    want = long[:, np.arange(40_000) * 70_000 // 40_000]  # whose products pass 32 bits
    np.testing.assert_array_equal(kernel(image=long, sizes={"V": 40_000}), want)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: curve[shift[y, x]], r"curve is read at shift\[y, x\].*sc.border.*sc.clamp"),
        (lambda: curve[sc.maximum(shift[y, x], 0)], "could take outside"),
        (lambda: curve[sc.cast(sc.clamp(level[y, x], 0, 255), "int32")], "may be NaN"),
        (lambda: curve[level[y, x]], 'it is float32, so write sc.cast.value, "int32"'),
        (lambda: curve[image[y, x] + 1], "reaches 256.*sc.border.*sc.clamp"),
        (lambda: curve[sc.cast(image[y, x], "int8")], "reaches -128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_read_that_data_could_take_outside_is_refused(read, cause):
    with pytest.raises(sc.AlgorithmError, match=cause):
        sc.compile(defined(read()), S)


def test_sizes_that_would_let_it_out_are_refused():
    table, bytes_ = sc.Input("table", (V,), "float32"), {"image": IMAGE}
    with pytest.raises(sc.ArgumentError, match="reaches 255, outside dimension 0 of length 255"):
        sc.compile(defined(table[image[y, x]]), S)(table=CURVE[1:], **bytes_)
    with pytest.raises(sc.ArgumentError, match="among 0 values"):
        sc.compile(defined(table[sc.clamp(image[y, x], 0, V - 1)]), S)(table=CURVE[:0], **bytes_)
    with pytest.raises(sc.ArgumentError, match="divides an index by V, which is 0"):
        sc.compile(defined(image[y, x // V]), S)(sizes={"V": 0}, **bytes_)


def test_a_read_that_goes_anywhere_cannot_be_staged():
    with pytest.raises(sc.ScheduleError, match="no fixed size"):
        sc.compile(defined(sc.border(image, "wrap")[y, shift[y, x]]), S.tile(y=4, x=16).stage(image, "shared"))


@pytest.mark.parametrize("reach", [4, None])
def test_on_dask(reach):
    func = MOVED if reach else defined(sc.border(image, "wrap")[y, x + 9 * shift[y, x]])
    lazy = sc.compile(func, S)(image=da.from_array(IMAGE, (4, 10 if reach else 37)), shift=SHIFT)
    want = WANT_MOVED if reach else IMAGE[ROWS, (COLUMNS + 9 * SHIFT) % 37]
    np.testing.assert_array_equal(lazy.compute(scheduler="synchronous"), want)


def test_the_tools_take_it(tmp_path):
    kernel = sc.compile(TONED, S.tile(y=4, x=16).stage(curve, "shared"))
    assert kernel.report(H=64, W=64).ideal_bytes == 64 * 64 * 5 + 1024
    assert kernel.draw(H=64, W=64, tensor="curve").axes
    assert "curve_index" in kernel.export(tmp_path)[0].read_text()
    rounded = defined(curve[sc.cast(sc.exp(level[y, x]) * 50, "uint8", saturate=True)])
    testing.check(rounded)


@settings(max_examples=25)
@given(data=st.data())
def test_no_schedule_changes_a_read_through_data(data):
    builder = Builder(drawing(data.draw))
    func = builder.lookup(builder.stencil(sc.Input("image", (H, W), builder.pick("int16", "float32"))))
    func = builder.stencil(func) if builder.pick(False, True) else func
    inputs = data.draw(testing.inputs(func, sizes={"H": 9, "W": 21}))
    testing.check(func, data.draw(testing.schedules(func)), inputs, tolerance=0)
