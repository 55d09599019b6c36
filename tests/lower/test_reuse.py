"""Shared buffers that take turns in the same bytes."""

from dataclasses import replace

import numpy as np
import pytest
from filters import S, whole

import schedconv as sc
from schedconv import testing
from schedconv.ir.bounds import less
from schedconv.ir.expr import Buffer, Const
from schedconv.ir.hardware import ARCHS
from schedconv.ir.index import Var, index
from schedconv.ir.program import BLOCK_INDEX, Call
from schedconv.ir.stmt import Barrier, Copy, For, If, Store, Team
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lower import lower
from schedconv.lower.gpu.reuse import share_bytes
from schedconv.runtime.simulator.host import HostProgram
from schedconv.runtime.simulator.machine import simulate
from schedconv.runtime.simulator.memory import SimulationFault

PIXELS = whole((21, 72))
TILE = S.tile(y=8, x=32)


def chain(stages, types=("float32",), skip=None):
    """Each stage reads the rows above and below. The last also reads the stage numbered `skip`."""
    H, W = sc.sizes("H W")
    funcs, (y, x) = [sc.Input("image", (H, W), "float32")], sc.axes(y=H, x=W)
    for n in range(stages):
        padded, func = sc.border(funcs[-1], "constant"), sc.Func(f"f{n}")
        value = sc.maximum(padded[y - 1, x], padded[y + 1, x] - 1)
        value = value + funcs[skip + 1][y, x] if skip is not None and n == stages - 1 else value
        func[y, x] = sc.cast(value, types[n % len(types)])
        funcs.append(func)
    return funcs[-1]


def fused(stages, start=TILE, copy=None, **where):
    for n in range(stages - 1):
        start = start.on(f"f{n}").compute_at("shared", **where)
    return start.on("f0").stage("image", "shared", copy=copy) if copy else start


def lowered(func, schedule, shape=PIXELS.shape):
    pipeline = pipeline_of(func)
    sizes = dict(zip(pipeline.sizes, shape))
    return lower(pipeline, schedule, ARCHS["sm_90"], Call(sizes, {}, frozenset())), sizes


def slots(func, schedule, shape=PIXELS.shape):
    found = {}
    for place in lowered(func, schedule, shape)[0].launches[0].shared:
        if place.buffer.name.endswith("_tile"):
            found.setdefault(place.offset, []).append(place.buffer.name.removesuffix("_tile"))
    return sorted(" ".join(sorted(names)) for names in found.values())


@pytest.mark.parametrize("copy", ["plain", "async", "bulk"])
def test_a_chain_takes_two_boxes_of_which_one_held_the_input(device, copy):
    func, schedule = chain(6), fused(6, copy=copy)
    assert slots(func, schedule) == slots(func, schedule, (21, 71)) == ["f0 f2 f4", "f1 f3 image"]
    report = sc.compile(func, schedule, device="simulator", arch="sm_90").report(H=21, W=72)
    assert report.shared_bytes == (20 + 18) * 32 * 4 + 8 * (copy == "bulk")
    testing.check(func, schedule, {"image": PIXELS}, device=device)


def test_buffers_of_several_types_share_bytes(device):
    func, schedule = chain(7, ("int8", "float64", "int16")), fused(7, copy="plain")
    assert len(slots(func, schedule)) < 4
    testing.check(func, schedule, {"image": PIXELS}, device=device)


def test_a_func_that_is_read_again_keeps_its_bytes(device):
    func, schedule = chain(6, skip=0), fused(6)
    assert slots(func, schedule) == ["f0", "f1 f3", "f2 f4"]
    testing.check(func, schedule, {"image": PIXELS}, device=device)


@pytest.mark.parametrize(
    ("copy", "depth", "expected"),
    [
        ("async", 1, ["f0 f2", "f1 f3 image"]),
        ("bulk", 1, ["f0 f2", "f1 f3", "image"]),
        ("async", 2, ["f0 f2", "f1 f3", "image"]),
    ],
)
def test_a_chain_in_a_loop(device, copy, depth, expected):
    start = TILE.persist().pipeline("turn", depth) if depth > 1 else TILE.persist()
    func, schedule = chain(5), fused(5, start, copy)
    assert slots(func, schedule) == expected
    testing.check(func, schedule, {"image": PIXELS}, device=device)


def test_the_limit_counts_reused_bytes_once():
    assert len(slots(chain(9), fused(9, S.tile(y=128, x=128).per_thread(y=16)))) == 2
    with pytest.raises(sc.ScheduleError, match=r"needs 294912 bytes .* = 146432, whose bytes also serve 6 more\)"):
        lowered(chain(9), fused(9, S.tile(y=129, x=256).per_thread(y=43)))


def test_a_kernel_with_nothing_to_reuse_keeps_its_static_arrays():
    assert "arena" not in sc.compile(chain(2), fused(2, copy="plain"), device="simulator").source


A, B, OUT = (Buffer(name, np.dtype("float32"), (index(4),), "shared") for name in ("a", "b", "out"))
FILL_A, FILL_B = (Store(buffer[[0]], Const.of(0, buffer.dtype)) for buffer in (A, B))
READ_A, READ_B = (Store(OUT[[0]], buffer[[0]]) for buffer in (A, B))
SYNC, STEP, SOME_BLOCKS = Barrier(), Var("step", index(3)), (less(index(BLOCK_INDEX[0]), 1),)
USE_A, USE_B = (FILL_A, SYNC, READ_A), (FILL_B, SYNC, READ_B)


@pytest.mark.parametrize(
    ("body", "shares"),
    [
        ((*USE_A, SYNC, *USE_B), True),
        ((*USE_A, *USE_B), False),
        ((*USE_A, Barrier(Team((STEP,), 32)), *USE_B), False),
        ((*USE_A, If(SOME_BLOCKS, (SYNC,)), *USE_B), False),
        ((If(SOME_BLOCKS, (*USE_A, SYNC, *USE_B)),), True),
        ((If(SOME_BLOCKS, (*USE_A, SYNC, *USE_B), (*USE_A, *USE_B)),), False),
        ((For(STEP, (*USE_A, SYNC, *USE_B)),), False),
        ((For(STEP, (If(SOME_BLOCKS, (*USE_A, SYNC, *USE_B)),)),), False),
        ((For(STEP, (*USE_A, SYNC, *USE_B, SYNC)),), True),
        ((FILL_A, For(STEP, (SYNC, READ_A, SYNC, *USE_B, SYNC))), False),
        ((Copy(A[[0]], OUT[[0]], 1, asynchronous=True), SYNC, *USE_B), False),
    ],
)
def test_only_a_barrier_of_the_block_on_every_path_parts_two_buffers(body, shares):
    assert ([A, B] in share_bytes(body, {A, B}, set())) == shares


def test_a_bulk_copy_goes_over_no_used_bytes():
    assert share_bytes((*USE_A, SYNC, *USE_B), {A, B}, {B}) == [[A], [B]]


def misplaced(func, schedule, moved, onto, shift=0):
    """The program with one buffer put over another, and what it is run with."""
    program, sizes = lowered(func, schedule)
    (launch,) = program.launches
    offset = next(place.offset for place in launch.shared if place.buffer.name == f"{onto}_tile") + shift
    shared = [replace(p, offset=offset) if p.buffer.name == f"{moved}_tile" else p for p in launch.shared]
    program = replace(program, launches=(replace(launch, shared=tuple(shared), dynamic_shared=True),))
    return program, {"image": PIXELS, func.name: np.empty_like(PIXELS)}, sizes


@pytest.mark.parametrize(
    ("func", "schedule", "move", "fault"),
    [
        (chain(4), fused(4), ("f1", "f0"), ("race", "f0_tile")),
        (chain(4, ("float32", "int8", "float32", "float32")), fused(4), ("f1", "f0", 1001), ("race", "f0_tile")),
        (chain(5, skip=0), fused(5), ("f2", "f0"), ("overwritten", "f0_tile")),
        (chain(4), fused(4, TILE.persist().pipeline("turn", 2), "async"), ("f1", "image"), ("race", "image_tile")),
    ],
)
def test_the_simulator_finds_a_wrong_overlap(func, schedule, move, fault):
    with pytest.raises(SimulationFault) as caught:
        simulate(*misplaced(func, schedule, *move))
    assert (caught.value.kind, caught.value.name) == fault


@pytest.mark.host
@pytest.mark.parametrize(("onto", "right"), [("f3", True), ("f0", False)])
def test_a_wrong_overlap_gives_wrong_values_on_the_host(onto, right):
    program, arrays, sizes = misplaced(func := chain(5, skip=0), fused(5), "f1", onto)
    HostProgram(program).run(arrays, sizes, ())
    assert np.array_equal(arrays["f4"], sc.reference(func, image=PIXELS)) == right


@pytest.mark.parametrize("vector", [1, 2])
def test_a_chain_in_place_takes_one_box(device, vector):
    def schedule(in_place):
        made = TILE
        for n in range(3):
            made = made.on(f"f{n}").compute_at("shared", in_place=in_place).per_thread(y=2, x=vector)
            made = made.vectorize("x") if vector > 1 else made
        return made

    func = chain(4)
    launches = (sc.compile(func, schedule(each), arch="sm_90")._variants.usual.launches for each in (False, True))
    assert [launch.shared_bytes for (launch,) in launches] == [(14 + 12) * 32 * 4, 14 * 32 * 4]
    got = sc.compile(func, schedule(True), device=device)(image=PIXELS)
    np.testing.assert_array_equal(got, sc.reference(func, image=PIXELS))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda: TILE.on("f0").compute_at("registers", in_place=True), 'a whole block.s "shared"'),
        (lambda: TILE.on("f0").compute_at("shared", in_place=1), "True or False"),
        (lambda: S.tile(y=32, x=32).on("f0").compute_at("shared", in_place=True), "1088 points.*per_thread"),
    ],
)
def test_in_place_is_refused_with_a_way_out(schedule, message):
    with pytest.raises(sc.ScheduleError, match=message):
        sc.compile(chain(2), schedule(), arch="sm_90")
