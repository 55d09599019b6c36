"""Spells expressions out as statements: repeated values get variables, and inlined reductions get loops."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import groupby

from ...ir import expr as ir
from ...ir import ops
from ...ir.expr import Access, Branch, Buffer, Const, Expr, IndexValue, Lookup, Named, Op, Reduce
from ...ir.index import Fold, Index, Var
from ...ir.ops import in_type
from ...ir.stmt import Alias, Body, Declare, If, LetValue, Scatter, Stmt, Store, find, loops, map_bodies
from ...ir.text import axis_labels, axis_names
from ..nests.ranks import by_counting, by_network, window_of
from ..sums import accumulator_type
from ..variant import Variant

_LONGEST = 16  # nodes in one printed expression


def spell_values(body: Body, variant: Variant) -> Body:
    done: list[Stmt] = []
    for stores, group in groupby(body, lambda stmt: isinstance(stmt, Store)):
        run = tuple(group)
        nested = (map_bodies(stmt, partial(spell_values, variant=variant)) for stmt in run)
        done += _spell_stores(find(run, Store), variant) if stores else nested
    return tuple(done)


def _spell_stores(stores: list[Store], variant: Variant) -> Iterator[Stmt]:
    """A value that one store has put in a variable serves those that follow, if none of them writes what it reads."""
    known: dict[tuple[object, ...], Expr] = {}
    kept: dict[Expr, Expr] = {}
    written = {store.target.buffer for store in stores}
    for store in stores:
        before, value, variables = _spell(_shared(store.value, known), kept, variant)
        kept = {node: local for node, local in variables.items() if node in kept or not _reads(node, written)}
        # A scatter's element has been given its variables.
        yield from (
            *before,
            replace(store, target=_updated(value) if isinstance(store, Scatter) else store.target, value=value),
        )


def _updated(value: Expr) -> Access:
    element = ir.children(value)[0]
    assert isinstance(element, Access)
    return element


def _shared(root: Expr, known: dict[tuple[object, ...], Expr]) -> Expr:
    """Makes equal subexpressions one node, and drops the casts of a float to a wider one and back."""

    def visit(node: Expr) -> Expr:
        match node:
            case Op("cast", (Op("cast", (value,)) as wide,)) if value.dtype == node.dtype:
                if (
                    ops.is_float(value.dtype)
                    and ops.is_float(wide.dtype)
                    and wide.dtype.itemsize > value.dtype.itemsize
                ):
                    return value
        return known.setdefault((type(node), *(getattr(node, each.name) for each in fields(node))), node)

    return ir.rewrite(root, visit)


def _reads(root: Expr, buffers: Container[Buffer]) -> bool:
    return any(isinstance(node, Access) and node.buffer in buffers for node in ir.nodes(root))


def _spell(root: Expr, outside: dict[Expr, Expr], variant: Variant) -> tuple[Body, Expr, dict[Expr, Expr]]:
    """Statements to run first, what is left of the expression, and the variables in scope: `outside`'s and new ones."""
    variables = dict(outside)

    def below(node: Expr) -> tuple[Expr, ...]:
        return () if node in outside else ir.strict_children(node)

    order = list(ir.nodes(root, below))
    uses = Counter(child for node in order for child in below(node))
    before: list[Stmt] = []
    spelled: dict[Expr, Expr] = {}
    lengths: dict[Expr, int] = {}
    looked_up: dict[tuple[Expr, Index], Var] = {}

    def declare(name: str, node: Expr, value: Expr | None) -> Access:
        local = Buffer(name, (value or node).dtype, (), "registers")[()]
        before.append(Declare(local.buffer, value))
        variables[node] = in_type(local, node.dtype)
        return local

    for node in order:
        value = ir.with_children(node, [spelled[child] for child in below(node)]) if below(node) else node
        length = 1 + sum(lengths[child] for child in below(node))
        if isinstance(value, Lookup) and node not in outside:
            # The same read may be spelled out twice in one scope.
            own = {}
            for var, at in zip(value.vars, value.at):
                if (at, var.extent) not in looked_up:
                    looked_up[at, var.extent] = replace(var)
                    before.append(LetValue(looked_up[at, var.extent], at))
                own[var] = looked_up[at, var.extent]
            inner, read, _ = _spell(ir.substitute(value.value, own), {}, variant)
            before += inner
            value = declare(_name(value.value), node, read) if uses[node] > 1 and not _is_short(read) else read
        elif node in outside:
            value = outside[node]
        elif isinstance(value, Named):
            value = value.value if _is_short(value.value) else declare(value.name, node, value.value)
        elif isinstance(node, Reduce) and node.op == "rank":
            window, each = window_of(node, on_cpu=False), partial(loops, node.axes)
            ranked = (
                by_network(window, "rank", (), (), (), True) if window else by_counting(node, "rank", (), each, variant)
            )
            before += spell_values(ranked.body, variant)
            value = ranked.value if _is_short(ranked.value) else declare("rank", node, ranked.value)
        elif isinstance(node, Reduce):
            inner, term, _ = _spell(node.term, variables, variant)
            accumulator = declare("acc", node, ops.identity(node.op, accumulator_type(node, variant)))
            update = Store(accumulator, Op(node.op, (accumulator, in_type(term, accumulator.dtype)), accumulator.dtype))
            before += loops(node.axes, (*_repeated_folds(node.term), *inner, update))
            value = variables[node]
        elif isinstance(node, Branch):
            before += _aliases(node)
            (first, then, _), (second, otherwise, _) = (_spell(side, variables, variant) for side in ir.children(node))
            if all(isinstance(stmt, Alias) for stmt in first + second):
                before += first + second
                value = declare(_name(node), node, Branch(node.tests, then, otherwise, node.dtype))
            else:
                value = element = declare(_name(node), node, None)
                before.append(If(node.tests, (*first, Store(element, then)), (*second, Store(element, otherwise))))
        elif not _is_short(value) and (uses[node] > 1 or (length > _LONGEST and node is not root)):
            value = declare(_name(node), node, value)
        spelled[node], lengths[node] = value, 1 if _is_short(value) else length
    last = before[-1] if before else None
    if isinstance(root, Branch) and isinstance(last, Declare) and last.value:
        return tuple(before[:-1]), last.value, outside
    return tuple(before), spelled[root], variables


def _is_short(node: Expr) -> bool:
    node = node.operands[0] if isinstance(node, Op) and node.name in ("real", "imag") else node
    return isinstance(node, Const | IndexValue) or (isinstance(node, Access) and node.buffer.space == "registers")


def _name(node: Expr) -> str:
    while isinstance(node, Branch):
        node = node.then
    if isinstance(node, Named):
        return f"{node.name}_value"
    return f"{node.buffer.name.removesuffix('_tile')}_value" if isinstance(node, Access) else "value"


def _aliases(node: Branch) -> Body:
    """Names the coordinates of a guarded read inside a reduction, which its tests repeat."""
    if not isinstance(read := node.then, Access):
        return ()
    stem = "tile" if read.buffer.space == "shared" else read.buffer.name
    return _coordinates(stem, [at for at in read.indices if any(isinstance(s, Var) and s.reduces for s in at.symbols)])


def _repeated_folds(term: Expr) -> Body:
    reads = [node for node in ir.nodes(term, ir.strict_children) if isinstance(node, Access)]
    folds = Counter(position for read in reads for position in read.indices if isinstance(position.atom, Fold))
    return _coordinates("source", [position for position, count in folds.items() if count > 1])


def _coordinates(stem: str, positions: list[Index]) -> Body:
    labels = [label.partition("_")[0] for label in axis_labels(positions)]  # x_part moves along x
    return tuple(map(Alias, axis_names(len(positions), labels, stem), positions))
