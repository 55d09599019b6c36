"""Funcs that read themselves: their values under each kind of schedule, and what is refused."""

import numpy as np
import pytest
from scipy import signal

import schedconv as sc
from schedconv import testing

S = sc.Schedule
H, W = sc.sizes("H W")
y, x = sc.axes(y=H, x=W)
image = sc.Input("image", (H, W), "float32")
DATA = np.random.default_rng(0).integers(-4, 5, (37, 70)).astype("float32")


def recurrence(rule, dy=0, dx=-1, dtype="float32", fill=0, name="f"):
    f = sc.Func(name, dtype)
    f[y, x] = rule(sc.border(f, "constant", fill)[y + dy, x + dx])
    return f


ALONG_X = [
    None,
    S(),
    S().tile(y=8).slice(x=16).stage(image, "shared").pipeline("x_slice", 3),
    S().tile(y=8).per_thread(y=2).split(x, 5, outer="outer").split(x, 2, inner="pair").unroll("pair"),
    S().tile(y=4).slice(x=8).vectorize(x).stage(image, "registers").stage("f", "shared", at="x_slice"),
    S().tile(y=4).persist().slice(x=4).stage("f", "shared", at="x_slice"),
]
IN_PIECES = [S().tile(y=2, x=16), S().tile(x=64).per_thread(x=8).vectorize(x), S().split(x, 40, outer="p").blocks("p")]


@pytest.mark.matrix
@pytest.mark.parametrize("way", [-1, 1])
@pytest.mark.parametrize("schedule", ALONG_X)
def test_a_filter_of_one_pole_is_scipys(schedule, way, device):
    f = recurrence(lambda before: 0.5 * before + image[y, x], dx=way)
    wanted = signal.lfilter([1], [1, -0.5], DATA[:, ::-way])[:, ::-way]
    np.testing.assert_allclose(sc.compile(f, schedule, device=device)(image=DATA), wanted, atol=1e-5)
    np.testing.assert_allclose(sc.reference(f, image=DATA), wanted, atol=1e-5)


@pytest.mark.matrix
@pytest.mark.parametrize("way", [-1, 1])
@pytest.mark.parametrize("schedule", IN_PIECES)
def test_threads_and_blocks_share_a_running_sum_or_extreme(schedule, way, device):
    total = recurrence(lambda before: image[y, x] + before + 1, dx=way, fill=7)
    most = recurrence(lambda before: sc.maximum(before, image[y, x] * x), dx=way, fill=-np.inf)
    for f, wanted in (
        (total, 7 + (DATA + 1)[:, ::-way].cumsum(1)),
        (most, np.maximum.accumulate((DATA * np.arange(70))[:, ::-way], 1)),
    ):
        np.testing.assert_array_equal(sc.compile(f, schedule, device=device)(image=DATA), wanted[:, ::-way])


def test_a_summed_area_table_is_two_funcs(device):
    pixels = sc.Input("image", (H, W), "uint8")
    rows = recurrence(lambda before: before + pixels[y, x], dtype="int64", name="rows")
    table = recurrence(lambda before: before + rows[y, x], -1, 0, "int64")
    data = (DATA * 60).astype("int32").astype("uint8")
    np.testing.assert_array_equal(sc.compile(table, device=device)(image=data), data.cumsum(0).cumsum(1))


def test_feedback_may_be_a_sum_over_fixed_taps(device):
    (k,), poles, f = sc.axes(k=3), sc.Input("poles", (3,), "float32"), sc.Func("f", "float32")
    f[y, x] = image[y, x] - sc.sum(poles[k] * sc.border(f, "constant")[y - 1 - k, x], k)
    b, a = [1], np.float32([1, -0.5, 0.25, -0.125])
    found = sc.compile(f, device=device)(image=DATA, poles=a[1:])
    np.testing.assert_allclose(found, signal.lfilter(b, a, DATA, axis=0), atol=1e-5)


def test_a_cascade_and_what_follows_it_are_one_kernel(device):
    first = recurrence(lambda before: 0.5 * before + image[y, x], name="first")
    second = recurrence(lambda before: first[y, x] - sc.border(first, "constant")[y, x - 2] - 0.25 * before)
    out = sc.Func("out")
    out[y, x] = 2 * second[y, x]
    kernel = sc.compile(out, device=device)
    wanted = 2 * signal.lfilter([1, 0, -1], [1, 0.25], signal.lfilter([1], [1, -0.5], DATA))
    np.testing.assert_allclose(kernel(image=DATA), wanted, atol=1e-5)
    assert len(kernel._variants.usual.launches) == 1


@pytest.mark.cpu
@pytest.mark.parametrize("schedule", [S().blocks(y), S().tile(x=4096).per_thread(x=64)])
def test_a_long_running_sum_stays_accurate(schedule):
    data = np.full((1, 1 << 20), 0.1, "float32")
    found = sc.compile(recurrence(lambda before: before + image[y, x]), schedule, device="cpu")(image=data)
    np.testing.assert_allclose(found, data.astype(float).cumsum(1), rtol=1e-5)


@pytest.mark.parametrize("schedule", [None, *IN_PIECES])
def test_infinities_of_one_sign_give_no_nan_and_leave_earlier_sums(schedule, device):
    data = DATA.copy()
    data[:, [20, 21, 50]] = np.inf
    found = sc.compile(recurrence(lambda before: before + image[y, x]), schedule, device=device)(image=data)
    np.testing.assert_array_equal(found, data.cumsum(1))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1)])
def test_empty_and_single_lines(shape, device):
    f, data = recurrence(lambda before: before + image[y, x], fill=2), np.ones(shape, "float32")
    for schedule in (None, IN_PIECES[0]):
        np.testing.assert_array_equal(sc.compile(f, schedule, device=device)(image=data), data.cumsum(1) + 2)


def test_real_values_are_within_the_bounds_that_check_works_out():
    testing.check(recurrence(lambda before: 0.9 * before + 0.1 * image[y, x]), ALONG_X[2])


def test_a_read_made_ahead_of_the_definition_serves_later_funcs():
    f, g = sc.Func("f", "float32"), sc.Func("g")
    before = sc.border(f, "constant")[y, x - 1]
    f[y, x] = before + image[y, x]
    g[y, x] = f[y, x] - before
    np.testing.assert_array_equal(sc.reference(g, image=DATA), DATA)


def test_a_declared_type_widens_and_never_narrows():
    small = sc.Input("small", (H, W), "uint8")
    for dtype, value in (("float64", image[y, x]), ("int16", small[y, x] - 9), ("float32", small[y, x]), ("uint8", 3)):
        (f := sc.Func("f", dtype))[y, x] = value
        assert f[y, x].dtype == dtype
    for dtype, value in (("int32", image[y, x]), ("uint8", small[y, x] + 1), ("float16", image[y, x]), ("int8", 0.5)):
        with pytest.raises(sc.AlgorithmError, match=f'write sc.cast\\(value, "{dtype}"\\)'):
            sc.Func("f", dtype)[y, x] = value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda f, b: f[y, x - 1], 'read sc.border\\(f, "constant"\\)'),
        (lambda f, b: sc.border(f, "nearest")[y, x - 1], 'read sc.border\\(f, "constant"\\)'),
        (lambda f, b: b[y, x], "with a constant added"),
        (lambda f, b: b[y - 1, x - 1], "with a constant added"),
        (lambda f, b: b[y, x // 2], "with a constant added"),
        (lambda f, b: b[x - 1], "with a constant added"),
        (lambda f, b: b[y, x - sc.cast(image[y, x], "int32")], "with a constant added"),
        (lambda f, b: b[y, x - 1] + b[y, x + 1], "only one way along one axis"),
        (lambda f, b: b[y, x - 1] + b[y - 1, x], "only one way along one axis"),
        (lambda f, b: b[y, x - 1] + sc.border(f, "constant", 1)[y, x - 2], "borders of different values"),
        (lambda f, b: b[y, x - 257], "256 steps back at most"),
        (lambda f, b: sc.sum(b[y, x - 1 - (k := sc.axes(k=H)[0])], k), "a fixed number of terms"),
        (lambda f, b: sc.border(sc.Func("g", "float32"), "constant")[y, x - 1], "g is used before it is defined"),
        (lambda f, b: sc.border(sc.Func("g"), "constant"), "To read itself, it needs a type"),
    ],
)
def test_any_other_read_of_itself_is_refused(value, message):
    f = sc.Func("f", "float32")
    with pytest.raises(sc.AlgorithmError, match=message):
        f[y, x] = value(f, sc.border(f, "constant"))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (S().tile(x=8), "only a running sum, maximum or minimum"),
        (S().split(x, 4, outer="outer").reorder(x, "outer"), "outer, x must stay in that order"),
        (S().fuse(y, x, into="both"), "takes the steps of a recurrence"),
        (S().reorder(x, y), "needs a state for each of its values"),
        (S().inline(), "needs all its earlier steps"),
        (S().compute_at("shared"), "needs all its earlier steps"),
    ],
)
def test_a_schedule_that_would_break_the_order_is_refused(schedule, message):
    f, g = recurrence(lambda before: 0.5 * before + image[y, x]), sc.Func("g")
    g[y, x] = f[y, x] + 1
    with pytest.raises(sc.ScheduleError, match=message):
        sc.compile(g, sc.Schedule.parse(str(schedule).replace("()", '().on("f")', 1)))


def test_dask_cuts_across_the_lines_and_takes_each_whole():
    da = pytest.importorskip("dask.array")
    kernel = sc.compile(recurrence(lambda before: before + image[y, x]))
    np.testing.assert_array_equal(kernel(image=da.from_array(DATA, (10, -1))).compute(), DATA.cumsum(1))
    found = kernel(image=da.from_array(DATA, (10, 10)))
    assert found.numblocks == (4, 1)
    np.testing.assert_array_equal(found.compute(), DATA.cumsum(1))


def test_a_file_may_hold_one(tmp_path):
    (path := tmp_path / "sum.conv").write_text("""
N, = sizes("N")
data, total = Input("data", (N,), "int32"), Func("total", "int64")
n, = axes(n=N)
total[n] = border(total, "constant")[n - 1] + data[n]
""")
    assert sc.reference(sc.load(path).algorithm, data=[1, 2, 3]).tolist() == [1, 3, 6]


@pytest.mark.parametrize("way", [-2, 2])
def test_each_line_of_a_vector_outside_the_steps_has_its_own_state(device, way):
    (y, x), func = sc.axes(y=6, x=24), sc.Func("f", "float32")
    func[y, x] = sc.Input("a", (6, 24), "float32")[y, x] - sc.border(func, "constant", 1)[y + way, x]
    sc.testing.check(func, sc.Schedule().vectorize("x"), device=device)
    sc.testing.check(func, sc.Schedule().split("x", 8, outer="part").vectorize("x").reorder("x", "y"), device=device)


def test_a_piece_of_one_step_may_be_stored_in_vectors(device):
    func = sc.library.cumsum(sc.Input("a", (6, 24), "int32"), 0)
    sc.testing.check(func, sc.Schedule().split("y", 2, outer="pair").threads("y").vectorize("x"), device=device)
    sc.testing.check(func, sc.Schedule().tile(x=4, y=3).per_thread(x=2, y=1).vectorize("x"), device=device)


@pytest.mark.parametrize("reverse", [False, True])
def test_one_long_running_sum_is_spread_over_a_gpu(reverse):
    func = sc.library.cumsum(sc.Input("a", sc.sizes("N"), "float32"), reverse=reverse)
    kernel, way = sc.compile(func, device="simulator"), slice(None, None, -1 if reverse else 1)
    assert "tile(x_piece=" in str(kernel.schedule)
    for a in np.ones(5000, "float32"), np.ones(4611, "float32"):
        assert (kernel(a=a) == a.cumsum()[way]).all()


@pytest.mark.cpu
def test_a_running_sum_stays_accurate_in_a_cascade():
    total = sc.library.cumsum(sc.Input("a", sc.sizes("N"), "float32"), name="total")
    (x,), peak = total.axes, sc.Func("peak", "float32")
    peak[x] = sc.maximum(total[x], sc.border(peak, "constant")[x - 1])
    kernel = sc.compile(peak, sc.Schedule().on(total).compute_with(), device="cpu")
    assert kernel(a=np.full(10**6, 0.1, "float32"))[-1] == pytest.approx(1e5, 1e-6)
