"""Fused Funcs behind borders: long chains, the elements past an edge, and reductions that join their reader's nest."""

import numpy as np
import pytest

import schedconv as sc
from schedconv import testing

H, W = sc.sizes("H W")
FOLDS = ("nearest", "reflect", "mirror", "wrap")
SHAPES = (1, 1), (2, 3), (9, 17), (19, 33)
TILED = sc.Schedule().tile(y=8, x=16).per_thread(y=2, x=4).vectorize("x")


def chain(length, mode, offsets=((-1, 0), (1, 0), (0, -1), (0, 1))):
    funcs, (y, x) = [sc.Input("image", (H, W), "int32")], sc.axes(y=H, x=W)
    for n in range(length):
        behind, func = sc.border(funcs[-1], mode), sc.Func(f"f{n}")
        func[y, x] = sum((k + 1) * behind[y + dy, x + dx] for k, (dy, dx) in enumerate(offsets))
        funcs.append(func)
    return funcs[1:]


def fused(funcs, space):
    schedule = TILED.stage("image", "shared")
    for func in reversed(funcs[:-1]):
        schedule = schedule.on(func).compute_at(space)
        schedule = schedule.per_thread(y=3, x=4).vectorize("x") if space == "shared" else schedule
    return schedule


def check(func, schedule, device):
    for shape in SHAPES:
        image = np.random.default_rng(0).integers(-9, 9, shape, "int32")
        testing.check(func, schedule, {"image": image}, device=device)


@pytest.mark.matrix
@pytest.mark.parametrize("mode", FOLDS)
def test_a_long_chain_computes_each_func_once(device, mode):
    funcs = chain(12, mode)
    assert "Compute the elements" not in sc.compile(funcs[-1], fused(funcs, "shared"), device="simulator").source
    check(funcs[-1], fused(funcs, "shared"), device)


@pytest.mark.matrix
@pytest.mark.parametrize("space", ["shared", "registers"])
@pytest.mark.parametrize("offsets", [((0, 0), (2, 3)), ((-3, -2), (-1, -1)), ((1, 1), (2, 2)), ((-2, 0), (1, 0))])
@pytest.mark.parametrize("mode", FOLDS)
def test_a_window_to_one_side_finds_what_its_edge_repeats(device, mode, offsets, space):
    funcs = chain(3, mode, offsets)
    check(funcs[-1], fused(funcs, space), device)


def test_a_reflected_separable_chain_holds_no_more_than_its_halo():
    funcs, (y, x, k) = [sc.Input("image", (H, W), "int32")], sc.axes(y=H, x=W, k=5)
    for n in range(4):
        behind, func = sc.border(funcs[-1], "reflect"), sc.Func(f"f{n}")
        func[y, x] = sc.max(behind[y + k - 2, x] if n % 2 else behind[y, x + k - 2], k)
        funcs.append(func)
    assert "16x20 elements of f0" in sc.compile(func, fused(funcs[1:], "shared"), device="simulator").loops


def test_an_edge_in_registers_stays_out_of_local_memory():
    funcs = chain(2, "nearest", ((-2, -2), (2, 2), (0, 0)))
    kernel = sc.compile(funcs[-1], fused(funcs, "registers"), device="simulator", arch="sm_90")
    try:
        assert "LDL" not in kernel.sass and "LDS" in kernel.sass
    except sc.Error as error:
        pytest.skip(str(error))


def test_a_block_loop_names_the_start_of_the_kernel(device):
    first, second, third = chain(3, "nearest")
    near = TILED.on(second).compute_at("registers", at="y").on(first)
    inside, outside = (near.compute_at("shared", at=at) for at in (None, "x_block"))
    lines = [sc.compile(third, each, device="simulator").loops.splitlines()[1] for each in (inside, outside)]
    assert ["f0" in line for line in lines] == [False, True]
    check(third, outside, device)


def weighted_mean():
    image, (y, x, k) = sc.border(sc.Input("image", (H, W), "int32"), "reflect"), sc.axes(y=H, x=W, k=3)
    total, top, both = map(sc.Func, ("total", "top", "both"))
    total[y, x] = sc.sum(image[y, x + k] * k, k, dtype="int32") + 1
    top[y, x] = sc.max(image[y + k, x], k)
    both[y, x] = total[y, x] - top[y, x] * total[y, 0]
    return both


def test_compute_with_gives_the_reader_the_loops(device):
    schedule = TILED.unroll("k").on("total").compute_with().on("top").compute_with()
    assert sc.compile(weighted_mean(), schedule, device="simulator").loops.count("for k") == 1
    check(weighted_mean(), schedule, device)


def test_compute_with_says_what_it_needs():
    first, second = chain(2, "nearest")
    with pytest.raises(sc.ScheduleError, match=r"f1 must read f0 with no border.*compute_at"):
        sc.compile(second, sc.Schedule().on(first).compute_with())
    with pytest.raises(sc.ScheduleError, match="top is computed with its reader"):
        sc.compile(weighted_mean(), sc.Schedule().on("top").compute_with().unroll("k"))
