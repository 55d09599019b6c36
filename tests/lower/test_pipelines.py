"""Algorithms of many Funcs: several outputs, and long chains."""

import cProfile

import numpy as np
import pytest
from filters import S, whole

import schedconv as sc
from schedconv import library, testing

H, W = sc.sizes("H W")
IMAGE = sc.Input("image", (H, W), "float32")
PIXELS = whole((19, 44))
ACROSS, DOWN = (library.correlate(IMAGE, sc.Input(f"w{name}", (3, 3), "float32"), name=name) for name in ("gx", "gy"))
STRONG = library.elementwise(lambda a, b: a * a + b * b > 900, ACROSS, DOWN, name="strong")
SMOOTH = library.correlate(ACROSS, sc.Input("w", (2, 2), "float32"), name="smooth")
POOLED = library.separable(IMAGE, sc.Input("taps", (2,), "float32"), layout="nx", name="pooled")
INPUTS = {"image": PIXELS, "wgx": whole((3, 3), seed=1), "wgy": whole((3, 3), seed=2)}
TILE = S.tile(y=8, x=16).per_thread(x=4).vectorize("x").stage("image", "shared")


def kernels(outputs, schedule=None):
    return sc.compile(outputs, schedule, device="simulator").source.count("__global__")


@pytest.mark.parametrize("outputs", [(ACROSS, DOWN), (ACROSS, DOWN, STRONG), (STRONG, DOWN, ACROSS), [ACROSS]])
def test_outputs_of_one_shape_share_a_kernel(device, outputs):
    assert (kernels(outputs, TILE), kernels(outputs)) == (1, 1)
    testing.check(outputs, TILE, device=device)


def test_outputs_that_share_a_kernel_share_its_reads():
    one, both = (sc.compile(outputs, TILE, device="simulator") for outputs in (ACROSS, (ACROSS, DOWN)))
    alone = one.simulate(image=PIXELS, wgx=INPUTS["wgx"])
    assert both.simulate(**INPUTS).stored["shared"] == alone.stored["shared"]


@pytest.mark.parametrize(
    ("outputs", "schedule"),
    [
        ((SMOOTH, ACROSS), S.tile(y=4, x=8)),
        ((ACROSS, POOLED), TILE),
        ((ACROSS, DOWN), TILE.on("gy").tile(x=32)),
        ((ACROSS, DOWN), TILE.on("gy").compute_root()),
    ],
)
def test_other_outputs_get_kernels_of_their_own(device, outputs, schedule):
    assert kernels(outputs, schedule) == 2
    testing.check(outputs, schedule, device=device)


def test_out_takes_an_array_or_none_for_each_output(device):
    kernel, want = sc.compile((ACROSS, DOWN, STRONG), TILE, device=device), sc.reference((ACROSS, DOWN), **INPUTS)
    image, strided = PIXELS.copy(), np.zeros((19, 88), "float32")[:, ::2]
    across, down, strong = kernel(**INPUTS | {"image": image}, out=(image, strided, None))
    assert across is image and down is strided and strong.dtype == bool
    np.testing.assert_array_equal([across, down], want)
    for out, message in ((image, "for each of gx, gy, strong"), ((image, image[::-1], None), "share memory")):
        with pytest.raises(sc.ArgumentError, match=message):
            kernel(**INPUTS, out=out)
    np.testing.assert_array_equal(image, want[0])


@pytest.mark.gpu
def test_several_outputs_stay_on_the_gpu():
    cp = pytest.importorskip("cupy")
    kernel, image = sc.compile((ACROSS, DOWN), TILE), cp.asarray(PIXELS)
    for other in (image, image[::-1]):
        with pytest.raises(sc.ArgumentError, match="share memory"):
            kernel(**INPUTS | {"image": image}, out=(image, other))
    both = cp.empty((*image.shape, 2), "float32")
    kernel(**INPUTS, out=(both[..., 0], both[..., 1]))
    np.testing.assert_array_equal(both.get(), np.dstack(sc.reference((ACROSS, DOWN), **INPUTS)))
    across, down = kernel(**INPUTS | {"image": image}, out=(None, image))
    assert down is image
    np.testing.assert_array_equal([across.get(), down.get()], sc.reference((ACROSS, DOWN), **INPUTS))


@pytest.mark.gpu
def test_out_may_mix_libraries():
    cp, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    out = cp.empty(PIXELS.shape, "float32"), torch.empty(PIXELS.shape[::-1], device="cuda").T
    sc.compile((ACROSS, DOWN), TILE)(**INPUTS, out=out)
    np.testing.assert_array_equal([out[0].get(), out[1].cpu()], sc.reference((ACROSS, DOWN), **INPUTS))


def test_one_output_may_be_empty(device):
    (y,), (x,) = sc.axes(y=H), sc.axes(x=W)
    copy, sums = library.elementwise(abs, IMAGE), sc.Func("sums")
    sums[y] = sc.sum(IMAGE[y, x], x)
    empty, zeros = sc.compile((copy, sums), device=device)(image=np.zeros((3, 0), "float32"))
    assert empty.shape == (3, 0) and zeros.tolist() == [0, 0, 0]


@pytest.mark.parametrize(("outputs", "message"), [((), "tuple of them"), ((DOWN, DOWN), "twice"), ((DOWN, 1), "Func")])
def test_bad_outputs_are_refused(outputs, message):
    with pytest.raises(sc.AlgorithmError, match=message):
        sc.compile(outputs)


def chain(stages, mode):
    """With no mode, each stage reads one point."""
    tensor, (y, x) = IMAGE, sc.axes(y=H, x=W)
    for n in range(stages):
        padded, func = sc.border(tensor, mode), sc.Func(f"f{n}")
        func[y, x] = sc.maximum(padded[y, x - 1], padded[y, x + 1] - 1) if mode else abs(tensor[y, x] - 1)
        tensor = func
    return tensor


def placed(stages, how, *arguments):
    schedule = S.tile(y=4, x=32)
    for n in range(stages - 1):
        schedule = getattr(schedule.on(f"f{n}"), how)(*arguments)
    return schedule


CHAINS = [(None, None), ("reflect", None), ("constant", None), (None, "inline"), ("constant", "compute_at")]


def chain_schedule(stages, how):
    return how and placed(stages, how, *["shared"] * (how == "compute_at"))


@pytest.mark.matrix
@pytest.mark.parametrize(("mode", "how"), CHAINS)
def test_a_chain_of_50_is_right(device, mode, how):
    testing.check(chain(50, mode), chain_schedule(50, how), {"image": PIXELS[:5]}, device=device)


@pytest.mark.parametrize(("mode", "how"), CHAINS)
def test_lowering_works_in_step_with_the_stages(mode, how):
    def calls(stages):
        func, schedule = chain(stages, mode), chain_schedule(stages, how)
        with cProfile.Profile() as profile:
            sc.compile(func, schedule, device="simulator")
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(50) < 2.6 * calls(25)


def test_a_fused_chain_allocates_nothing_between_its_stages():
    run = sc.compile(chain(50, "constant"), chain_schedule(50, "compute_at"), device="simulator").simulate(image=PIXELS)
    assert run.stored["global"] == PIXELS.nbytes


@pytest.mark.parametrize(("stages", "mode", "how"), [(50, "constant", "inline"), (600, None, "compute_at")])
def test_a_chain_too_long_for_one_kernel_is_refused(stages, mode, how):
    with pytest.raises(sc.ScheduleError, match=r"break the chain with on\(.*\).compute_root"):
        sc.compile(chain(stages, mode), chain_schedule(stages, how), device="simulator")


@pytest.mark.matrix
@pytest.mark.parametrize("space", ["registers", "shared"])
@pytest.mark.parametrize("mode", ["nearest", "wrap", "reflect", "mirror"])
@pytest.mark.parametrize(("rows", "shift"), [(1, -3), (1, -1), (1, 2), (2, -5), (2, 4)])
def test_a_fused_func_of_few_rows_is_folded(device, space, mode, rows, shift):
    """A fold into one row simplifies to 0, and must still count as an edge."""
    image = sc.Input("image", (6, 20), "int32")
    y, x, k = sc.axes(y=rows, x=20, k=3)
    inner, outer = sc.Func("inner"), sc.Func("outer")
    inner[y, x] = sc.sum(sc.border(image, "wrap")[2 * y + k, x], k)
    outer[y, x] = sc.sum(sc.border(inner, mode)[y + k + shift, x], k)
    elements = np.arange(120, dtype="int32").reshape(6, 20) ** 2
    kernel = sc.compile(outer, S.tile(x=8).on(inner).compute_at(space), device=device)
    np.testing.assert_array_equal(kernel(image=elements), sc.reference(outer, image=elements))


@pytest.mark.parametrize("space, options", [("registers", {"vector": 1}), ("shared", {"per": "x", "gather": ("j",)})])
def test_a_stage_skips_the_store_loop_where_only_a_fused_func_reads(device, space, options):
    x, j, k = sc.axes(x=37, j=3, k=2)
    line, pair, total = sc.border(sc.Input("line", (37,), "float32"), "reflect"), sc.Func("pair"), sc.Func("total")
    pair[x] = sc.sum(line[x - k], k)
    total[x] = sc.sum(line[x + j - 1], j) + pair[x]
    schedule = S.tile(x=5).persist().split("turn", 4, outer="turns").split("j", 2, outer="half")
    schedule = schedule.reorder("half", "turn").stage("line", space, at="turn", **options)
    testing.check(total, schedule.on("pair").compute_at("shared"), device=device)


def test_a_loop_that_one_kernels_fusion_names_is_still_spread_in_another():
    image, (y, x) = sc.Input("image", (64, 48), "float32"), sc.axes(y=64, x=48)
    first, fused, last = sc.Func("first"), sc.Func("fused"), sc.Func("last")
    first[y, x] = image[y, x] * 2
    fused[y, x] = first[y, x] + 1
    last[y, x] = fused[y, x] * fused[y, x]
    schedule = sc.Schedule().on(first).compute_root().on(fused).compute_at("registers", at="x")
    launches = sc.compile(last, schedule, device="simulator")._variants.usual.launches
    assert [launch.grid_at({}, 1)[0] for launch in launches] == [64 * 48 // 256, 1]
