"""The way back through any operator, by `sc.gradient`."""

from collections.abc import Callable, Sequence

import schedconv as sc

from ...ir import expr as ir
from ...ir.ops import is_float
from ...lang.algorithm.pipeline import tensors_behind
from ...lang.algorithm.tensors import Defined
from ...lang.algorithm.values import wrap_extent
from .builder import Builder
from .shapes import Order
from .values import Open, Stored, Value, shape_of


def gradient(
    build: Builder,
    name: str,
    forward: Callable[..., Value],
    inputs: Sequence[Value],
    wanted: int,
    adjoint: Value,
    order: Order,
    kind: str = "",
) -> Value:
    """That of `forward(*inputs)` with respect to one input. All lie in `order`, and are factors of this `kind`.

    The operator is written on stand-ins, so that an input which the gradient does not read is never stored.
    """

    def stand_in(value: Value, order: Order) -> Stored:
        shape = [wrap_extent(shape_of(value)[axis]) for axis in order]
        return Stored(sc.Input(build.fresh(f"{name}_input"), shape, build.held_as(value.dtype)), order, value.dtype)

    tf32, build.tf32 = build.tf32, ()
    given = [stand_in(value, order) for value in inputs]
    result = build.opened(forward(*given), name)
    build.tf32 = tf32
    func = build.store(result, result.order, build.held_as(adjoint.dtype))
    seed = Stored(sc.Input(build.fresh(f"{name}_adjoint"), func.shape, func.dtype), result.order, adjoint.dtype)
    *behind, last = tensors_behind([sc.gradient(func, given[wanted].tensor, seed.tensor)._buffer])

    real: dict[ir.Buffer, ir.Buffer] = {}
    for stand, value in zip((*given, seed), (*inputs, adjoint)):
        if stand.tensor._buffer in behind:
            role = kind if is_float(value.dtype) else ""
            real[stand.tensor._buffer] = build.factor(value, stand.order, f"{name}_factor", value.dtype, role)._buffer

    def renewed(node: ir.Expr) -> ir.Expr:
        moved = isinstance(node, ir.Access) and node.buffer in real
        return ir.Access(real[node.buffer], node.indices, node.border) if moved else node  # type: ignore[union-attr]

    for each in behind:
        if isinstance(each, Defined) and not real.keys().isdisjoint(tensors_behind([each])):
            body = sc.Expr(ir.rewrite(each.body, renewed))
            real[each] = build.define(f"{name}_part", map(sc.Axis, each.axes), body)._buffer
    assert isinstance(last, Defined)
    over = tuple(sc.Axis(last.axes[order.index(axis)]) for axis in range(len(order)))
    return Open(name, over, sc.Expr(ir.rewrite(last.body, renewed)), order, inputs[wanted].dtype, product=bool(kind))
