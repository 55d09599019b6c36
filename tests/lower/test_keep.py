"""Stages and fused Funcs that keep what the last step of their loop made."""

import re

import pytest
from filters import S, correlation, layer, source, whole
from random_walks import MODES, make_walk

import schedconv as sc
from schedconv import testing

KEPT = {"at": "step", "keep": True}
SHAPES = [
    (1, 1),
    (2, 7),
    (3, 9),
    (5, 8),
    (11, 1),
    (13, 17),
    (29, 23),
]  # round a step of 4, a strip of 12 and a row of 8


def chain(count, mode="nearest", reach=1, stride=1, flipped=False):
    H, W = sc.sizes("H W")
    funcs, (y, x) = [sc.Input("image", (H, W), "float32")], sc.axes(y=H, x=W)
    for n in range(count):
        edged, func, last = sc.border(funcs[-1], mode), sc.Func(f"f{n}"), n == count - 1
        row = H - 1 - y if flipped and last else y * stride if last else y
        func[y, x] = edged[row - reach, x + 1] + 2 * edged[row, x] - edged[row + reach, x - 1]
        funcs.append(func)
    return funcs[-1]


def walk(space="shared", along="y", step=4, strip=12):
    """Blocks walk along strips. For registers, each thread has one line of its strip."""
    across = "x" if along == "y" else "y"
    cut = S.split(along, strip, outer="strip").split(along, step, outer="step").split(across, 8, outer="side")
    return cut.blocks("strip", "side").threads(*("yx" if space == "shared" else across))


def fused(count, space="shared", start=None, keep=True):
    schedule = (start or walk(space)).stage("image", space, at="step", keep=keep)
    for n in range(count - 1):
        schedule = schedule.on(f"f{n}").compute_at(space, at="step", keep=keep)
    return schedule


def check(func, schedule, device, shapes=SHAPES):
    assert " new element" in source(func, schedule)
    for shape in shapes:
        testing.check(func, schedule, {"image": whole(shape)}, device=device, tolerance=0)


@pytest.mark.matrix
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", ["shared", "registers"])
def test_a_kept_chain_is_right_with_each_border(device, space, mode):
    check(chain(3, mode), fused(3, space, walk(space, step=4 if space == "shared" else 1)), device)


@pytest.mark.matrix
@pytest.mark.parametrize("space", ["shared", "registers"])
@pytest.mark.parametrize(
    ("along", "step", "options"),
    [("x", 4, {}), ("y", 1, {"reach": 3}), ("y", 2, {"reach": 2, "stride": 2}), ("y", 3, {"flipped": True})],
    ids=["along rows", "more kept than new", "strided", "backwards"],
)
def test_walks_of_each_kind(device, space, along, step, options):
    check(chain(2, "reflect", **options), fused(2, space, walk(space, along, step)), device, SHAPES[2::2])


def test_a_thread_keeps_its_window_from_tap_to_tap(device):
    schedule = S.tile(y=8, x=8).per_thread(y=4).stage("image", "registers", at="ky", keep=True)
    assert " new element" in source(correlation(), schedule)
    testing.check(correlation(), schedule, {"image": whole((13, 17)), "weights": whole((5, 5))}, device=device)


def test_each_turn_of_a_persistent_block_warms_up_again(device):
    check(chain(3), fused(3, start=walk().persist()), device, [(61, 41)])


def test_teams_keep_boxes_of_their_own(device):
    start = S.split("x", 12, outer="strip").split("x", 2, outer="step").split("y", 2, outer="side")
    start = start.blocks("strip", "side").threads("y", "x").on("f0").compute_at("shared", per="y", **KEPT)
    check(chain(2), start, device, SHAPES[-2:])


def test_a_ring_feeds_a_kept_func(device):
    schedule = walk().pipeline("step", 2).on("f0").compute_at("shared", **KEPT).stage("image", "shared")
    check(chain(2), schedule, device, SHAPES[-2:])


def test_kept_buffers_keep_their_bytes_and_the_others_still_share(device):
    schedule = walk().on("f0").compute_at("shared", **KEPT)
    for n in range(1, 5):
        schedule = schedule.on(f"f{n}").compute_at("shared", at="step")
    report = sc.compile(chain(6), schedule, device="simulator").report(H=29, W=23)
    assert report.shared_bytes < sum(stage.bytes for stage in report.stages.values())
    check(chain(6), schedule, device, SHAPES[-1:])


@pytest.mark.parametrize("keep", [False, True])
def test_an_edge_may_repeat_a_row_that_no_read_names(keep):
    H, W = sc.sizes("H W")
    image, (y, x) = sc.Input("image", (H, W), "float32"), sc.axes(y=H, x=W)
    f0, f1, f2 = (sc.Func(f"f{n}") for n in range(3))
    f0[y, x] = image[y, x] * 2
    f1[y, x] = sc.border(f0, "constant")[y - 1, x] + image[y, x]
    f2[y, x] = sc.border(f1, "mirror")[y - 1, x] + sc.border(f1, "mirror")[y - 3, x]
    schedule = walk().on(f0).compute_at("shared", at="step").on(f1).compute_at("shared", at="step", keep=keep)
    testing.check(f2, schedule, {"image": whole((2, 8))}, device="simulator")


@pytest.mark.parametrize("number", range(60))
def test_random_walks(number):
    case = make_walk(number)
    try:
        kernel = sc.compile(case.func, case.schedule, device="simulator", arch=case.arch)
    except sc.ScheduleError as error:
        assert re.search("no fixed|unroll to|vector", str(error))
    else:
        assert (kernel(**case.inputs) == sc.reference(case.func, **case.inputs)).all()


@pytest.mark.parametrize("space", ["shared", "registers"])
def test_only_new_rows_and_the_warm_up_are_made(space):
    def report(keep):
        schedule = fused(3, space, walk(space, step=2, strip=32), keep)
        return sc.compile(chain(3, "constant"), schedule, device="simulator").report(H=64, W=64)

    kept, anew = report(True), report(False)
    for name, halo in (("f1", 2), ("f0", 4)):
        across = (8 + halo) / 8 if space == "shared" else 1 + halo
        assert kept.stages[name].repeats == pytest.approx((32 + halo) / 32 * across)
        assert anew.stages[name].repeats == pytest.approx((2 + halo) / 2 * across)
    assert kept.recomputation < 0.6 * anew.recomputation
    assert kept.loaded["global"] < 0.4 * anew.loaded["global"]


def test_a_chain_has_each_fill_once():
    assert source(chain(9), fused(9)).count(" new elements of ") == 9


def test_rows_move_unless_more_are_kept_than_are_new():
    assert "// Keep what" in source(chain(1, reach=2), fused(1))
    assert "// Keep what" not in source(chain(1, reach=3), fused(1))


@pytest.mark.parametrize("space", ["shared", "registers"])
def test_boxes_that_do_not_overlap_keep_nothing(space):
    kept, anew = (source(chain(2, reach=0), fused(2, space, keep=keep)).partition("\n\n")[2] for keep in (True, False))
    assert kept == anew


def test_keep_is_printed_and_parsed():
    assert sc.Schedule.parse(str(fused(2))) == fused(2) != fused(2, keep=False)
    assert "keep" not in str(fused(2, keep=False))


def diagonal():
    image, (y, x) = sc.Input("image", (20, 20), "float32"), sc.axes(y=16, x=3)
    func = sc.Func("f")
    func[y, x] = image[y, y + x] + image[y + 1, y + x]
    return func


def product():
    a, b = sc.Input("a", (64, 48), "float16"), sc.Input("b", (16, 32), "float16")
    (m, n, k), func = sc.axes(m=64, n=16, k=32), sc.Func("f")
    func[m, n] = sc.sum(a[m, k] * b[n, k], k)
    return func


PRODUCT = S.split("m", 16, outer="part").blocks("part").split("k", 16, outer="step").mma("m", "n", "k")
LANES = S.tile(y=4, x=32).per_thread(x=8).vectorize("x")
REFUSED = {
    "name that loop with at=": lambda: (chain(2), walk().on("f0").compute_at("shared", keep=True)),
    "True or False": lambda: (chain(1), walk().stage("image", "shared", at="step", keep=1)),
    "and not keep=": lambda: (chain(1), S.stage("image", "global", keep=True)),
    "leave out keep= or gather=": lambda: (chain(1), walk().stage("image", "shared", gather=("y", "x"), **KEPT)),
    'use copy="async"': lambda: (chain(1), walk().stage("image", "shared", copy="bulk", **KEPT)),
    "no halo has nothing to keep": lambda: (chain(1), fused(1).cache_halo("image")),
    "A ring may still feed": lambda: (chain(1), fused(1).pipeline("step", 2)),
    "put keep= on that one only": lambda: (chain(1), fused(1).stage("image", "registers", **KEPT)),
    "moves by no constant": lambda: (
        chain(1),
        S.tile(y=4, x=8).persist().stage("image", "shared", at="turn", keep=True),
    ),
    "does not move with step": lambda: (
        layer(),
        S.split("f", 1, outer="step").threads("f").blocks("y", "x").stage("image", "shared", **KEPT),
    ),
    "moves along 2 axes": lambda: (diagonal(), S.threads("x").stage("image", "shared", at="y", keep=True)),
    "x is vectorized": lambda: (chain(1), LANES.stage("image", "registers", at="x", keep=True)),
    "y_block is bound to blocks": lambda: (
        chain(2),
        S.tile(y=8, x=32).on("f0").compute_at("shared", at="y_block", keep=True),
    ),
    "tensor cores read a": lambda: (product(), PRODUCT.stage("a", "shared", **KEPT)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_kept_is_refused(words):
    with pytest.raises(sc.ScheduleError, match=re.escape(words)):
        source(*REFUSED[words]())
