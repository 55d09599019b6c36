"""The simulator notices an index that passes 32 bits, and lowering leaves none."""

from dataclasses import replace

import numpy as np
import pytest
from filters import LADDER, S, arguments, correlation

import schedconv as sc
from schedconv.ir.index import Var, index
from schedconv.ir.stmt import For
from schedconv.runtime.simulator import machine
from schedconv.runtime.simulator.memory import SimulationFault

H, W = sc.sizes("H W")
ELEMENTS = np.arange(5, dtype="int32")


@pytest.fixture
def narrow(monkeypatch):
    """Plants the fault: lowering takes every index to fit."""
    monkeypatch.setattr("schedconv.lower.fits_32_bits", lambda *_: True)


def gathered(position, mode="wrap"):
    (i,), func = sc.axes(i=W), sc.Func("f")
    func[i] = sc.border(sc.Input("a", (W,), "int32"), mode)[position(i)]
    return func


def run(func, schedule=S, **inputs):
    return sc.compile(func, schedule, device="simulator")(**inputs)


@pytest.mark.parametrize(
    ("position", "mode", "reached"),
    [
        (lambda i: i * 2**29, "wrap", 2**31),
        (lambda i: i * 2**29, "constant", 2**31),
        (lambda i: -i * 2**29 - 1, "nearest", 2**31),
        (lambda i: i * 2**29 - 2**30, "wrap", 2**31),  # only on the way
        (lambda i: i * (2**29 + 1) // 7, "reflect", 2**31 + 4),
    ],
)
def test_an_index_or_a_step_to_it_overflows(request, position, mode, reached):
    func = gathered(position, mode)
    np.testing.assert_array_equal(run(func, a=ELEMENTS), sc.reference(func, a=ELEMENTS))
    request.getfixturevalue("narrow")
    with pytest.raises(SimulationFault, match=f"overflow in f: working out .* reaches {reached}, which 32 bits"):
        run(func, a=ELEMENTS)


def test_threads_that_a_test_keeps_out_do_not_overflow(narrow):
    func = gathered(lambda i: i * 2**29)
    np.testing.assert_array_equal(run(func, a=ELEMENTS[:4]), sc.reference(func, a=ELEMENTS[:4]))


def test_the_period_of_a_border_overflows(narrow):
    (i,), func = sc.axes(i=3), sc.Func("f")
    func[i] = sc.border(sc.Input("a", (W,), "int8"), "reflect")[i - 1]
    with pytest.raises(SimulationFault, match=f"reaches {2**31},"):
        run(func, a=np.zeros(2**30, "int8"))


def test_an_address_overflows_though_no_index_does(narrow):
    (y,), func = sc.axes(y=H), sc.Func("f")
    func[y] = sc.Input("a", (H, W), "int8")[y, 0]
    with pytest.raises(SimulationFault, match=rf"working out a\[.*, 0\] reaches {2**31},"):
        run(func, a=np.zeros((3, 2**30), "int8"))


def test_the_last_step_of_a_loop_overflows():
    program = sc.compile(gathered(lambda i: i), S, device="simulator")._variants.usual
    (launch,), (size,) = program.launches, program.inputs[0].shape[0].symbols
    loop = For(Var("step", index(2**31 - 1)), (), step=2**30)
    planted = replace(program, launches=(replace(launch, body=(loop, *launch.body)),))
    with pytest.raises(SimulationFault, match=f"working out step \\+ {2**30} reaches {2**31},"):
        machine.simulate(planted, {"a": ELEMENTS, "f": np.empty_like(ELEMENTS)}, {size: 5})


@pytest.mark.parametrize("name", LADDER)
def test_an_ordinary_kernel_is_cleared_at_once(monkeypatch, name):
    monkeypatch.setattr(machine, "Subexpressions", lambda: pytest.fail("each index is checked"))
    run(correlation(), LADDER[name], **arguments((40, 44)))


def test_an_address_whose_terms_pass_32_bits_before_they_cancel_is_wide():
    (y,), func, elements = sc.axes(y=2 * H - 2), sc.Func("f"), np.zeros((2, 100, 10**7), "int8")
    func[y] = sc.Input("a", (2, H, W), "int8")[1, y - y // 2, 0]
    elements[1, :, 0] = range(100)
    assert run(func, a=elements).tolist() == [n - n // 2 for n in range(198)]
