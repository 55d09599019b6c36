"""The same algorithm with every float in 64 bits, in which finite differences mean something."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir import expr as ir
from ..ir.expr import Access, Buffer, Const, DType, Expr, IndexValue, Known, Op
from ..ir.ops import complex_type, in_type, is_float
from ..lang.algorithm import types
from ..lang.algorithm.pipeline import tensors_behind
from ..lang.algorithm.tensors import Defined


def double(dtype: DType) -> DType:
    return complex_type(types.FLOAT64) if dtype.kind == "c" else types.FLOAT64 if is_float(dtype) else dtype


def in_double_precision(outputs: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """What each tensor behind the outputs becomes."""
    made: dict[Buffer, Buffer] = {}

    def retyped(root: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in ir.nodes(root):
            done[node] = visit(node, [done[child] for child in ir.children(node)])
        return done[root]

    def visit(node: Expr, below: list[Expr]) -> Expr:
        match node:
            case Const():
                return Const.of(node.value, double(node.dtype))
            case IndexValue():
                return node
            case Access(buffer, _, border):
                buffer = made.setdefault(buffer, replace(buffer, dtype=double(buffer.dtype)))  # a state is new here
                border = border and replace(border, fill=Const.of(border.fill.value, buffer.dtype))
                return replace(node, buffer=buffer, border=border)
            case Op("reinterpret", (bits,)):  # of the key by which an extreme's place is found
                return in_type(Op(node.name, (in_type(below[0], bits.dtype),), node.dtype), double(node.dtype))
            case Op("tf32" | "cast"):
                return in_type(below[0], double(node.dtype))
        return ir.with_children(replace(node, dtype=double(node.dtype)), below)

    for tensor in tensors_behind(outputs):
        made[tensor] = new = replace(tensor, dtype=double(tensor.dtype))
        if isinstance(tensor, Known) and isinstance(new, Known):
            made[tensor] = replace(new, bits=tensor.values.astype(new.dtype).tobytes())
        elif isinstance(tensor, Defined) and isinstance(new, Defined):
            body, recurrence = retyped(tensor.body), tensor.recurrence
            if recurrence:
                (own,) = recurrence.carried
                carried = replace(own, state=made[own.state], value=body, start=retyped(own.start))
                recurrence = replace(recurrence, carried=(carried,))
            made[tensor] = replace(new, body=body, narrow=None, recurrence=recurrence)
    return made
