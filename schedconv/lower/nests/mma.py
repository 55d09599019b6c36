"""Checks that three loops make a tensor-core instruction, and builds the product that replaces their update."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, TypeAlias

from ...errors import ScheduleError, listing
from ...ir import expr as ir
from ...ir import ops
from ...ir.bounds import Predicate, Predicates, inside, less
from ...ir.expr import Access, Border, Branch, Const, Expr, Named, Op
from ...ir.hardware import WGMMA_SPARE_REGISTERS, Arch, registers_for
from ...ir.index import Index, Var, index, inexact
from ...ir.stmt import MatrixProduct, Operand
from ...ir.tensor_cores import MOST_COLUMNS, OPERAND_TYPES, ROWS, Instruction, column_of, columns_for, depth_of, row_of
from ...ir.text import show_expr, show_index
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.directives import Directive


def term_at(term: Expr, values: Mapping[Var, Index]) -> Expr:
    """The term at these values of its axes, with no division taken for exact.

    A slide's division is exact only in live steps, and a stage may copy in dead ones.
    """
    return ir.map_indices(ir.fresh_reductions(term), lambda position: inexact(position.substitute(values)))


@dataclass(frozen=True)
class Factor:
    value: Expr  # before it is widened for the product
    type: str

    def at(self, values: Mapping[Var, Index]) -> Expr:
        return term_at(self.value, values)


Factors: TypeAlias = tuple[Factor, Factor]


@dataclass(frozen=True)
class Form:
    """The loops that an `mma` took. A thread stores its results in the loops `own`, which have the names of `rows`."""

    directive: Directive
    instruction: Instruction
    factors: tuple[Factor, ...]
    rows: tuple[Var, ...]  # m and n
    term: Var
    own: tuple[Var, ...]
    warp: Var
    lane: Var
    turned: bool = False  # whether a warp transposes its accumulators in blocks of 8 x 8 before it stores them

    @property
    def held(self) -> dict[Var, Index]:
        """The m and n of a thread's accumulators."""
        warp, lane = index(self.warp), index(self.lane)
        row, column = map(index, self.own)
        if self.turned:
            return dict(zip(self.rows, (warp * ROWS[0] + column_of(lane, row), row_of(index(0), lane, column))))
        return dict(zip(self.rows, (row_of(warp, lane, row), column_of(lane, column))))

    @property
    def register(self) -> tuple[Index, Index]:
        """Where the thread has the accumulator that `held` names."""
        row, column = map(index, self.own)
        return (row // 2, column * 2 + row % 2) if self.turned else (row, column)

    def transposed(self) -> Form:
        row, column = self.own
        return replace(self, own=(Var(row.name, row.extent * 2), Var(column.name, column.extent // 2)), turned=True)


def factors_of(definition: Definition, arch: Arch, error: Callable[[str], ScheduleError] = ScheduleError) -> Factors:
    """The two factors of the Func's sum. Where tensor cores cannot make that sum, it raises an `error`."""
    func = definition.buffer.name
    if not (arch.has_mma or arch.simd_bytes):
        raise error(f"these tensor-core instructions need sm_80 or later, not {arch}; use per_thread")
    if len(definition.reductions) != 1 or definition.reductions[0].op != "add":
        found = listing(reduction.op.replace("add", "sum") for reduction in definition.reductions)
        way_out = "; aim at the Func that sums with on(func), or write both as one" * (not definition.reductions)
        raise error(f"tensor cores make one sum, and the reductions of {func} are: {found}{way_out}")
    term = _unnamed(ir.unguarded(definition.reductions[0].term))
    if not (isinstance(term, Op) and term.name == "multiply"):
        raise error(
            f"tensor cores sum products, a * b, and {func} sums {show_expr(term, 3)}; move the rest out of the sum, "
            "or into a factor"
        )
    left, right = map(_factor, term.operands)
    known = all(
        factor.type in OPERAND_TYPES and OPERAND_TYPES[factor.type].accumulator == term.dtype.name
        for factor in (left, right)
    )
    if not known or (left.type != right.type and term.dtype.name != "int32"):
        raise error(
            f"{func} multiplies {left.type} by {right.type}, and tensor cores take two of float16, of bfloat16 or of "
            '8-bit integers; cast both factors to one of these, or float32 ones with sc.cast(v, "tf32")'
        )
    return left, right


def _unnamed(node: Expr) -> Expr:
    while isinstance(node, Named):
        node = node.value
    return node


def _factor(node: Expr) -> Factor:
    node = _unnamed(node)
    if isinstance(node, Op) and node.name == "cast":
        return Factor(_as_read(node.operands[0]), node.operands[0].dtype.name)
    return Factor(_as_read(node), "tf32") if _is_tf32(node) else Factor(node, node.dtype.name)


def _is_tf32(node: Expr) -> bool:
    if isinstance(node := _unnamed(node), Branch):
        return all(map(_is_tf32, ir.children(node)))
    if isinstance(node, Const):
        return node.dtype.name == "float32" and ops.apply("tf32", [node.value], node.dtype).tobytes() == node.bits
    return isinstance(node, Op) and node.name == "tf32"


def _as_read(node: Expr) -> Expr:
    """One read, if that says the same to a tensor core, which drops the low bits of a float32 itself."""
    if isinstance(node := _unnamed(node), Op) and node.name == "tf32":
        return _as_read(node.operands[0])
    if isinstance(node, Branch) and isinstance(node.otherwise, Const):  # the border of an inlined Func
        read = _as_read(node.then)
        if isinstance(read, Access) and not read.border:
            ends = [inside(position, extent) for position, extent in zip(read.indices, read.buffer.shape)]
            modes = tuple("constant" if set(tests) & set(node.tests) else None for tests in ends)
            if set(node.tests) <= {test for tests in ends for test in tests}:
                return replace(read, border=Border(modes, node.otherwise))
    return node


def depends(factor: Factor, values: Mapping[Var, Index], loops: Collection[Var]) -> bool:
    return not set(loops).isdisjoint(ir.free_axes(factor.at(values)))


def ordered(factors: Factors, values: Mapping[Var, Index], m: Collection[Var], n: Collection[Var]) -> Factors | None:
    """The factor that is the same for every n, and the one that is the same for every m."""
    fit = (p for p in (factors, factors[::-1]) if not (depends(p[0], values, n) or depends(p[1], values, m)))
    return next(fit, None)


def refuse_order(factors: Factors, values: Mapping[Var, Index], m: Var, n: Var, directive: Directive) -> NoReturn:
    if both := next((f for f in factors if depends(f, values, [m]) and depends(f, values, [n])), None):
        fault = f"{show_expr(both.value, 3)} changes with both {m.name} and {n.name}"
    else:
        fault = f"both change with {m.name if all(depends(f, values, [m]) for f in factors) else n.name}"
    raise directive.error(
        f"in a matrix product one factor changes with m and the other with n, but {fault}; choose loops that only "
        "one factor each depends on, and in a grouped layer keep a tile's filters in one group"
    )


def check_loops(loops: Sequence[Var], kind: str, directive: Directive) -> None:
    for var, role, most in zip(loops, "mnk", (ROWS[-1], MOST_COLUMNS, depth_of(kind))):
        if var.reduces != (role == "k"):
            its = "a reduction" if var.reduces else "an output"
            raise directive.error(f"mma takes two output loops and then a reduction loop, and {var.name} is {its} one")
        if not var.extent.fixed or var.extent.const > most:
            raise directive.error(
                f"{var.name} runs to {show_index(var.extent)}, and an instruction's {role} is at most {most}"
                f'{f" for {kind}" * (role == "k")}; put split({var.name!r}, {most}, outer="{var.name}_outer") '
                "first, or use tensorize"
            )


def pick_instruction(m: Var, n: Var, factors: Factors, arch: Arch) -> Instruction:
    """The smallest that holds these loops."""
    types, rows = (factors[0].type, factors[1].type), next(rows for rows in ROWS if rows >= m.extent.const)
    asynchronous = is_asynchronous(rows, arch)
    return Instruction(rows, columns_for(max(n.extent.const, 1), types[0], asynchronous), types, asynchronous)


def check_registers(form: Form, threads: int) -> None:
    """Refuses a `wgmma` that a thread's registers cannot hold.

    Other values can spill, but not those of one `wgmma`.
    """
    needed = form.instruction.columns // 2 + WGMMA_SPARE_REGISTERS
    if form.instruction.asynchronous and needed > registers_for(threads):
        raise form.directive.error(
            f"{form.instruction} needs {needed} registers a thread, and each of {threads} threads has "
            f"{registers_for(threads)}; use fewer teams, or a shorter n"
        )


def is_asynchronous(rows: int, arch: Arch) -> bool:
    return rows == ROWS[-1] and arch.has_wgmma


def product_of(
    form: Form, accumulator: Access, values: Mapping[Var, Index], steps: Predicates, outputs: Predicates
) -> MatrixProduct:
    """The matrix product that stands for a Func's update.

    `steps` and `outputs` are the tests of live ones. Those on none of the instruction's loops are left to guards.
    """
    if mixed := [row.name for row in form.rows for test in steps if row in test.symbols]:
        raise form.directive.error(f"which steps are live depends on {mixed[0]}, after a slide; leave out one of them")
    live = tuple(test for test in steps if form.term in test.symbols)
    operands = []
    for factor, row, other in zip(form.factors, form.rows, reversed(form.rows)):
        # Rounded up, the other loop may seem to move this factor, but only in dead iterations.
        value = ir.substitute(factor.at(values), {other: 0})
        wanted = tuple(test for test in outputs if row in test.symbols and other not in test.symbols)
        wanted += _first_is_live(outputs, other, row, ir.free_axes(value))
        operands.append(_zero_past_the_end(Operand(value, row, live, wanted)))
    return MatrixProduct(form.instruction, accumulator, tuple(operands), form.term, form.warp, form.lane)


def _first_is_live(outputs: Predicates, other: Var, row: Var, moving: Collection[Var]) -> Predicates:
    """Predicates that the first step of the `other` loop is live.

    An operand is of no use where all of the `other` loop is dead, and may not even exist there.
    """
    tests = (test for test in outputs if other in test.symbols and row not in test.symbols)
    pairs = ((test, test.substitute({other: 0})) for test in tests if not test.symbols.isdisjoint(moving))
    return tuple(first for test, first in pairs if (test.gaps[0] - first.gaps[0]).range[0] >= 0)


def _zero_past_the_end(operand: Operand) -> Operand:
    """Steps that are dead just where they leave an array read a border of zeros, which a box can hold."""
    read = operand.value
    if not isinstance(read, Access) or ("constant" in read.modes and read.border and any(read.border.fill.bits)):
        return operand
    modes, live = list(read.modes), list[Predicate](operand.live)
    for d, (position, extent) in enumerate(zip(read.indices, read.buffer.shape)):
        ends = [test for test in live if test.gaps == less(position, extent).gaps]
        if ends and modes[d] in (None, "constant"):
            modes[d], live = "constant", [test for test in live if test not in ends]
    border = Border(tuple(modes), Const.of(0, read.dtype)) if any(modes) else None
    return replace(operand, value=replace(read, border=border), live=tuple(live))
