"""Whole emitted programs, held to the files in golden/. `pytest --update-golden` rewrites those; read their diff."""

from pathlib import Path

import pytest
from filters import FUSED, SLICED, TILED, S, correlation, layer, pointwise, rolled, separable, sliding, source
from products import FEW_CHANNELS, MANY_CHANNELS
from products import layer as half_layer

import schedconv as sc
from schedconv import library, testing

GOLDEN = Path(__file__).with_name("golden")
H, W = sc.sizes("H W")


def diagonal():
    """Two axes of the input have one name."""
    (i, j, k), func = sc.axes(i=4, j=4, k=4), sc.Func("diagonal")
    func[i, j] = sc.sum(sc.Input("cube", (4, 4, 4), "float32")[i, i, k], k)
    return func


def energy():
    """Two sums share a read, behind two folding borders."""
    y, x, k = sc.axes(y=H, x=W, k=3)
    planes, grey, slope, func = sc.Input("planes", (2, H, W), "float32"), *map(sc.Func, ("grey", "slope", "energy"))
    grey[y, x] = planes[0, y, x] + planes[1, y, x]
    slope[y, x] = sc.sum(sc.border(grey, "reflect")[y + k - 1, x], k)
    read = sc.border(slope, "reflect")[y + k - 1, x]
    func[y, x] = sc.sum(read * read, k) + sc.sum(read * 2, k)
    return func


def long_rows():
    return library.fully_connected(*(sc.Input(name, (8, 40_000), "float32") for name in ("rows", "weights")))


def transposed():
    image, weights = sc.Input("image", (2, H, W), "float32"), sc.Input("weights", (2, 4, 3, 3), "float32")
    return library.conv_transpose(image, weights, stride=2, layout="CHW")


PACKED = S.tile(y=8, x=16, f=32).persist(teams=1).tensorize(("y", "x"), "f", "c").stage("weights", "global")
PACKED = PACKED.stage("weights", "shared").stage("image", "shared", per="team")
PROGRAMS = {  # an algorithm, a schedule, and an architecture if it is not sm_90
    "tiled": (correlation(), TILED),
    "sliding": (correlation(5, "reflect"), sliding()),
    "persistent_bulk": (correlation(5, "nearest", "float16"), rolled().persist()),
    "fused": (separable(), FUSED),
    "fused_behind_folds": (energy(), S.tile(y=8, x=32).on("slope").compute_at("shared")),
    "ring": (layer(), SLICED.pipeline("c_slice", 3)),
    "ring_longer_than_its_loop": (layer(4), SLICED.pipeline("c_slice", 4)),
    "slices_of_one": (layer(), S.tile(y=8, x=32).slice(c=1).stage("image", "shared", vector=1)),
    "repacked": (layer(), S.tile(x=64).stage("weights", "global", order=(1, 2, 3, 0))),
    "diagonal": (diagonal(), S.tile(i=4, j=4).stage("cube", "global", order=(2, 0, 1)).stage("cube", "shared")),
    "halves": (pointwise(lambda a, b: sc.minimum(sc.maximum(a, b), b), "float16", "float16"), S),
    "long_sum": (long_rows(), S.tile(n=8, f=8).per_thread(f=2)),
    "transposed": (transposed(), S.tile(f=4, y=8, x=8).per_thread(f=4)),
    "wgmma_teams": (half_layer(32, 64), FEW_CHANNELS),
    "wgmma_two_rings": (half_layer(96, 64), MANY_CHANNELS),
    "mma_sync": (half_layer(32, 32, shape=(1, 36, 48)), PACKED, "sm_80"),
}
BLOCK = S.tile(y=12, x=256).per_thread(y=3, x=32).vectorize("x").reorder("kx", "ky").slide("y", "ky", into="row")
C_PROGRAMS = {
    "plain": (correlation(3), S),
    "register_block": (correlation(5), BLOCK.stage("image", "shared")),
    "slices": (layer(), S.tile(f=4, x=16).per_thread(f=4).slice(c=2).stage("image", "shared")),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_text_is_as_recorded(name, request):
    path, text = GOLDEN / f"{name}.cu", source(*PROGRAMS[name])
    if request.config.getoption("update_golden"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.cpu
@pytest.mark.parametrize("name", C_PROGRAMS)
def test_the_c_is_as_recorded_and_right(name, request):
    func, schedule = C_PROGRAMS[name]
    path, text = GOLDEN / f"{name}.c", sc.compile(func, schedule, device="cpu", arch="avx2").source
    if request.config.getoption("update_golden"):
        path.write_text(text)
    assert text == path.read_text()
    testing.check(func, schedule, device="cpu", arch="avx2")


def test_each_file_has_its_program():
    files = {f"{name}.cu" for name in PROGRAMS} | {f"{name}.c" for name in C_PROGRAMS}
    assert {path.name for path in GOLDEN.iterdir()} == files


@pytest.mark.parametrize("name", ["diagonal", "fused_behind_folds", "halves", "ring_longer_than_its_loop"])
def test_the_values_are_right(name, device):
    testing.check(*PROGRAMS[name], device=device)


def test_a_maximum_of_bfloat16_is_one_call(device):
    func = pointwise(lambda a, b: sc.minimum(sc.maximum(a, b), b), "bfloat16", "bfloat16")
    assert "to_float" not in source(func, S).split("__global__")[1]
    testing.check(func, S, device=device)
