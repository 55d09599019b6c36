"""The rules of sums: how wide an integer one must be, and which terms `where=` leaves out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ir import expr as ir
from ...ir.bounds import Predicate, Predicates, at_most, inside, less, unproven
from ...ir.expr import Access, Branch, Const, DType, Expr, IndexValue, Op, Reduce
from ...ir.index import Index, Var, index
from ...ir.ops import identity, is_float
from ...ir.ranges import fits, unwrapped_ranges
from . import types

# The low bits of these operations' results depend only on the low bits of their operands.
_MODULAR = ("add", "subtract", "multiply", "negative", "select")


def reduction(op: str, term: Expr, axes: tuple[Var, ...], dtype: DType, where: Expr | None) -> Expr:
    """A reduction in `dtype`. Only a sum of 32-bit integers may be wider than its term."""
    if where is not None:
        term = _only_where(op, term, where, summed=op == "add" and bool(axes))
    return Reduce(op, axes, term, dtype) if axes else types.convert(term, dtype)


def total(term: Expr, axes: tuple[Var, ...], asked: DType | None, where: Expr | None) -> Expr:
    """A sum in the type that is asked for, or else in one that no data can overflow."""
    term = types.convert(term, own := types.widened(term.dtype))
    if own.kind in "iu" and own.itemsize == 4:
        signed = own.kind == "i" or _may_be_negative(term)
        wide = asked if asked in (types.INT64, types.UINT64) else types.INT64 if signed else types.UINT64
        whole = _without_wrapping(term, wide)
        if asked is None:
            plain = Reduce("add", axes, term, own)
            asked = own if whole is term and fits(unwrapped_ranges(plain)[plain], own) else wide
        if asked == wide:
            return reduction("add", whole, axes, wide, where)
        term = whole if is_float(asked) else term
    return reduction("add", types.convert(term, asked or own), axes, asked or own, where)


def _may_be_negative(term: Expr) -> bool:
    """Whether an unsigned term, kept from wrapping, has a signed operand or a difference that may take it below 0."""

    def below(node: Expr) -> Sequence[Expr]:
        return _values(node) if isinstance(node, Op) and node.name in ("add", "multiply", "select") else ()

    # These three bring in no sign, though their own ranges may seem to where they pass int64.
    spans = unwrapped_ranges(whole := _without_wrapping(term, types.INT64))
    return any(node.dtype.kind == "i" and spans[node][0] < 0 for node in ir.nodes(whole, below) if not below(node))


def _without_wrapping(term: Expr, wide: DType) -> Expr:
    """The term, with 64 bits for the arithmetic in it that may pass 32. It is the same node if none may."""

    def below(node: Expr) -> Sequence[Expr]:
        match node:
            case Op("cast", (signed,), types.UINT32) if node is not term and signed.dtype.kind == "i":
                return () if _is_long(signed) else (signed,)  # it met an unsigned operand, and is to keep its sign
            case Op(name) if name in _MODULAR:
                return _values(node)
        return ()

    spans, done = unwrapped_ranges(term), dict[Expr, Expr]()
    for node in ir.nodes(term, below):
        sides, wraps = below(node), not fits(spans[node], node.dtype)
        if isinstance(node, IndexValue) and wraps:
            done[node] = types.convert(node, wide)
        elif isinstance(node, Op) and sides and (wraps or not done.keys().isdisjoint(sides)):
            done[node] = _retyped(node, [done.get(side) or _converted(side, wide) for side in sides])
    return done.get(term, term)


def without_unused_bits(root: Expr) -> Expr:
    """The same value, in which a 64-bit sum that is only cast to 32 bits or fewer is made in 32."""
    order = list(ir.nodes(root))
    if not any(isinstance(node, Reduce) and _is_long(node) for node in order):
        return root
    whole = {root}  # the nodes of which all the bits are used
    for node in reversed(order):
        cuts = isinstance(node, Op) and node.name == "cast" and node.dtype.kind in "iu" and not _is_long(node)
        if not (cuts or (node not in whole and _is_modular(node))):
            whole.update(ir.children(node))
    done: dict[Expr, Expr] = {}
    for node in order:
        new = [done[child] for child in ir.children(node)]
        if node in whole or not _is_long(node):
            idle = isinstance(node, Op) and node.name == "cast" and node.dtype == new[0].dtype != node.operands[0].dtype
            done[node] = new[0] if idle else ir.with_children(node, new)
            continue
        narrow = types.INT32 if node.dtype.kind == "i" else types.UINT32
        if not _is_modular(node):
            done[node] = _converted(ir.with_children(node, new), narrow)
        elif isinstance(node, Reduce):
            done[node] = replace(node, term=_converted(new[0], narrow), dtype=narrow)
        else:
            assert isinstance(node, Op)
            sides = [_converted(done[side], narrow) for side in _values(node)]
            done[node] = _retyped(replace(node, operands=tuple(new)), sides)
    return done[root]


def _is_long(node: Expr) -> bool:
    return node.dtype.kind in "iu" and node.dtype.itemsize == 8


def _is_modular(node: Expr) -> bool:
    """Whether it has 64 bits, of which the low 32 need only those of its operands."""
    match node:
        case Op("cast", (operand,)):
            return _is_long(node) and not is_float(operand.dtype)
        case Op(name):
            return _is_long(node) and name in _MODULAR
    return _is_long(node) and isinstance(node, Reduce) and node.op == "add"


def _values(node: Op) -> Sequence[Expr]:
    """An operation's operands, but for the condition of a select."""
    return node.operands[node.name == "select" :]


def _retyped(node: Op, values: Sequence[Expr]) -> Expr:
    if node.name == "cast":
        return values[0]
    return Op(node.name, (*node.operands[: node.name == "select"], *values), values[0].dtype)


def _converted(node: Expr, dtype: DType) -> Expr:
    """An integer cast, with no stop at a type between."""
    match node:
        case Const():
            return Const.of(node.value.astype(dtype), dtype)
        case Op("cast", (small,)) if small.dtype.itemsize < 4 and node.dtype == types.INT32:
            return types.convert(small, dtype)
    return types.convert(node, dtype)


def _only_where(op: str, term: Expr, where: Expr, summed: bool) -> Expr:
    """The term, counted only where the condition holds.

    A condition that only keeps a product's reads off their zero borders leaves it a product, for tensor cores.
    """
    tests, zeros = _as_tests(where), {test.gaps for test in zero_unless(term)}
    if not summed or tests is None or any(test.gaps not in zeros for test in unproven(tests)):
        return Op("select", (where, term, identity(op, term.dtype)), term.dtype)
    if not is_float(term.dtype) or not unproven(tests):
        return term
    return Branch(unproven(tests), term, identity(op, term.dtype), term.dtype, only_for_nan=True)


def _as_tests(condition: Expr) -> Predicates | None:
    """The condition as tests on indices, if it is no more than that."""
    tests: Predicates = ()
    for node in ir.nodes(condition, lambda node: node.operands if isinstance(node, Op) and node.name == "and" else ()):
        match node:
            case Op("and"):
                continue
            case Op("less" | "less_equal" | "greater" | "greater_equal" as name, sides):
                left, right = map(_as_index, sides if name.startswith("less") else sides[::-1])
                if left is not None and right is not None:
                    tests += ((at_most if name.endswith("equal") else less)(left, right),)
                    continue
        return None
    return tests


def _as_index(node: Expr) -> Index | None:
    if isinstance(node, Const) and node.dtype == types.INT32:
        return index(int(node.value))
    return node.index if isinstance(node, IndexValue) else None


def zero_unless(term: Expr) -> Iterator[Predicate]:
    """Predicates that each fail only where the term has a factor of zero."""

    def factors(node: Expr) -> Sequence[Expr]:
        match node:
            case Op("multiply" | "cast" | "tf32", operands):
                return operands
            case Op("select", (_, then, Const() as otherwise)) if otherwise.value == 0:
                return (then,)
        return ()

    for read in ir.nodes(term, factors):
        if isinstance(read, Access) and read.border and read.border.fill.value == 0:
            for position, extent, mode in zip(read.indices, read.buffer.shape, read.modes):
                yield from inside(position, extent) if mode == "constant" else ()
