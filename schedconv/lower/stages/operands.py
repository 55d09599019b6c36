"""How tensor cores can read an operand from shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.expr import Access
from ...ir.index import Index, Var, index
from ...ir.stmt import Body, MatrixProduct, Operand, find
from ...ir.tensor_cores import DEPTH_BYTES, GROUP, RUN_BYTES, TRANSPOSABLE_BYTES, Strides
from ...ir.text import show_index


class Fault(NamedTuple):
    """Why an operand cannot be read in some way. One `of_padding` may come from a `pad=`, if there is one."""

    cause: str
    way_out: str
    of_padding: bool = False


@dataclass(frozen=True)
class Role:
    """A read that is an operand of a product."""

    product: MatrixProduct
    operand: Operand

    @property
    def row(self) -> Var:
        return self.operand.row

    @property
    def term(self) -> Var:
        return self.product.term

    @property
    def loops(self) -> set[Var]:
        """The loops that tell its matrices' elements apart, even where the read does not: dead steps hold zeros."""
        steps = (symbol for test in self.operand.live for symbol in test.symbols if isinstance(symbol, Var))
        return {self.row, self.term, *steps}

    @property
    def needs_descriptor(self) -> bool:
        return self.product.instruction.asynchronous and self.operand is self.product.operands[1]

    def is_transposed(self, address: Index, itemsize: int) -> bool:
        """Whether the rows lie side by side at this address, and tensor cores can read them so."""
        along = self.step(address, self.row) == 1 and self.step(address, self.term) != 1
        return along and itemsize == TRANSPOSABLE_BYTES

    def why_not_in_runs(self, address: Index, itemsize: int) -> Fault | None:
        """What keeps `ldmatrix`, and a descriptor too, from reading the elements at this address."""
        var, run = self.row if self.is_transposed(address, itemsize) else self.term, RUN_BYTES // itemsize
        runs, within = index(Var("run", var.extent // run)) * run, Var("element", index(run))
        start = address.substitute({var: runs})
        if address.substitute({var: runs + within}) - start != index(within):
            return Fault(f"the elements of {var.name} do not lie side by side", "put their axis last with order=")
        if start.stride % run or start.const % run:
            way_out = f"start each tile and slice at a multiple of {run} elements"
            return Fault(f"its rows do not start at multiples of {RUN_BYTES} bytes", way_out, of_padding=True)
        if start.range[0] < 0 or math.isinf(start.range[1]):
            return Fault("its dead rows would lie outside shared memory", "use a tile that the instruction fills")
        return None

    def why_no_descriptor(self, address: Index, itemsize: int, swizzle: int) -> Fault | None:
        if self.operand.live:
            way_out = f"take them in multiples of {self.term.extent.const}"
            return Fault(f"dead steps of {self.term.name} are not zero there", way_out)
        if fault := self.why_not_in_runs(address, itemsize):
            return fault
        transposed, line = self.is_transposed(address, itemsize), swizzle // itemsize
        across, along = (self.term, self.row) if transposed else (self.row, self.term)
        if not swizzle or self.step(address, across) != line:
            apart = show_index(self.step(address, across) * itemsize)
            return Fault(
                f"the rows of {across.name} lie {apart} bytes apart, and not 32, 64 or 128 in a swizzled stage",
                "stage a multiple of 32 bytes of each row, and make a strided image the first operand",
                of_padding=True,
            )
        # Split, so that the algebra sees through divisions of the loops.
        at = {across: _in_parts(across, GROUP), along: _in_parts(along, line)}
        first, strides = self.first(address), self.strides(address, itemsize, swizzle)
        expected = first + strides.element(at[self.row], at[self.term], line)
        if any(n < 0 or n % line for n in strides if n) or address.substitute(at) != expected:
            return Fault(
                f"the rows of {across.name} are not evenly spaced groups of {GROUP} neighbours",
                f"use patches {GROUP} wide, or the box's width as the pitch",
            )
        if first * itemsize % (unit := swizzle if transposed else DEPTH_BYTES) != 0:
            return Fault(f"its rows do not start at multiples of {unit} bytes", "slice it by a multiple of that")
        return None

    def first(self, position: Index) -> Index:
        return position.substitute({self.row: 0, self.term: 0})

    def step(self, address: Index, var: Var, count: int = 1) -> Index:
        """How far so many steps of the row or of the term move the address."""
        return self.first(address.substitute({var: count})) - self.first(address)

    def strides(self, address: Index, itemsize: int, swizzle: int) -> Strides:
        line = swizzle // itemsize
        if self.is_transposed(address, itemsize):
            panel = self.step(address, self.row, line).const if self.row.extent.const > line else 0
            return Strides(self.step(address, self.term, GROUP).const, panel)
        return Strides(line * GROUP if self.row.extent == GROUP else self.step(address, self.row, GROUP).const)


def _in_parts(var: Var, size: int) -> Index:
    size = min(size, var.extent.const)
    return index(Var("part", var.extent.ceil_div(size))) * size + Var("element", index(size))


def roles_in(body: Body) -> dict[Access, Role]:
    pairs = (Role(product, operand) for product in find(body, MatrixProduct) for operand in product.operands)
    return {role.operand.value: role for role in pairs if isinstance(role.operand.value, Access)}


def without_zeros(operand: Operand, zeroed: Sequence[object]) -> Operand:
    """The operand without these tests, which its readers need not make once a stage holds zeros where they fail."""
    live, wanted = (tuple(test for test in tests if test not in zeroed) for tests in (operand.live, operand.wanted))
    return replace(operand, live=live, wanted=wanted)
