"""Schedules as values, and the errors for those that do not fit."""

import pickle

import numpy as np
import pytest
from filters import BASIC, FUSED, TILED, S, correlation, layer, pointwise, rolled, separable

import schedconv as sc


def test_a_schedule_is_an_immutable_value_that_stores_names():
    y, ky = sc.axes(y=8, ky=3)
    image = sc.Input("image", (8,), "float32")
    by_object = BASIC.reorder(ky, y).stage(image, "shared", at=ky, vector=np.int64(4))
    by_name = BASIC.reorder("ky", "y").stage("image", "shared", vector=4, at="ky")
    assert by_object == by_name and hash(by_object) == hash(by_name)
    assert (len(BASIC), len(by_name)) == (1, 3)
    assert pickle.loads(pickle.dumps(by_name)) == by_name


@pytest.mark.parametrize(
    "schedule", [S, FUSED, rolled(), S.tile(**{"a b": 2, "größe": 1, "class": 3}).on('"\\\n').on()]
)
def test_a_schedule_prints_as_the_python_that_builds_it(schedule):
    assert eval(str(schedule)) == schedule


def test_an_error_gives_the_line_the_directive_the_arithmetic_and_a_way_out():
    schedule = BASIC.stage("image", "shared", block="input")
    line = test_an_error_gives_the_line_the_directive_the_arithmetic_and_a_way_out.__code__.co_firstlineno + 1
    with pytest.raises(sc.ScheduleError) as caught:
        sc.compile(correlation(), schedule, device="simulator")
    assert str(caught.value) == (
        f'{__file__}:{line}: stage("image", "shared", block="input"): '
        "a 32x32 tile plus its halo needs 36x36 = 1296 threads; sm_90 allows 1024; use tile(y=28, x=28)"
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: S.tile(y=0), "1 or more, not 0"),
        (lambda: S.tile(y=True), "not True"),
        (lambda: S.tile(y=8.0), "not 8.0"),
        (lambda: S.tile(32), "its loop's name"),
        (lambda: S.fuse("y", "x"), "into="),
        (lambda: S.tile(), "at least one"),
        (lambda: S.split("x", sc.sizes("W")[0], outer="o"), "not W"),
        (lambda: S.unroll(3), "expected an axis"),
        (lambda: S.stage("image", "local"), "'shared', 'registers'"),
        (lambda: S.stage("image", "shared", copy="tma"), "'plain', 'async', 'bulk'"),
        (lambda: S.stage("image", "shared", vector=3), "power of two"),
        (lambda: S.stage("image", "registers", copy="async"), "and not copy="),
        (lambda: S.place("weights", "texture"), "'constant', 'parameter'"),
        (lambda: sc.Schedule(correlation()), "takes no arguments"),
        (lambda: sc.compile(correlation(), "tile"), "expected an sc.Schedule"),
    ],
)
def test_a_misspelt_directive_is_refused_at_once(mistake, message):
    with pytest.raises(sc.ScheduleError, match=message):
        mistake()


BLUR, TWO = correlation(), separable()
EIGHT = S.tile(y=8, x=8)


@pytest.mark.parametrize(
    ("func", "schedule", "message"),
    [
        (BLUR, S.tile(z=4), "unknown loop 'z'; the serial loops of blur are y, x, ky, kx"),
        (BLUR, S.stage("imgae", "shared"), "the tensors are image, weights, blur"),
        (BLUR, S.on("rows"), "the Funcs are blur"),
        (BLUR, S.tile(ky=2), "ky is a reduction loop"),
        (BLUR, S.tile(y=64, x=32), "64x32 = 2048 threads; sm_90 allows 1024"),
        (BLUR, S.threads("x"), "runs to W, known only at the call"),
        (BLUR, S.unroll("x"), "cannot be unrolled fully"),
        (BLUR, S.per_thread(x=4), "must be bound to threads"),
        (BLUR, S.split("x", 4), "two names"),
        (BLUR, S.split("x", 4, outer="ky"), "already has a loop named 'ky'"),
        (BLUR, S.fuse("x", "kx", into="f"), "cannot be one"),
        (BLUR, S.fuse("ky", "kx", into="k", pitch=4), "up to 4; these are 5x5"),
        (BLUR, S.reorder("ky", "y"), "x is inside the reduction"),
        (BLUR, S.reorder("ky", "ky"), "named twice"),
        (BLUR, S.slice(x=4), "those of blur are ky, kx"),
        (BLUR, S.inline(), "blur is an output"),
        (BLUR, BASIC.reorder("y", "ky"), "y is bound to threads"),
        (BLUR, BASIC.stage("image", "shared", at="x"), "x is bound to threads"),
        (BLUR, BASIC.cache_halo("image"), "no shared stage"),
        (BLUR, BASIC.place("image", "constant"), "HxW elements, and only an array of a fixed size"),
        (BLUR, BASIC.place("weights", "constant").place("weights", "parameter"), "already placed"),
        (BLUR, BASIC.stage("image", "shared", vector=8), "32 bytes"),
        (BLUR, S.tile(y=4, x=6).stage("image", "shared", vector=4), "not on a boundary of 4 elements"),
        (BLUR, S.stage("image", "shared"), "give blur a tile first"),
        (BLUR, S.blocks("y").stage("image", "shared"), "no fixed size.*range of x.*tile or slice"),
        (BLUR, S.tile(y=64, x=64).per_thread(y=4).stage("image", "shared", block="input"), "a 64x64 tile.*y=28, x=28"),
        (BLUR, BASIC.vectorize("x"), r"per_thread\(x=4\)"),
        (BLUR, BASIC.stage("image", "registers").stage("image", "shared", at="ky"), "in registers by then"),
        (BLUR, BASIC.per_thread(y=2).vectorize("y"), "lie W elements apart"),
        (BLUR, S.tile(y=4, x=12).per_thread(x=3).vectorize("x"), "no vector fits x, of extent 3"),
        (correlation(shape=(9, 5)), EIGHT.per_thread(x=4).vectorize("x"), "of 9x5 elements"),
        (BLUR, EIGHT.per_thread(y=2).slide("y", "kx", into="row"), "no read of blur has an index that adds y and kx"),
        (BLUR, S.tile(y=512, x=512).per_thread(y=64, x=64), "64x64 = 4096 registers"),
        (BLUR, BASIC.split("kx", 10**9, outer="o").unroll("kx"), r"unroll to [\d,]{13} statements"),
        (
            BLUR,
            S.tile(y=256, x=256).per_thread(y=8, x=8).stage("image", "shared"),
            "260x264 x 4 = 274560.*allows 232448",
        ),
        (
            layer(64, 64),
            S.place("weights", "constant"),
            "64x64x3x3 x 4 = 147456 bytes; constant memory has room for 65536",
        ),
        (layer(32, 32), S.place("weights", "parameter"), "36864 bytes; parameter memory"),
        (TWO, EIGHT.on("rows").compute_at("shared", at="row"), 'the choices are no at=, at="k"'),
        (TWO, EIGHT.on("rows").compute_at("shared").tile(y=2), "rows is fused"),
        (TWO, EIGHT.on("rows").compute_at("registers").per_thread(y=2), "one thread computes all"),
        (TWO, EIGHT.on("rows").inline().unroll("k"), "rows is inlined"),
        (TWO, EIGHT.stage("rows", "shared").on("rows").inline(), "nothing to copy"),
        (TWO, EIGHT.stage("image", "shared"), r"on\(func\) at a reader: rows"),
        (TWO, EIGHT.stage("rows", "registers").on("rows").compute_at("shared", at="k"), "computed further in"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused_by_compile(func, schedule, message):
    with pytest.raises(sc.ScheduleError, match=rf"\.py:\d+: .*{message}"):
        sc.compile(func, schedule, device="simulator")


@pytest.mark.parametrize(("arch", "fits"), [("sm_75", False), ("sm_80", True), ("sm_86", False), ("sm_120", False)])
def test_shared_memory_is_checked_for_the_architecture(arch, fits):
    schedule = S.tile(y=128, x=256).per_thread(y=8, x=4).stage("image", "shared")
    if fits:
        assert "139392 bytes of dynamic" in sc.compile(BLUR, schedule, device="simulator", arch=arch).source
    else:
        with pytest.raises(sc.ScheduleError, match=f"139392 bytes of shared memory.*{arch} allows"):
            sc.compile(BLUR, schedule, device="simulator", arch=arch)


def test_unknown_devices_and_architectures_list_the_known_ones():
    with pytest.raises(sc.ArgumentError, match="sm_75, sm_80"):
        sc.compile(BLUR, TILED, device="simulator", arch="sm_60")
    with pytest.raises(sc.ArgumentError, match="cuda, cpu, simulator, host"):
        sc.compile(pointwise(abs, "int8"), device="gpu")
