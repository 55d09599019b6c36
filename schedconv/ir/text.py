"""The IR as text, for error messages, `kernel.loops` and `kernel.ir`."""

import math
from collections.abc import Iterable, Iterator, Sequence

from .bounds import Predicate, Predicates
from .expr import Access, Branch, Buffer, Const, Expr, IndexValue, Lookup, Named, Op, Reduce
from .index import Atom, Div, Fold, Index, Mod, Product, Symbol, Var, factors
from .program import Program
from .stmt import (
    FULLY,
    Alias,
    Barrier,
    Body,
    BulkCopy,
    BulkStore,
    Commit,
    Copy,
    Declare,
    Event,
    For,
    GridWait,
    If,
    InitMbarrier,
    Let,
    LetValue,
    LoadMatrices,
    MatrixProduct,
    Mma,
    MmaCommit,
    MmaFence,
    MmaWait,
    Nested,
    Pick,
    Prefetch,
    ProxyFence,
    Rarely,
    RefillFence,
    Routine,
    Run,
    Scatter,
    Section,
    Select,
    Shuffle,
    Stmt,
    Store,
    StoreWait,
    ThreadFor,
    Transpose,
    Wait,
    inner,
)


class IndexPrinter:
    """Prints in Python's notation; the CUDA printer overrides what C spells differently."""

    def symbol(self, symbol: Symbol) -> str:
        return symbol.name

    def division(self, atom: Div | Mod) -> str:
        sign = "//" if isinstance(atom, Div) else "%"
        return f"{self.factor(atom.index)} {sign} {self.operand(atom.divisor)}"

    def fold(self, atom: Fold) -> str:
        return f"{atom.mode}({self.index(atom.index)}, {self.index(atom.extent)})"

    def atom(self, atom: Atom) -> str:
        match atom:
            case Div() | Mod():
                return self.division(atom)
            case Fold():
                return self.fold(atom)
            case Product():
                first, *rest = factors(atom)
                return " * ".join([self.atom(first), *(self.operand(Index({part: 1})) for part in rest)])
        return self.symbol(atom)

    def index(self, value: Index) -> str:
        terms = [
            (factor, self.atom(atom) + (f" * {abs(factor)}" if abs(factor) != 1 else ""))
            for atom, factor in value.terms.items()
        ]
        if value.const or not terms:
            terms.append((value.const, str(abs(value.const))))
        # Start with something positive, so that no minus sign binds to a dividend.
        lead = next((term for term in terms if term[0] >= 0), None)
        if lead is None:
            return str(value.const) if value.fixed else f"-{self.operand(-value)}"
        terms.remove(lead)
        return lead[1] + "".join(f" {'+' if factor > 0 else '-'} {text}" for factor, text in terms)

    def factor(self, value: Index) -> str:
        """An index's text, fit to stand left of a product or a division."""
        single = len(value.terms) + bool(value.const) <= 1
        return self.index(value) if single else f"({self.index(value)})"

    def operand(self, value: Index) -> str:
        """An index's text, fit to stand right of a product or a division."""
        plain = value.fixed or isinstance(value.atom, Symbol | Fold)
        return self.index(value) if plain else f"({self.index(value)})"

    def test(self, test: Predicate) -> str:
        if test.left.fixed and test.relation == "<=":
            return f"{self.index(test.right)} >= {test.left.const}"
        return f"{self.index(test.left)} {test.relation} {self.index(test.right)}"


show_index = IndexPrinter().index


def show_indices(indices: Iterable[Index]) -> str:
    return ", ".join(map(show_index, indices))


def axis_labels(positions: Sequence[Index]) -> tuple[str, ...]:
    """A name for each position: the counter that moves it the least, an output's first. A repeat is numbered."""

    def label(position: Index) -> str:
        steps = {atom: abs(position.terms.get(atom, math.inf)) for atom in position.atoms() if isinstance(atom, Var)}
        return min(steps, key=lambda axis: (axis.reduces, steps[axis])).name if steps else ""

    labels = tuple(label(position) or f"axis{d}" for d, position in enumerate(positions))
    return tuple(name + str(labels[: d + 1].count(name)) * (name in labels[:d]) for d, name in enumerate(labels))


def axis_names(rank: int, labels: Sequence[str] = (), stem: str = "element") -> list[str]:
    """Names for the positions in an array. `labels` are what the algorithm calls its axes."""
    if rank <= 2:
        return [name if stem == "element" else f"{stem}_{name}" for name in ["row", "column"][2 - rank :]]
    return [f"{stem}_{label}" for label in labels[:rank]] or [f"{stem}{d}" for d in range(rank)]


def show_shape(shape: Iterable[Index | int]) -> str:
    extents = (str(e) if isinstance(e, int) else IndexPrinter().factor(e) for e in shape)
    return "x".join(extents) or "1"


def show_tests(tests: Predicates) -> str:
    return " and ".join(map(IndexPrinter().test, tests))


def show_expr(node: Expr, depth: int = 20, borders: bool = False) -> str:
    def show(child: Expr) -> str:
        return show_expr(child, depth - 1, borders)

    if not depth:
        return "..."
    match node:
        case Const():
            return str(node.value)
        case Access() if borders and node.border:
            modes = ", ".join(map(str, node.modes))
            return f"border({node.buffer.name}, {modes})[{show_indices(node.indices)}]"
        case Access():
            return f"{node.buffer.name}[{show_indices(node.indices)}]"
        case IndexValue():
            return show_index(node.index)
        case Named():
            return node.name
        case Op():
            name = node.dtype if node.name == "cast" else node.name
            return f"{name}({', '.join(map(show, node.operands))})"
        case Reduce():
            op = (
                node.op
                if node.op != "rank"
                else "median"
                if node.place is None
                else f"rank {show_index(node.place)} of"
            )
            return f"{op}({show(node.term)} for {', '.join(a.name for a in node.axes)})"
        case Lookup():
            values = ", ".join(f"{var.name} = {show(at)}" for var, at in zip(node.vars, node.at))
            return f"({show(node.value)} with {values})"
        case Branch():
            return f"({show(node.then)} if {show_tests(node.tests)} else {show(node.otherwise)})"


def show_read(read: Access) -> str:
    """A read's text for a message, without the long indices of a persistent or fused loop."""
    text = show_expr(read)
    return text if len(text) <= 80 else f"{read.buffer.name}[...]"


def _declaration(buffer: Buffer) -> str:
    swizzle = f", swizzled by {buffer.swizzle} bytes" * bool(buffer.swizzle)
    return f"{buffer.name}: {buffer.dtype}[{show_indices(buffer.shape)}] in {buffer.space}{swizzle}"


def _line(stmt: Stmt) -> str:
    match stmt:
        case Let():
            return f"{stmt.symbol.name} = {show_index(stmt.value)}"
        case LetValue():
            return f"{stmt.symbol.name} = {show_expr(stmt.value)}"
        case Declare(buffer, value):
            return _declaration(buffer) + (f" = {show_expr(value)}" if value else "")
        case Select(target, source, network):
            return f"{target.buffer.name} = {len(network.steps)} minima and maxima of {source.buffer.name}"
        case Scatter(target, value, atomic=True):
            return f"atomically: {show_expr(target)} = {show_expr(value, borders=True)}"
        case Store():
            return f"{show_expr(stmt.target)} = {show_expr(stmt.value, borders=True)}"
        case Copy(target, source, elements, asynchronous):
            return f"{'async ' * asynchronous}copy {elements} elements: {show_expr(target)} = {show_expr(source)}"
        case BulkCopy(target, source, corner):
            return f"bulk copy: {target.name} = {source.buffer.name} from [{show_indices(corner)}]"
        case BulkStore(tile, array, corner):
            return f"bulk store: {array.buffer.name} from [{show_indices(corner)}] = {tile.name}"
        case StoreWait():
            return "wait until the bulk stores have been read"
        case Pick(buffer, copy, copies):
            return f"{buffer.name} is copy {show_index(copy)} of {copies}"
        case Routine(buffer, parameters):
            return f"to fill {buffer.name}({', '.join(var.name for var in parameters)}):"
        case Run(buffer, arguments):
            return f"fill {buffer.name}({show_indices(arguments)})"
        case InitMbarrier(mbarrier):
            return f"set up {mbarrier.name}"
        case RefillFence(mbarrier):
            return f"fence the copies that report to {mbarrier.name}"
        case MatrixProduct(instruction, accumulator, operands, term):
            factors = " * ".join(show_expr(operand.value, borders=True) for operand in operands)
            return f"{instruction}: {accumulator.buffer.name} += {factors} for {term.name}"
        case LoadMatrices(target, source, _, groups, transposed):
            return f"load {groups} x 8 rows{', transposed' * transposed}: {show_expr(target)} = {show_expr(source)}"
        case Mma(instruction, accumulator, (left, right)):
            return f"{instruction}: {show_expr(accumulator)} += {show_expr(left)} * {show_expr(right)}"
        case Transpose(accumulators):
            return f"transpose each 8x8 block of {accumulators.name}"
        case MmaFence(registers):
            return f"hand {', '.join(buffer.name for buffer in registers)} to the tensor cores"
        case MmaCommit():
            return "commit the tensor cores' work"
        case MmaWait(pending):
            return "wait for the tensor cores" + " but the last step" * pending
        case Prefetch(buffer, address):
            return f"prefetch {buffer.name} at {show_index(address)}"
        case GridWait():
            return "wait for the last kernel"
        case ProxyFence():
            return "proxy fence, for the tensor cores"
        case Commit():
            return "commit async copies"
        case Wait(mbarrier, pending):
            but = f" but the last {pending} groups" if pending else ""
            return f"wait for {mbarrier.name if mbarrier else 'async copies'}{but}"
        case Barrier(team):
            return f"barrier of {team.size} threads" if team else "barrier"
        case Shuffle(element, op, distance):
            return f"{show_expr(element)} = {op}(it, that of thread ^ {distance})"
        case For(var, _, unroll, start):
            limits = [var.extent] if start == 0 else [start, var.extent]
            steps = " in lanes" if stmt.lane else f" step {stmt.stride}" * (stmt.stride > 1)
            how = "" if unroll is None else " unrolled" if unroll == FULLY else f" unrolled by {unroll}"
            return f"for {var.name} in range({show_indices(limits)}){steps}{' rolled' if unroll == 1 else how}:"
        case If():
            return f"if {show_tests(stmt.tests)}:"
        case Rarely(condition):
            return f"if {show_expr(condition)}:"
        case Section():
            return f"# {stmt.comment}"
        case Alias(name, value):
            return f"{name} may stand for {show_index(value)}"
        case Event(kind, buffer, team):
            return f"{kind} {buffer.name}" + (f", each {team.size} threads their own" if team else "")
        case ThreadFor(variables, _, one_each):
            points = ", ".join(f"{var.name} in range({show_index(var.extent)})" for var in variables)
            return f"{'threads' if one_each else 'distributed over threads'} {points}:" if points else "one thread:"


def show_body(body: Body, indent: str) -> Iterator[str]:
    for stmt in body:
        if not (isinstance(stmt, Alias) and stmt.value.fixed):
            yield indent + _line(stmt)
        if isinstance(stmt, Nested):
            yield from show_body(stmt.body, indent + "  " * (not isinstance(stmt, Section)))
        if isinstance(stmt, If) and stmt.otherwise:
            yield indent + "else:"
            yield from show_body(stmt.otherwise, indent + "  ")


def show_program(program: Program) -> str:
    lines = []
    for launch in program.launches:
        names, limit = ", ".join(output.name for output in launch.outputs), "at most " * launch.persistent
        shape = f"grid {limit}({show_indices(launch.grid)}), {launch.threads} threads"
        lines.append(f"kernel {names}: {shape if launch.threads else f'{show_index(launch.grid[0])} tasks'}")
        for place in launch.shared:
            copies = f", {place.copies} copies" * (place.copies > 1)
            lines.append(f"  {_declaration(place.buffer)} at byte {place.offset}{copies}")
        lines += show_body(launch.body, "  ")
    return "\n".join(lines) + "\n"


def outline(body: Body, indent: str) -> Iterator[str]:
    """The loops and stages of a nest whose threads are not yet mapped."""
    for stmt in body:
        match stmt:
            case Section(comment, inside, computes):
                yield f"{indent}# {comment}"
                yield from outline(inside if computes else (), indent)
            case For(var) if var.extent != var.step:
                yield indent + _line(stmt)
                yield from outline(stmt.body, indent + "  ")
            case ThreadFor(variables) if variables:
                yield indent + _line(stmt)
                yield from outline(stmt.body, indent + "  ")
            case Store(target) | Select(target) | Copy(target):
                yield f"{indent}{target.buffer.name}[...] = ..."
            case MatrixProduct(instruction, accumulator, operands, term):
                names = ", ".join(var.name for var in (*(operand.row for operand in operands), term))
                yield f"{indent}{accumulator.buffer.name}[...] += ...  # {instruction} over {names}"
            case _:
                yield from outline(inner(stmt), indent)
