"""How tensor cores can read an operand from shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...ir.expr import Access
from ...ir.index import Index, Var, index
from ...ir.stmt import Body, MatrixProduct, Operand, find
from ...ir.tensor_cores import DEPTH_BYTES, GROUP, RUN_BYTES, described_element
from ...ir.text import show_index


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

    def why_not_in_runs(self, address: Index, itemsize: int) -> str | None:
        """What keeps `ldmatrix`, and a descriptor too, from reading the elements at this address, and a way out."""
        start, run = address.substitute({self.term: 0}), RUN_BYTES // itemsize
        if self.operand.live:
            return (
                f"dead steps of {self.term.name} are not zero there; take them in multiples of {self.term.extent.const}"
            )
        if address - start != index(self.term):
            return f"the elements of {self.term.name} do not lie side by side; put their axis last with order="
        if start.stride % run or start.const % run:
            return f"its rows do not start at multiples of {RUN_BYTES} bytes; leave out pad="
        if start.range[0] < 0 or math.isinf(start.range[1]):
            return "its dead rows would lie outside shared memory; use a tile that the instruction fills"
        return None

    def why_no_descriptor(self, address: Index, itemsize: int, swizzle: int) -> str | None:
        if reason := self.why_not_in_runs(address, itemsize):
            return reason
        first, row, stride = self.first(address), swizzle // itemsize, self.group_stride(address)
        if not swizzle or self.step(address, 1) != row:
            apart = show_index(self.step(address, 1) * itemsize)
            return (
                f"the rows of {self.row.name} lie {apart} bytes apart, and not 32, 64 or 128 in a swizzled stage; "
                "leave out pad=, slice longer rows, and make a strided image the first operand"
            )
        # Split, so that the algebra sees through a division of the row.
        parts = index(Var("group", self.row.extent // GROUP)) * GROUP + Var("row", index(GROUP))
        expected = first + described_element(parts, 0, row, stride)
        if stride < 0 or stride % row or address.substitute({self.row: parts, self.term: 0}) != expected:
            return (
                f"the rows of {self.row.name} are not evenly spaced groups of {GROUP} neighbours; use patches "
                f"{GROUP} wide, or the box's width as the pitch"
            )
        if (first * itemsize) % DEPTH_BYTES != 0:
            return f"its rows do not start at multiples of {DEPTH_BYTES} bytes; slice it by a multiple of that"
        return None

    def first(self, position: Index) -> Index:
        return position.substitute({self.row: 0, self.term: 0})

    def step(self, address: Index, rows: int) -> Index:
        return address.substitute({self.row: rows, self.term: 0}) - self.first(address)

    def group_stride(self, address: Index) -> int:
        single = self.row.extent == GROUP
        return self.step(address, 1).const * GROUP if single else self.step(address, GROUP).const


def roles_in(body: Body) -> dict[Access, Role]:
    pairs = (Role(product, operand) for product in find(body, MatrixProduct) for operand in product.operands)
    return {role.operand.value: role for role in pairs if isinstance(role.operand.value, Access)}


def without_zeros(operand: Operand, zeroed: Sequence[object]) -> Operand:
    """The operand without these tests, which its readers need not make once a stage holds zeros where they fail."""
    live, wanted = (tuple(test for test in tests if test not in zeroed) for tests in (operand.live, operand.wanted))
    return replace(operand, live=live, wanted=wanted)
