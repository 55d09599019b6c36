"""Small kernels of the inputs alone, launched as one."""

import numpy as np
import pytest
from filters import S

import schedconv as sc
from schedconv import testing
from schedconv.ir.program import Call


@pytest.mark.parametrize("count", [2, 5])
def test_kernels_of_other_grids_and_blocks_share_a_launch_for_each_depth(device, count):
    (i,), schedule, terms, out = sc.axes(i=40), S, [], sc.Func("out")
    for n in range(count):
        (y, x), first, second = sc.axes(y=n + 1, x=40 + 90 * n), sc.Func(f"first{n}"), sc.Func(f"second{n}")
        first[y, x] = sc.Input(f"table{n}", (n + 1, 40 + 90 * n), "float32")[y, x] + n
        second[y, x] = first[n - y, 39 + 90 * n - x] * 2
        schedule = schedule.on(first).compute_root().tile(y=1, x=32 << n % 3).on(second).compute_root()
        terms.append(second[n, i * (n + 1)])
    (rows,) = sc.sizes("rows")
    (r,) = sc.axes(r=rows)
    out[r, i] = sum(terms, sc.Input("image", (rows, 40), "float32")[r, i])
    testing.check(out, schedule, device=device, tolerance=0)
    variants = sc.compile(out, schedule, device="simulator")._variants
    ganged = variants.ganged(variants.usual, range(len(variants.usual.launches)))
    assert [len(each.outputs) for each in ganged.launches] == ([5, 5, 1] if count > 2 else [1] * 5)


def test_a_call_with_a_gang_may_leave_out_the_kernels_of_a_temporary(device):
    (rows,) = sc.sizes("rows")
    (i, r), table, image = sc.axes(i=8, r=rows), sc.Input("table", (8,), "int32"), sc.Input("image", (rows,), "int32")
    *small, doubled, full, empty = map(sc.Func, ("first", "second", "third", "doubled", "full", "empty"))
    schedule = S.on(doubled).compute_root()
    for n, func in enumerate(small):
        func[i] = table[i] + n
        schedule = schedule.on(func).compute_root()
    doubled[r] = image[r] * 2
    full[i], empty[r] = sum(func[i] for func in small), doubled[r] + 1
    got = sc.compile([full, empty], schedule, device=device)(table=np.ones(8, "int32"), image=np.ones(0, "int32"))
    assert [each.tolist() for each in got] == [[6] * 8, []]


@pytest.mark.parametrize(("on_host", "early"), [({"taps"}, [True] * 4), ((), [True, False, True, True])])
def test_no_kernel_or_gang_that_reads_a_symbol_starts_early(on_host, early):
    (i,), table, taps = sc.axes(i=8), sc.Input("table", (8,), "float32"), sc.Input("taps", (8,), "float32")
    *small, out = map(sc.Func, ("first", "second", "third", "out"))
    schedule = S.overlap().place(taps, "parameter")
    for func, source in zip(small, (table, taps, table)):
        func[i] = source[i] * 2
        schedule = schedule.on(func).compute_root()
    out[i] = sum(func[i] for func in small)
    variants = sc.compile(out, schedule, device="simulator", arch="sm_90")._variants
    program = variants.program(Call({}, {}, frozenset(on_host)))
    assert [launch.starts_early for launch in program.launches] == early
    assert variants.ganged(program, range(4)).launches[0].starts_early == all(early)
