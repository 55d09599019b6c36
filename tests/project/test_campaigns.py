"""A few cases of the long campaign and of the fuzzer, and proof that each notices a fault."""

import itertools
import os
import subprocess
import sys

import campaign
import fuzz_text
import matrices
import numpy as np
import pytest
import racecheck
from random_cases import Case

import schedconv as sc
from schedconv.runtime.simulator.host import find_compiler


def test_the_campaigns_first_cases_are_right():
    counts, faults = campaign.judge_all("simulator", range(50))
    assert not faults
    assert counts["right"] >= 15 and counts["ragged"] >= 5


@pytest.mark.cpu
def test_sums_that_cancel_past_float32s_whole_numbers_are_judged_to_rounding():
    assert campaign.judge("cpu", 8005111)[0] == "right"


@pytest.mark.cpu
def test_the_first_cases_on_the_cpu_are_right_under_address_sanitizer():
    if not (settings := campaign.address_sanitizer()):
        pytest.skip("the C compiler has no AddressSanitizer to preload")
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}

    def run(program):
        return subprocess.run([sys.executable, "-c", program], env=os.environ | settings | paths, capture_output=True)

    done = run("import campaign; n, faults = campaign.judge_all('cpu', range(30)); print(n['right'] >= 12, faults)")
    assert done.stdout.strip() == b"True {}", done.stderr
    # With the test of its tail gone, a kernel stores past its array.
    done = run("""
import schedconv as sc, schedconv.lower.nests.directives as directives
directives.less = lambda left, right: directives.equal(0, 0)
f, (i,) = sc.Func("f"), sc.axes(i=9)
f[i] = i
sc.compile(f, sc.Schedule().tile(i=16), device="cpu")()""")
    assert b"AddressSanitizer" in done.stderr and b"WRITE of size" in done.stderr


def test_the_campaign_notices_a_wrong_value(monkeypatch):
    reference = sc.reference

    def off(func, **inputs):
        right = reference(func, **inputs)
        return tuple(each == 0 for each in right) if isinstance(right, tuple) else right == 0

    monkeypatch.setattr(sc, "reference", off)
    counts, faults = campaign.judge_all("simulator", range(5))
    assert faults and not counts["right"]


@pytest.mark.skipif(not find_compiler(), reason="there is no C++ compiler")
def test_a_billion_waits_at_barriers_on_the_host_are_too_slow_and_no_hang(monkeypatch):
    a, (n, k), out = sc.Input("a", (1024, 2**10), "float32"), sc.axes(n=1024, k=2**20), sc.Func("out")
    out[n] = sc.sum(a[n, k % 2**10], k)
    schedule = sc.Schedule().tile(n=1024).slice(k=1).stage(a, "shared")
    case = Case(out, schedule, "sm_90", {"a": np.ones((1024, 2**10), "float32")})
    monkeypatch.setattr(campaign, "case_of", lambda *_: case)
    monkeypatch.setattr(sc, "reference", lambda *_, **__: np.full(1024, 2**20, "float32"))
    assert campaign.judge_all("host", [0]) == ({"too slow": 1}, {})


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory reads /proc")
def test_the_fuzzers_first_texts_are_read_or_refused():
    run = subprocess.run([sys.executable, fuzz_text.__file__, "--cases", "300"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    read, refused = (int(part.split()[0]) for part in run.stdout.split(";")[:2])
    assert read > 30 and read + refused == 300


def test_the_fuzzer_notices_an_error_with_no_place(monkeypatch, tmp_path):
    def load(path):
        raise sc.AlgorithmError("somewhere")

    monkeypatch.setattr(sc, "load", load)
    with pytest.raises(AssertionError, match="no place"):
        fuzz_text.judge(tmp_path / "case.conv")


def test_the_kernels_for_racecheck_are_right_and_are_what_their_names_say():
    calls = {"wgmma": "wgmma(", "mma.sync": "mma(", "teams": "sync_", "bulk": "ring_wait(", "async": "async_wait_but<"}
    calls |= {"lags": "wgmma_wait<1>", "plain loads": "refill_fence("}
    for name in racecheck.CASES:
        text, fault = racecheck.run(name, "simulator")
        assert not fault and [word for word, call in calls.items() if word in name and f"  {call}" not in text] == [], (
            name
        )


def test_a_thinned_matrix_has_every_value_in_the_fewest_cases():
    chosen = matrices.covering(list(itertools.product("ab", "abcde", "xyz")), "seed")
    assert len(chosen) == 5 and [set(values) for values in zip(*chosen)] == [set("ab"), set("abcde"), set("xyz")]
