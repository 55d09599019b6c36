"""Gives each matrix product its operands: by descriptor, by `ldmatrix`, or element by element as any other value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...ir import expr as ir
from ...ir.bounds import unproven
from ...ir.expr import Access, Buffer, Const
from ...ir.index import Index, Var, index
from ...ir.stmt import (
    FULLY,
    Body,
    Declare,
    For,
    LoadMatrices,
    MatrixProduct,
    Mma,
    MmaFence,
    MmaWait,
    Stmt,
    Store,
    guarded,
    loops,
    map_bodies,
)
from ...ir.tensor_cores import GROUP, Strides, column_of, line_of, row_of
from ...ir.text import show_expr, show_shape
from ...lang.schedule.directives import BufferDirective, StageDirective
from ..nests.mma import Form
from ..stages.operands import Role

_MOST_REGISTERS = 48  # of fragments that are loaded ahead of their instructions


@dataclass(frozen=True)
class _Fed:
    """An operand's first element. The `loads` go before the innermost `ahead` loops."""

    first: Access
    strides: Strides | None = None
    loads: Body = ()
    ahead: int = 0


def feed_products(body: Body, forms: Mapping[Var, Form], causes: Mapping[Buffer, BufferDirective]) -> Body:
    """Replaces each matrix product by its loads and its instruction. `forms` are by their k."""
    if not forms:
        return body
    done: Body = ()
    for stmt in body:
        nest, inside = [], stmt
        while isinstance(inside, For) and len(inside.body) == 1:
            nest.append(inside)
            inside = inside.body[0]
        if isinstance(inside, MatrixProduct):
            done += _feed(inside, nest, forms[inside.term], causes)
        elif not (isinstance(stmt, MmaWait) and done and isinstance(done[-1], MmaWait)):
            done += (map_bodies(stmt, lambda body: feed_products(body, forms, causes)),)
    return done


def _feed(product: MatrixProduct, nest: Sequence[For], form: Form, causes: Mapping[Buffer, BufferDirective]) -> Body:
    """One product's loads and instruction. `nest` is the loops that hold nothing else, outermost first."""
    left, right = fed = [_operand(Role(product, operand), nest, form, causes) for operand in product.operands]
    body: Body = (
        Mma(product.instruction, product.accumulator, (left.first, right.first), (left.strides, right.strides)),
    )
    for level in range(len(nest) + 1):
        body = (replace(nest[-level], body=body),) if level else body
        if product.instruction.asynchronous and level == (left.ahead if left.loads else len(nest)):
            fragments = (left.first.buffer,) * bool(left.loads)
            # Fragments must stay as they are until the instructions that read them are done.
            body = (
                MmaFence((product.accumulator.buffer, *fragments)),
                *body,
                *(MmaWait(0, product.accumulator.buffer),) * len(fragments),
            )
        body = tuple(load for operand in fed if operand.ahead == level for load in operand.loads) + body
    return body


def _operand(role: Role, nest: Sequence[For], form: Form, causes: Mapping[Buffer, BufferDirective]) -> _Fed:
    value, name = role.operand.value, _name(role)
    reason = 'it is not one read of a shared stage; stage it in "shared", or compute it there as a Func of its own'
    if role.product.instruction.asynchronous and isinstance(value, Access) and value.buffer.space == "shared":
        layout = value.address, value.dtype.itemsize, value.buffer.swizzle
        if not (fault := role.why_no_descriptor(*layout)):
            return _Fed(value.buffer[tuple(map(role.first, value.indices))], role.strides(*layout))
        name, cause = f"the {show_shape(value.buffer.shape)} elements of {name}", causes.get(value.buffer)
        padded = fault.of_padding and isinstance(cause, StageDirective) and cause.pad is not None
        reason = (
            f"{fault.cause}; {'leave out pad=' if padded else fault.way_out}; or gather it, with {role.row.name} and "
            f"{role.term.name} among the loops"
        )
    if role.needs_descriptor:
        raise form.directive.error(
            f"wgmma reads its second operand by descriptor, and cannot read {name}: {reason}; "
            "an instruction of 16 rows takes any operands"
        )
    return _fragments(role, nest)


def _name(role: Role) -> str:
    reads = (node for node in ir.nodes(role.operand.value) if isinstance(node, Access))
    return next((read.buffer.name.removesuffix("_tile") for read in reads), show_expr(role.operand.value, 2))


def _fragments(role: Role, nest: Sequence[For]) -> _Fed:
    product, operand = role.product, role.operand
    side, size = product.operands.index(operand), operand.value.dtype.itemsize
    shape = product.instruction.fragment_shape(side)
    ahead, counters = _hoisted(role, nest, math.prod(shape) * size // 4)
    name = f"{_name(role).removesuffix('_packed')}_fragments"
    buffer = Buffer(name, operand.value.dtype, (*(var.extent for var in counters), *map(index, shape)), "registers")
    # The loops run again for the loads, so they need counters of their own.
    again = {var: Var(var.name, var.extent, reduces=var.reduces) for var in counters}
    warp, lane = index(0 if side else product.warp), index(product.lane)

    def at(row: Index, term: Index) -> dict[Var, Index]:
        return {var: index(new) for var, new in again.items()} | {role.row: row, role.term: term}

    own = Var(role.row.name, index(shape[0])), Var(role.term.name, index(shape[1]))
    place = at(row_of(warp, lane, index(own[0])), column_of(lane, index(own[1]), 4 // size))
    element, live = buffer[[*again.values(), *own]], unproven(test.substitute(place) for test in operand.live)
    read, zero = operand.value, None
    staged = read if isinstance(read, Access) and read.buffer.space == "shared" else None
    if staged and not role.why_not_in_runs(staged.address, size):
        row, term = line_of(lane, side, transposed := role.is_transposed(staged.address, size), size)

        def load(group: Index, groups: int) -> Stmt:
            place = at(row_of(warp, 0, group) + row % (groups * GROUP), term)
            return LoadMatrices(buffer[[*again.values(), group, 0]], _moved(staged, place), side, groups, transposed)

        pairs = Var("group", index(shape[0] // 2 * 2), 2)
        body: Body = (For(pairs, (load(index(pairs), 2),), FULLY),) if shape[0] > 1 else ()
        body += (load(index(shape[0] - 1), 1),) if shape[0] % 2 else ()
        if live:
            body += loops(own, guarded(live, (), (Store(element, Const.of(0, buffer.dtype)),)), FULLY)
    else:
        wanted = () if staged and not unproven(staged.bounds, operand.live) else operand.wanted
        wanted = unproven(test.substitute(place) for test in wanted)
        store = Store(element, _moved(staged, place) if staged else ir.substitute(read, place))
        body = loops(own, guarded(live, guarded(wanted, (store,), optional=True)), FULLY)
        zero = Const.of(0, buffer.dtype) if live or wanted else None
    return _Fed(buffer[[*counters, 0, 0]], None, (Declare(buffer, zero), *loops(again.values(), body, FULLY)), ahead)


def _moved(read: Access, place: Mapping[Var, Index]) -> Access:
    """Takes the last index from the address, in which the divisions of a fused loop cancel."""
    if not read.indices:
        return read
    rows = [position.substitute(place) for position in read.indices[:-1]]
    return read.buffer[[*rows, read.address.substitute(place) - read.buffer[[*rows, 0]].address]]


def _hoisted(role: Role, nest: Sequence[For], registers: int) -> tuple[int, list[Var]]:
    """How many loops the loads go ahead of, and those of them that the operand changes with.

    That lets several instructions share a fragment, and several of `wgmma` share a wait.
    """
    operand = role.operand
    symbols = {*ir.free_axes(operand.value), *(s for test in operand.live + operand.wanted for s in test.symbols)}
    counters: list[Var] = []
    for ahead, loop in enumerate(reversed(nest)):
        var = loop.var
        if var in symbols:
            registers *= var.extent.const
            gains = not var.reduces or (role.product.instruction.asynchronous and loop.unroll == FULLY)
            if not (gains and var.extent.fixed and 0 < registers <= _MOST_REGISTERS):
                return ahead, counters
            counters.insert(0, var)
        elif var.extent.range[0] < 1:
            return ahead, counters
    return len(nest), counters
