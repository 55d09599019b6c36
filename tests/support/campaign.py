"""The long campaign: random cases by the thousand. An accepted schedule must give the reference exactly."""

import argparse
import faulthandler
import itertools
import multiprocessing
import os
import shlex
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

from limits import TooSlow, limited
from random_algorithms import IMAGING
from random_cases import make_case

import schedconv as sc
from schedconv import testing
from schedconv.ir.hardware import ARCHS, ISAS
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import given_sizes
from schedconv.lower.inline import inline_funcs
from schedconv.lower.nests.loops import Loops
from schedconv.lower.nests.scheduling import apply_directive, spread
from schedconv.lower.plan import make_plan
from schedconv.lower.siblings import join_outputs, join_readers
from schedconv.runtime.cpu.compiler import find_compiler
from schedconv.runtime.cuda.device import card_arch, why_no_gpu
from schedconv.tools import checking

CASES = {"simulator": 80_000, "host": 5_000, "cpu": 20_000, "cuda": 3_000}
KINDS = "ragged", "gradients", "automatic", "on real values too"
REAL = 5  # one case in so many is also run on real values
DIRECTIVES = [name for name in vars(sc.Schedule) if not name.startswith("_") and name != "parse"]
BATCHES = 25, 200  # the least and the most cases for one process
MOST_STATEMENTS = 4_000
MOST_SECONDS = 120  # for one case; then it counts as a hang


def case_of(device, number):
    newest = card_arch() if device == "cuda" else "sm_90"
    older = ("sm_80",) * (newest != "sm_75") + ("sm_75",)
    return make_case(f"{device} {number}", (newest, newest, newest, *older), IMAGING * (number % 3 == 2))


def kernel_of(case, device, number):
    """A CPU must take what a GPU does, and takes more. An automatic schedule is never refused."""
    arch = list(ISAS)[number % len(ISAS)] if device == "cpu" else case.arch
    sizes = case.inputs["sizes"] if number % 2 else None
    try:
        return sc.compile(case.func, case.schedule, device=device, arch=arch, sizes=sizes)
    except sc.ScheduleError as error:
        assert case.schedule is not None, f"the automatic schedule is refused: {error}"
        if device != "cpu":
            raise
        sc.compile(case.func, case.schedule, device="simulator", arch=case.arch)
        raise AssertionError(f"only the CPU refuses it: {error}") from None


def address_sanitizer():
    """The environment in which a new process builds its kernels with AddressSanitizer; None if there is none."""
    command = find_compiler().command
    library = subprocess.run([*command, "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    settings = {"CC": shlex.join([*command, "-fsanitize=address"]), "ASAN_OPTIONS": "detect_leaks=0"}
    return settings | {"LD_PRELOAD": library} if os.path.isabs(library) else None


def judge(device, number, sanitized=False):
    """What to count for the case. A fault raises."""
    case = case_of(device, number)
    try:
        kernel = kernel_of(case, device, number)
        if sanitized and device == "cuda" and "wgmma" in kernel.source and "gdesc[URZ]" in kernel.sass:
            return ["left out"]  # ptxas's stand-in for a product whose totals are all dead reads address 0
        fault = checking.fault(kernel, case.inputs, want := sc.reference(case.func, **case.inputs), 0)
        # The first two may divide, and so round.
        if fault and (case.is_gradient or case.schedule is None or outgrows_floats(want)):
            fault = checking.lost_precision(kernel, case.inputs)
        if real := not fault and number % REAL == 1:
            fault = checking.lost_precision(kernel, checking.real_inputs(pipeline_of(case.func), case.inputs))
    except sc.ScheduleError:
        return ["refused"]
    except TooSlow:
        return ["too slow"]
    assert not fault, fault
    assert sc.Schedule.parse(str(kernel.schedule)) == kernel.schedule
    ragged = device != "cpu" and case.schedule is not None and is_ragged(case)
    kinds = zip(KINDS, (ragged, case.is_gradient, case.schedule is None, real))
    return ["right", *(kind for kind, holds in kinds if holds), *{each.name for each in kernel.schedule._directives}]


def outgrows_floats(results):
    """Whether a float holds a number too large for whole ones to be exact, as after an unsigned difference."""
    arrays = results if isinstance(results, tuple) else (results,)
    return any(a.dtype == "float32" and (abs(a) > 2**24).any() for a in arrays)


def is_ragged(case):
    """Whether the output takes several tiles, and the last one has points past the edge."""
    pipeline, arch = pipeline_of(case.func), ARCHS[case.arch]
    plan = make_plan(pipeline, case.schedule, arch)
    definition = join_readers(plan, join_outputs(plan, inline_funcs(plan, {})))[pipeline.output]
    directives = plan.loops[pipeline.output]
    loops = Loops(definition, pipeline.output.shape, "global", arch)
    for directive in itertools.takewhile(lambda d: d.name not in ("persist", "mma", "tensorize", "slide"), directives):
        apply_directive(loops, directive)
    if not loops.block_loops:
        spread(loops)
    sizes = given_sizes(pipeline, case.inputs["sizes"])
    last = sizes | {var: var.extent.evaluate(sizes) - 1 for var in loops.counters}
    blocks = {loop.var for loop in loops.block_loops}
    edges = [test for test in loops.tests[False] if test.symbols & blocks and test.symbols <= last.keys()]
    return any(last[var] for var in blocks) and not all(test.evaluate(last) for test in edges)


def judge_all(device, numbers, sanitized=False):
    counts, faults = Counter(), {}
    with mock.patch("schedconv.ir.program.MOST_PERSISTENT_BLOCKS", 3 if device == "cuda" else 8192):  # several turns
        for number in numbers:
            faulthandler.dump_traceback_later(MOST_SECONDS, exit=True, file=sys.__stderr__)
            try:
                with limited(MOST_STATEMENTS, MOST_SECONDS / 2):  # before slowness could pass for a hang
                    counts.update(judge(device, number, sanitized))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                faults[number] = f"{type(error).__name__} in {place.name}: {str(error)[:200]}"
                if device == "cuda":  # after a failed launch, every call of the process fails
                    break
            finally:
                faulthandler.cancel_dump_traceback_later()
    return counts, faults


def judge_apart(device, numbers, sanitized):
    """In a process of their own, so that a crash or a hang is laid to its case."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(judge_all, device, numbers, sanitized).result()
    except BrokenProcessPool:
        if len(numbers) == 1:
            return Counter(), {numbers[0]: "it crashed or hung"}
    counts, faults = zip(*(judge_apart(device, [number], sanitized) for number in numbers))
    return sum(counts, Counter()), {number: fault for each in faults for number, fault in each.items()}


def campaign(device, cases, first, jobs, sanitized):
    """Goes on until that many were accepted. Returns whether none had a fault."""
    counts, faults, running, began = Counter(), {}, set(), time.monotonic()
    batch = sorted((*BATCHES, cases // (2 * jobs)))[1]
    batches = (range(start, start + batch) for start in itertools.count(first, batch))
    with ThreadPoolExecutor(jobs) as pool:
        while True:
            # About half of the cases are accepted.
            while len(running) < jobs and counts["right"] + len(faults) + len(running) * batch // 2 < cases:
                running.add(pool.submit(judge_apart, device, next(batches), sanitized))
            if not running:
                break
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for more, found in (future.result() for future in done):
                counts, faults = counts + more, faults | found
                for number, fault in found.items():
                    print(f"\r--device {device} --show {number}: {fault}", flush=True)
            print(f"\r{device}: {counts['right']:,} of {cases:,}", end="", file=sys.stderr, flush=True)
    print(
        f"\r{device}: {counts['right']:,} right; "
        f"{len(faults)} faults; {counts['refused']:,} refused; {counts['too slow']:,} too slow; "
        f"{counts['left out']:,} left out; {time.monotonic() - began:.0f} s\n  "
        + ", ".join(f"{name} {counts[name]:,}" for name in (*KINDS, *DIRECTIVES))
    )
    return not faults


def show(device, number):
    """Fails as the case does, with its schedule cut down."""
    case = case_of(device, number)
    if device == "cpu" or case.schedule is None:
        case.schedule, case.arch = (kernel := kernel_of(case, device, number)).schedule, kernel.arch
    print(case.schedule, case.arch, case.inputs["sizes"])
    print(sc.compile(case.func, sc.Schedule(), device=device, arch=case.arch).loops)
    testing.check(case.func, case.schedule, case.inputs, device=device, arch=case.arch, tolerance=0)
    kernel = sc.compile(case.func, case.schedule, device=device, arch=case.arch)
    print(checking.lost_precision(kernel, checking.real_inputs(pipeline_of(case.func), case.inputs)) or "right")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", choices=CASES, help="by default, each that there is")
    parser.add_argument("--cases", type=int, help=f"accepted ones on each device; by default {CASES}")
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--sanitized", action="store_true", help="for compute-sanitizer; on the CPU, under AddressSanitizer"
    )
    parser.add_argument("--show", type=int, metavar="NUMBER", help="run that one case, and cut its schedule down")
    options = parser.parse_args(arguments)
    devices = options.device or [device for device in CASES if device != "cuda" or not why_no_gpu()]
    if options.show is not None:
        return show(devices[0], options.show)
    if options.sanitized and devices == ["cpu"]:
        os.environ.update(address_sanitizer())
    multiprocessing.set_forkserver_preload(["campaign"])
    rest = options.first, options.jobs, options.sanitized
    sound = [campaign(device, options.cases or CASES[device], *rest) for device in devices]
    return int(not all(sound))


if __name__ == "__main__":
    sys.exit(main())
