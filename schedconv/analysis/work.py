"""Counts arithmetic: of some operations, and of a whole algorithm done once."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from ..ir.expr import Buffer, Const, Expr, Op, nodes, unguarded
from ..ir.hardware import ARCHS, ISAS, Arch
from ..ir.index import Size, Var
from ..ir.ops import choice_of, is_exp2, is_float
from ..ir.tensor_cores import OPERAND_TYPES
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.shapes import elements_of
from ..transforms.scatter import scatterable
from .cards import Card, tensor_peak
from .report import Bound

_FREE = {"cast", "tf32", "select", "negative", "abs", "reinterpret", "complex", "real", "imag"}
_FREE |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
# The instructions of an operation, where that is not one. Those of the slower units count for more.
_INSTRUCTIONS = {
    "divide": 10,
    "sqrt": 10,
    "rsqrt": 6,
    "exp": 9,
    "expm1": 24,
    "log": 24,
    "log1p": 28,
    "erf": 22,
    "tanh": 18,
    "sin": 30,
    "cos": 30,
    "atan2": 50,
    "pow": 80,
}
_INSTRUCTIONS |= {"floor_divide": 12, "remainder": 14, "floor": 4, "ceil": 4, "rint": 4}
_INSTRUCTIONS |= {"maximum": 2, "minimum": 2, "negative": 0, "abs": 0, "reinterpret": 0}
_INSTRUCTIONS |= dict.fromkeys(("complex", "real", "imag"), 0)
_BRANCHING = {"divide", "sqrt", "sin", "cos", "atan2", "pow"}


def instructions(node: Expr, arch: Arch) -> float:
    """About how many instructions one operation takes, if it is not fused with another."""
    wide = arch.float_lanes / arch.double_lanes if node.dtype.name == "float64" else 1 + (node.dtype.itemsize == 8)
    return _instructions(node) * wide if isinstance(node, Op) else 0


def _instructions(node: Op) -> int:
    if node.name == "cast":
        return 1 if is_float(node.dtype) == is_float(node.operands[0].dtype) else 5
    if is_exp2(node.name, node.operands):
        return _INSTRUCTIONS["rsqrt"]
    return 1 if _by_power_of_two(node) else _INSTRUCTIONS.get(node.name, 1)


def fused_products(operations: Iterable[Expr]) -> set[Expr]:
    """The products that take no instruction beside the add that takes them in."""
    adds = (node for node in operations if isinstance(node, Op) and node.name in ("add", "subtract"))
    return {each for add in adds for each in [side for side in add.operands if _is_product(side)][:1]}


def branches(node: Expr) -> bool:
    """Whether its machine code has a branch for rare values, past which nothing else is scheduled."""
    return isinstance(node, Op) and node.name in _BRANCHING and _instructions(node) >= _INSTRUCTIONS["divide"]


def _by_power_of_two(node: Op) -> bool:
    divisor = node.operands[-1] if node.name in ("divide", "floor_divide", "remainder") else None
    return isinstance(divisor, Const) and abs(math.frexp(divisor.value)[0]) == 0.5


def arithmetic(operations: Iterable[Expr]) -> Counter[Hashable]:
    """The "flops", the "multiply_adds" among them, and the "singles" and "doubles": instructions, with those fused.

    Slow operations take "extra" instructions, and some are "stalls".
    """
    counts: Counter[Hashable] = Counter()
    for node in (node for node in operations if isinstance(node, Op)):
        counted = node.name not in _FREE and node.dtype.kind != "b"
        counts.update(extra=_instructions(node) - counted, stalls=int(branches(node)))
        if counted:
            fused = node.name in ("add", "subtract") and any(map(_is_product, node.operands))
            counts.update(flops=1, multiply_adds=int(fused))
            counts["doubles" if node.dtype.name == "float64" else "singles"] += not fused
    return counts


def _is_product(node: Expr) -> bool:
    """Whether it is a product, or a select that only decides whether one is made."""
    sides = node.operands[1:] if isinstance(node, Op) and node.name == "select" else (node,)
    return any(isinstance(side, Op) and side.name == "multiply" for side in sides)


def bytes_of(arrays: Iterable[Buffer], sizes: Mapping[Size, int]) -> int:
    return sum(elements_of(array, sizes) * array.dtype.itemsize for array in arrays)


def ideal_bytes(pipeline: Pipeline, sizes: Mapping[Size, int]) -> int:
    """The least traffic: each output, and of each input no more elements than its reads have points."""
    points: Counter[Buffer] = Counter()
    for definition in pipeline.definitions.values():
        for buffer, indices in {(read.buffer, read.indices) for read in definition.reads()}:
            axes = {symbol for position in indices for symbol in position.symbols if isinstance(symbol, Var)}
            points[buffer] += math.prod(axis.extent.evaluate(sizes) for axis in axes)
    elements = {buffer: elements_of(buffer, sizes) for buffer in (*pipeline.inputs, *pipeline.outputs)}
    elements |= {buffer: min(elements[buffer], points[buffer]) for buffer in pipeline.inputs}
    return sum(count * buffer.dtype.itemsize for buffer, count in elements.items())


def algorithm_work(
    pipeline: Pipeline, sizes: Mapping[Size, int], operand_types: Mapping[Buffer, str]
) -> Counter[Hashable]:
    """The algorithm's arithmetic, with each Func computed once at each of its points, and a term only for its own bin.

    The Funcs in `operand_types` sum on tensor cores. Their terms count under that type's name, and take no other
    instructions, since what goes into a factor is shared by many terms.
    """
    total: Counter[Hashable] = Counter()
    for definition in pipeline.definitions.values():
        points, terms = (
            math.prod(axis.extent.evaluate(sizes) for axis in axes) for axes in (definition.axes, definition.reduced)
        )
        steps = [Op(each.op, (unguarded(each.term),), each.dtype) for each in definition.reductions]
        terms = terms * points // max(math.prod(axis.extent.evaluate(sizes) for axis in scatterable(definition)), 1)
        if mixed := definition.mixed:  # all the outputs of a butterfly share what they choose among
            shared = arithmetic(
                {each for node in nodes(definition.result) if choice_of(node) is mixed for each in nodes(node)}
            )
            total.subtract({name: count * (points - points // mixed.extent.const) for name, count in shared.items()})
        for roots, times in ((steps, terms), (definition.exprs[len(steps) :], points)):
            each = arithmetic({node for root in roots for node in nodes(root)})
            if roots is steps and steps and definition.buffer in operand_types:
                each["singles"], each["doubles"], each[operand_types[definition.buffer]] = 0, 0, 1
            total.update({name: count * times for name, count in each.items()})
    return total


def slower_ceiling(work: Mapping[Hashable, int], moved_bytes: int, card: Card) -> tuple[Bound, float]:
    """Which of the card's ceilings the work meets first, and the microseconds that it then takes."""
    arch = (ARCHS | ISAS)[card.arch]
    issued = max(work["singles"], work["doubles"] * arch.float_lanes / arch.double_lanes)
    moving, computing = moved_bytes / card.gigabytes_per_second / 1e3, 2 * issued / card.teraflops / 1e6
    # Tensor cores work beside the other units.
    computing = max(
        computing, sum(2 * work[name] / tensor_peak(card, name) / 1e6 for name in OPERAND_TYPES if work[name])
    )
    return ("memory", moving) if moving >= computing else ("arithmetic", computing)
