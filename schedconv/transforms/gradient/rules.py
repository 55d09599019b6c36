"""The derivative of each operation, and the chain rule through one expression."""

import math
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

from ...ir import expr as ir
from ...ir.bounds import Predicate
from ...ir.expr import Access, Branch, Const, IndexValue, Lookup, Op
from ...ir.ops import is_exp2, is_float
from ...lang.algorithm import functions as sc
from ...lang.algorithm import types
from ...lang.algorithm.complexes import magnitude_parts
from ...lang.algorithm.conditions import all_of
from ...lang.algorithm.values import Expr

# Of the result's adjoint g, the result r and the operands: what each operand's adjoint gains.
_RULES: dict[str, Callable[..., Sequence[Expr]]] = {
    "add": lambda g, r, a, b: (g, g),
    "subtract": lambda g, r, a, b: (g, -g),
    "multiply": lambda g, r, a, b: (_times(g, b), _times(g, a)),
    "divide": lambda g, r, a, b: (g / b, -g * r / b),
    "remainder": lambda g, r, a, b: (g, -g * sc.floor(a / b)),
    "negative": lambda g, r, a: (-g,),
    "abs": lambda g, r, a: (sc.select(a > 0, g, sc.select(a < 0, -g, 0)),),
    "sqrt": lambda g, r, a: (g / (2 * r),),
    "rsqrt": lambda g, r, a: (g * -0.5 * r**3,),
    "exp": lambda g, r, a: (g * r,),
    "expm1": lambda g, r, a: (g * (r + 1),),
    "log": lambda g, r, a: (g / a,),
    "log1p": lambda g, r, a: (g / (1 + a),),
    "erf": lambda g, r, a: (g * (2 / math.sqrt(math.pi)) * sc.exp(-a * a),),
    "sin": lambda g, r, a: (g * sc.cos(a),),
    "cos": lambda g, r, a: (-g * sc.sin(a),),
    "tanh": lambda g, r, a: (g * (1 - r * r),),
    "atan2": lambda g, r, a, b: (_over(g * b, a * a + b * b), _over(-g * a, a * a + b * b)),
    "pow": lambda g, r, a, b: (sc.select(b == 0, 0, g * b * a ** (b - 1)), sc.select(a == 0, 0, g * r * sc.log(a))),
    "cast": lambda g, r, a: (g,),
    "tf32": lambda g, r, a: (g,),
    "complex": lambda g, r, a, b: (sc.real(g), sc.imag(g)),
    "real": lambda g, r, a: (sc.complex(g, 0),),
    "imag": lambda g, r, a: (sc.complex(0, g),),
    # Spelled out, these would lose their gradients to an overflow or to a tie.
    "logistic": lambda g, r, a: (g * r * (r - 1),),
    "logistic_root": lambda g, r, a: (g * r * (r * r - 1) * 0.5,),
    "binary_logistic_root": lambda g, r, a: (g * r * (r * r - 1) * (0.5 * math.log(2)),),
    "magnitude": lambda g, r, a, b: (_over(g * a, r), _over(g * b, r)),
}
_CHOICES = "select", "maximum", "minimum"
SINGULAR = "divide", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "pow"  # whose derivatives may not be finite


class Adjoint(NamedTuple):
    """A `value` that counts only where all the `conditions` hold. Elsewhere it may be NaN."""

    value: Expr
    conditions: tuple[ir.Expr, ...] = ()

    @property
    def or_zero(self) -> Expr:
        return sc.select(self._test, self.value, 0) if self.conditions else self.value

    @property
    def _test(self) -> Expr:
        return Expr(all_of(self.conditions))

    def where(self, *tests: Expr) -> "Adjoint":
        return self._replace(conditions=(*self.conditions, *(test._node for test in tests)))

    def plus(self, other: "Adjoint") -> "Adjoint":
        if self.conditions == other.conditions:
            return self._replace(value=self.value + other.value)
        either = [self._test | other._test] if self.conditions and other.conditions else []
        return Adjoint(self.or_zero + other.or_zero).where(*either)


def is_continuous(dtype: ir.DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def as_condition(test: Predicate) -> Expr:
    name = {"<": "less", "<=": "less_equal", "==": "equal"}[test.relation]
    return Expr(types.comparison(name, IndexValue(test.left), IndexValue(test.right)))


def _times(left: Expr, right: Expr) -> Expr:
    return right if isinstance(left._node, Const) and left._node.value == 1 else left * right


def _over(above: Expr, below: Expr) -> Expr:
    return sc.select(below == 0, 0, above / below)


def operation(node: ir.Expr) -> tuple[str, tuple[ir.Expr, ...]]:
    """The name of the node's rule and its operands, with none where it has no derivative."""
    match node:
        case Op("divide", (Const(value=1), Op("add", (Const(value=1), Op("exp", power))))):
            return "logistic", power
        case Op("rsqrt", (Op("add", (Const(value=1), Op(name, power))),)) if name == "exp" or is_exp2(name, power):
            return "logistic_root" if name == "exp" else "binary_logistic_root", power[-1:]
        case Op("multiply") if parts := magnitude_parts(node):
            return "magnitude", parts
        case Op(name, operands) if is_continuous(node.dtype) and (name in _RULES or name in _CHOICES):
            return name, operands
        case Branch():
            return "branch", (node.then, node.otherwise)
    return "", ()


def active_nodes(root: ir.Expr, tensors: Set[ir.Buffer]) -> dict[ir.Expr, None]:
    """The nodes whose values follow these tensors' smoothly, operands first."""
    found: dict[ir.Expr, None] = {}
    for node in ir.nodes(root, lambda node: operation(node)[1]):
        read = node.value if isinstance(node, Lookup) else node
        if read.buffer in tensors if isinstance(read, Access) else not found.keys().isdisjoint(operation(node)[1]):
            found[node] = None
    return found


def chain(
    root: ir.Expr, adjoint: Adjoint, tensors: Set[ir.Buffer], stored: ir.Expr | None = None
) -> Iterator[tuple[Access | Lookup, Adjoint]]:
    """Each read of those tensors with its adjoint. If the root's value is `stored`, it is not computed again."""
    active, adjoints = active_nodes(root, tensors), {root: adjoint}
    for node in reversed(active):
        if isinstance(node, Access | Lookup):
            yield node, adjoints[node]
            continue
        name, operands = operation(node)
        result = Expr(stored if stored and node is root else node)
        for operand, gain in zip(operands, _gains(node, name, adjoints[node], result, list(map(Expr, operands)))):
            if gain and operand in active:
                gain = gain._replace(value=sc.cast(gain.value, types.widened(operand.dtype)))
                adjoints[operand] = adjoints[operand].plus(gain) if operand in adjoints else gain


def _gains(node: ir.Expr, name: str, own: Adjoint, result: Expr, operands: Sequence[Expr]) -> list[Adjoint | None]:
    if name in _RULES:
        return [own._replace(value=value) for value in _RULES[name](own.value, result, *operands)]
    if isinstance(node, Branch):
        tests = list(map(as_condition, node.tests))
        return [own.where(*tests), own.where(~Expr(all_of([test._node for test in tests])))]
    last = operands[-1]
    test = operands[0] if name == "select" else result > last if name == "maximum" else result < last
    return [*[None] * (name == "select"), own.where(test), own.where(~test)]
