"""Operands with either axis innermost, in panels, from one array, and with several summed axes as k."""

import re

import numpy as np
import pytest
from filters import S, source
from products import ARCHS, check, filter_gradient, gram, laid_out, skip_unless_runs

import schedconv as sc


def body(func, schedule, arch="sm_90"):
    return source(func, schedule, arch).rsplit("__global__", 1)[1]


def staged(schedule, *tensors, **options):
    for tensor in tensors or ("left", "right"):
        schedule = schedule.stage(tensor, "shared", **options)
    return schedule


@pytest.mark.matrix
@pytest.mark.parametrize("copy", ["bulk", "async"])
@pytest.mark.parametrize("layout", ["NT", "TN", "TT"])
def test_a_descriptor_reads_either_layout_in_place(device, layout, copy):
    func = laid_out(136, 200, 88, layout)
    schedule = S.tile(i=128, j=128).slice(k=32).tensorize("i", "j", "k").threads("i_part")
    schedule = staged(schedule, copy=copy).pipeline("k_slice", 3)
    text = body(func, schedule)
    assert (
        text.count("transposed_descriptor<128, 1024") == layout.count("T")
        and "Gather" not in text
        and "fragments" not in text
    )
    check(func, schedule, device, "sm_90")


@pytest.mark.parametrize(("columns", "swizzle"), [(8, 32), (24, 64), (48, 128), (80, 32), (96, 64), (256, 128)])
def test_rows_are_cut_into_the_widest_panels_that_divide_them(device, columns, swizzle):
    func = laid_out(64, 2 * columns - 8, 48, "TT", "bfloat16")
    schedule = staged(S.tile(i=64, j=columns).tensorize("i", "j", "k"), copy="bulk")
    assert re.search(rf"transposed_descriptor<{swizzle}, {8 * swizzle}, \d+>\(right_tile", body(func, schedule))
    check(func, schedule, device, "sm_90")


def test_a_tile_past_the_end_of_the_array_still_gets_whole_panels(device):
    func, schedule = laid_out(64, 136, 32, "TT"), staged(S.tile(i=64, j=192).tensorize("i", "j", "k"), copy="bulk")
    assert "bulk_copy<3, 64>" in body(func, schedule)
    check(func, schedule, device, "sm_90")


@pytest.mark.parametrize(("dtype", "terms"), [("float16", 192), ("float16", 96), ("int8", 256)])
def test_a_long_row_of_terms_is_read_from_panels(device, dtype, terms):
    func, schedule = laid_out(70, 20, terms, "NN", dtype), S.tile(i=64, j=20).tensorize("i", "j", "k")
    text = body(func, schedule := staged(schedule, copy="bulk"))
    assert text.count("bulk_copy<") == text.count("descriptor<") == 2
    check(func, schedule, device, "sm_90")


@pytest.mark.parametrize("layout", ["NT", "TN", "TT"])
def test_ldmatrix_transposes(device, layout):
    func, schedule = laid_out(40, 56, 40, layout), S.tile(i=32, j=24).slice(k=32).tensorize("i", "j", "k", rows=16)
    text = body(func, schedule := staged(schedule, copy="async"), "sm_80")
    assert ("load_first_transposed" in text) == (layout[0] == "T")
    assert ("load_second_transposed" in text) == ("load_last_transposed" in text) == (layout[1] == "T")
    check(func, schedule, device, "sm_80")


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("columns", [64, 136])
def test_one_array_is_both_factors(device, arch, columns):
    schedule = S.tile(i=64, j=64).slice(k=32).tensorize("i", "j", "k").stage("a", "shared", copy="bulk")
    func, schedule = gram(70, columns), schedule.pipeline("k_slice", 2)
    assert body(func, schedule, arch).count("auto fill_") == 2
    check(func, schedule, device, arch)


def test_reads_that_no_one_box_holds_get_a_box_each(device):
    func, schedule = gram(20, 20, "float32"), S.tile(i=8, j=8).slice(k=8).stage("a", "shared")
    assert body(func, schedule).count("// Copy 8x8") == 2
    check(func, schedule, device, "sm_80")


PATCHES = S.tile(f=64, ky=3, kx=3, c=64).slice(n=1, y=4, x=8)
# The taps of a row lie a pixel apart, which a descriptor takes for the distance between its panels.
DESCRIBED = staged(PATCHES.tensorize("f", ("kx", "c"), ("y", "x"), pitch=64), "g", "image", copy="bulk")
MASKED = staged(PATCHES.per_thread(kx=3).tensorize("c", "f", ("y", "x")), "g", "image", copy="bulk")


def test_a_filter_gradient_takes_patches_of_pixels_as_k(device):
    func, schedule = filter_gradient((2, 8, 16), 64, 72), DESCRIBED.pipeline("x_slice", 3)
    assert "transposed_descriptor<128, 1280, 128>(image_tile" in body(func, schedule)
    check(func, schedule, device, "sm_90")


@pytest.mark.parametrize("arch", ARCHS)
def test_dead_steps_are_zeroed_behind_ldmatrix(device, arch):
    """The last column of the image lies in dead steps of the first tap, which must not see its infinities."""
    skip_unless_runs(device, arch)
    func, image, g = filter_gradient((1, 5, 7), 64, 16), np.ones((1, 5, 7, 64)), np.ones((1, 5, 7, 16))
    image[:, :, -1] = np.inf
    inputs = {"image": image.astype("float16"), "g": g.astype("float16")}
    assert "load_first_transposed" in body(func, MASKED, arch)
    assert np.isfinite(sc.reference(func, **inputs)[:, :, 0]).all()
    check(func, MASKED, device, arch, inputs)
    check(func, MASKED, device, arch)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("terms", [17, 64, 200])
@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize("options", [{"pad": 0}, {"pad": 3}, {"order": (0, 1)}, {"order": (1, 0)}], ids=str)
def test_advice_on_an_operand_works_when_followed(dtype, terms, layout, options):
    func, start = laid_out(64, 24, terms, layout, dtype), S.tile(i=64, j=24).tensorize("i", "j", "k")
    for _ in range(3):
        try:
            return check(func, start.stage("right", "shared", **options), "simulator", "sm_90")
        except sc.ScheduleError as error:
            advice = str(error)
        if "leave out pad=" in advice:
            assert "pad" in options
            options = {name: value for name, value in options.items() if name != "pad"}
        else:
            assert "last with order=" in advice
            options = options | {"order": (1, 0) if layout == "NT" else (0, 1)}
    pytest.fail(advice)
