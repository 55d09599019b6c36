"""The emitted text builds for real GPUs, which needs the CUDA extra but no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filters import FUSED, S, correlation, pointwise, rolled, separable, source
from hypothesis import given, settings
from hypothesis import strategies as st
from machine_code import early_uses
from products import FEW_CHANNELS, GATHERED, MANY_CHANNELS, layer, patches
from random_algorithms import algorithms

import schedconv as sc
from schedconv import library, testing
from schedconv.ir.hardware import ARCHS
from schedconv.lower.gpu.barriers import reserved_barriers
from schedconv.runtime.cuda.nvrtc import (
    _compile,
    compile_cubin,
    compile_kernels,
    disassemble,
    find_tool,
    loses_its_stack,
    why_no_compiler,
)

ROOT = Path(__file__).parents[2]
nvrtc = pytest.importorskip("cupy", reason="CuPy is not installed").cuda.nvrtc


def build(func, schedule, arch):
    kernel = sc.compile(func, schedule, device="simulator", arch=arch)
    assert compile_cubin(kernel.source, kernel._variants.usual.target(arch)).startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ARCHS)
def test_every_architecture(arch):
    if ARCHS[arch].number not in nvrtc.getSupportedArchs():
        pytest.skip(f"this NVRTC does not know {arch}")
    build(correlation(3, "mirror", "float16"), rolled(), arch)
    build(pointwise(lambda a, b: sc.cast(sc.cast(a, "bfloat16") * sc.cast(b, "tf32"), "bfloat16"), "i8", "f4"), S, arch)
    build(separable(3), FUSED, arch)
    if ARCHS[arch].has_mma:
        build(layer(16, 24, 1), patches(24), arch)


@pytest.mark.parametrize(("channels", "schedule"), [(32, FEW_CHANNELS), (96, MANY_CHANNELS), (3, GATHERED)])
def test_ptxas_adds_no_fence_or_wait_of_its_own_to_a_wgmma(channels, schedule):
    log = _compile(source(layer(channels, 64), schedule), "sm_90a", log=True).decode()
    assert "registers" in log and "(C75" not in log, log


def test_no_load_goes_ahead_of_the_wait_for_the_last_kernel():
    """ptxas moves loads from restricted inputs there."""
    if not find_tool("nvdisasm"):
        pytest.skip("nvdisasm is not installed")
    image, weights = sc.Input("image", (70, 70), "float32"), sc.Input("weights", (3, 3), "float32")
    blur, schedule = library.correlate(image, weights), S.tile(y=8, x=32).overlap()
    before, wait, after = disassemble(source(blur, schedule), "sm_90").partition("ACQBULK")
    assert wait and "LDG" in after and "LDG" not in before and ".CONSTANT" not in after
    assert "wait_for_last_kernel" not in source(blur, schedule, "sm_80") + source(
        blur, schedule.place(weights, "constant")
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [14, 28])
def test_ptxas_leaves_the_totals_alone_until_their_wait(dtype, rows):
    """With no bias, and stores of single elements, only a conversion stands between the totals and memory."""
    if not find_tool("nvdisasm"):
        pytest.skip("nvdisasm is not installed")
    image, weights = sc.Input("image", (32, rows, rows, 128), dtype), sc.Input("weights", (128, 3, 3, 128), dtype)
    options = {"padding": 1, "layout": "NHWC", "output_layout": "NCHW", "then": lambda total: sc.cast(total, dtype)}
    schedule = S.tile(y=7, x=rows, f=64).slice(c=64).tensorize("f", ("y", "x"), "c", pitch=rows + 2).threads("f_part")
    schedule = schedule.stage(image, "shared", copy="bulk").pipeline("c_slice", 2).stage(weights, "global")
    schedule = schedule.stage(weights, "shared", at="kx", copy="bulk").pipeline("kx", 4)
    sass = disassemble(source(library.conv_layer(image, weights, **options), schedule), "sm_90a")
    assert early_uses(sass) == [] != early_uses(sass.replace("gsb0, 0x0", "gsb0, 0x1"))


def test_a_threads_array_is_filled_before_a_falling_index_reads_it():
    if not find_tool("nvdisasm"):
        pytest.skip("nvdisasm is not installed")
    (y, x), flipped = sc.axes(y=7, x=48), sc.Func("flipped")
    flipped[y, x] = sc.Input("a", (7, 24), "uint32")[y, 23 - x // 2]
    schedule = S.tile(y=8, x=12).persist(teams=2).split("turn", 5, outer="round")
    schedule = schedule.stage("a", "shared", at="round", per="team").stage("a", "registers", at="round")
    before, load, _ = disassemble(source(flipped, schedule.pipeline("round", 2)), "sm_90").partition("LDL")
    assert load and re.search(r"STL\S* \[R1\]", before), "the first element is stored too late"


@settings(max_examples=50)
@given(st.data())
def test_random_programs(data):
    func = data.draw(algorithms())
    build(func, data.draw(testing.schedules(func)), "sm_90")


def test_threads_may_be_the_first_to_compile(tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
from schedconv.runtime.cuda.nvrtc import compile_cubin
codes = ThreadPoolExecutor(8).map(lambda n: compile_cubin(f"__global__ void f{n}() {{}}", "sm_90"), range(8))
assert len(set(codes)) == 8
"""
    for attempt in range(3):  # a race
        own = {"SCHEDCONV_CACHE": str(tmp_path / str(attempt)), "CUDA_CACHE_DISABLE": "1"}
        subprocess.run([sys.executable, "-c", script], env=os.environ | own, cwd=ROOT, check=True)


@pytest.mark.parametrize("arch", ["sm_120", "sm_121"])
def test_a_bulk_copy_is_an_instruction_and_no_call_into_the_driver(arch):
    if reason := why_no_compiler(arch):
        pytest.skip(reason)
    text = source(correlation(3), S.tile(y=8, x=32).stage("image", "shared", copy="bulk"), arch)
    assert "bulk_copy(" in text and b"__cuda_syscall" not in compile_cubin(text, arch)


def in_teams(teams, rows, arch):
    """A team has a warp for each row."""
    schedule = S.tile(y=rows, x=32).persist(teams=teams).stage("image", "shared", per="team")
    return sc.compile(correlation(3), schedule, device="simulator", arch=arch)


@pytest.mark.parametrize(
    ("teams", "rows", "arch", "barriers"),
    [(2, 2, "sm_90", 3), (4, 4, "sm_90", 16), (4, 4, "sm_120", 5), (2, 1, "sm_120", 1), (2, 2, "sm_86", 16)],
)
def test_teams_reserve_all_barriers_only_where_that_costs_no_block(teams, rows, arch, barriers):
    kernel = in_teams(teams, rows, arch)
    assert reserved_barriers(kernel._variants.usual.launches[0]) == barriers
    reported = re.search(r"used (\d+) barriers", _compile(kernel.source, arch, log=True).decode())
    assert max(int(reported[1]), 1) == barriers


@pytest.mark.parametrize(("arch", "blocks"), [("sm_120", 24 // 3), ("sm_86", 24 // 16)])
def test_the_occupancy_counts_barriers(arch, blocks):
    report = in_teams(2, 2, arch).report(H=512, W=512, card="RTX 5090")
    assert (report.occupancy, report.occupancy_limit) == (blocks * 4 / 48, "barriers")
    assert any("barriers" in warning for warning in report.warnings) == (blocks == 1)


def test_a_card_that_nvrtc_does_not_know_gets_ptx():
    kept = sc.compile(correlation(3), rolled(), device="simulator")._variants
    (code,) = compile_kernels(kept.source(kept.usual), "sm_999", [0]).values()
    assert f".target sm_{max(nvrtc.getSupportedArchs())}\n".encode() in code and code.rstrip(b"\0\n").endswith(b"}")


START = "\n.text.f:\n  /*0000*/  LDC R1, c[0x0][0x28] ;\n  /*0010*/  VIADD R1, R1, 0xffffe300 ;\n"
THREAD, SPILL = "  /*0020*/  S2R R1, SR_TID.X ;\n", "  /*0030*/  STL.64 [R1+0x8], R4 ;\n"


def test_a_kernel_that_spills_through_an_overwritten_stack_pointer_is_told_apart():
    assert loses_its_stack(START + THREAD + SPILL)
    assert not loses_its_stack(START + SPILL) and not loses_its_stack(START + THREAD + START + SPILL)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_only_such_a_kernel_is_built_again_with_no_optimisation(arch, monkeypatch):
    schedule = S.tile(y=32, x=512).per_thread(y=2, x=8).unroll("ky", "kx").stage("image", "registers")
    text = source(correlation(7, shape=(64, 1024)), schedule, arch)
    assert "STL" in (usual := disassemble(text, arch)) and not loses_its_stack(usual)
    monkeypatch.setattr("schedconv.runtime.cuda.nvrtc.loses_its_stack", lambda sass: True)
    assert len(disassemble(text + "// again", arch)) > len(usual)
