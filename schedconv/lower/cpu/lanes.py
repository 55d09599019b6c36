"""Runs one loop of each phase in SIMD lanes: the vectorized one, or else the fastest over threads.

Lanes are independent, so no dependence needs finding. A vector whose lanes disagree on a test goes lane by lane.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ...ir import expr as ir
from ...ir.bounds import Predicate, Predicates, at_most, equal, less, proves
from ...ir.expr import Access, Branch, Buffer, Expr, IndexValue, Op, Pairs
from ...ir.hardware import CACHE_LINE, Arch
from ...ir.index import Div, Fold, Index, LaneCount, Name, Var, fold, index, unflatten
from ...ir.ops import is_float
from ...ir.regions import solved, throughout
from ...ir.stmt import (
    FULLY,
    Alias,
    Body,
    Declare,
    For,
    If,
    Let,
    LetValue,
    Rarely,
    Scatter,
    Section,
    Select,
    Stmt,
    Store,
    ThreadFor,
    all_accesses,
    find,
    guarded,
    inner,
    loops,
    map_bodies,
    own_exprs,
    own_indices,
    substitute,
    transform,
    walk,
)
from .interior import interior, rolled
from .registers import each_element, in_lanes, with_buffers

_NARROWEST_BYTES = 16  # of any CPU's vectors
_FEWEST_LANES = 4  # that are better than wider vectors with a tail


def make_lanes(body: Body, vectorized: set[Var], arch: Arch) -> Body:
    return transform(body, lambda stmt: _phase(stmt, vectorized, arch) if isinstance(stmt, ThreadFor) else (stmt,))


def _phase(phase: ThreadFor, vectorized: set[Var], arch: Arch) -> Body:
    if any(stmt.var in vectorized for stmt in find(phase.body, For)):
        body = loops(phase.vars, _without_edges(phase.body, vectorized))
    else:
        threads, body = _merged(phase.vars, phase.body, arch)
        body, vectorized = loops(threads, body), set(threads[-1:])
    chosen = _outermost(body, vectorized)
    size = max((_Vectorizer(loop, 1).itemsize() for loop in chosen), default=1)
    if (most := _most_lanes([loop.var.extent.const for loop in chosen], size, arch)) < 2:
        return body
    lane = Var("lane", index(LaneCount("LANES", (1, most), size)))

    def visit(body: Body) -> Body:
        done: Body = ()
        for stmt in body:
            if isinstance(stmt, For) and stmt.var in vectorized:
                steady, loop = _steady_tests(stmt)
                done += guarded(steady, (*_steady_folds(loop), *_Vectorizer(loop, most).loop(lane)))
            else:
                done += (map_bodies(stmt, visit),)
        return done

    return _as_vectors(visit(body), lane, most)


def _lone_guard(loop: For) -> If | None:
    """The tests round all of a long loop's work."""
    work = [stmt for stmt in loop.body if not isinstance(stmt, Alias)]
    lone = len(work) == 1 and loop.unroll != FULLY
    return work[0] if lone and isinstance(work[0], If) and not work[0].otherwise else None


def _steady_tests(loop: For) -> tuple[Predicates, For]:
    """The tests that can stand outside the loop, and the loop without them."""
    if not (guard := _lone_guard(loop)):
        return (), loop
    rest = guarded(tuple(test for test in guard.tests if loop.var in test.symbols), guard.body)
    body = tuple(new for stmt in loop.body for new in (rest if stmt is guard else (stmt,)))
    return tuple(test for test in guard.tests if loop.var not in test.symbols), replace(loop, body=body)


def _steady_folds(loop: For) -> Body:
    """Names for the folds that stay the same throughout a long loop."""
    own = {stmt.var for stmt in find((loop,), For)} | {stmt.symbol for stmt in find(loop.body, LetValue)}
    atoms = (atom for stmt in walk(loop.body) for value in own_indices(stmt) for atom in value.atoms())
    folds = {index(atom): None for atom in atoms if isinstance(atom, Fold) and index(atom).symbols.isdisjoint(own)}
    return tuple(Alias("folded", value) for value in folds) if loop.unroll != FULLY else ()


def _live_end(loop: For) -> Index:
    """Past which a long loop has no work."""
    end, guard = loop.var.extent, _lone_guard(loop)
    for bound in (solved(test, loop.var, upper=True) for test in (guard.tests if guard else ())):
        end = end if bound is None else fold("nearest", bound, end + 1)
    return end


def _outermost(body: Body, vectorized: set[Var]) -> list[For]:
    found: list[For] = []
    for stmt in body:
        found += [stmt] if isinstance(stmt, For) and stmt.var in vectorized else _outermost(inner(stmt), vectorized)
    return found


def _most_lanes(extents: Sequence[int], itemsize: int, arch: Arch) -> int:
    """Those of the widest vectors that divide the loops, on any CPU; or else of this one's, with a tail."""
    own, longest = arch.simd_bytes // itemsize, max(extents, default=1)
    even = math.gcd(CACHE_LINE // itemsize, *extents)
    if even >= own or (even >= _FEWEST_LANES and longest < 2 * own):
        return even if extents else 1
    return min(own, 1 << max(longest, 1).bit_length() - 1)


def _merged(threads: tuple[Var, ...], body: Body, arch: Arch) -> tuple[tuple[Var, ...], Body]:
    """Makes one loop of the last two, if the last is too short for vectors and the two store side by side."""
    stores = [stmt.target for stmt in find(body, Store) if stmt.target.buffer.space != "registers"]
    while len(threads) > 1 and stores and threads[-1].extent.const % (arch.simd_bytes // 4):
        *others, outer, last = threads
        run = Var("element", outer.extent * last.extent)
        values = dict(zip((outer, last), unflatten(index(run), [outer.extent, last.extent])))
        stores = [store.buffer[[at.substitute(values) for at in store.indices]] for store in stores]
        if last.extent.const >= arch.simd_bytes // 4 or any(_step(each.address, run, 1) != 1 for each in stores):
            break
        threads, body = (*others, run), substitute(body, values)
    return threads, body


def _without_edges(body: Body, vectorized: set[Var]) -> Body:
    """Gives a block of registers a version with no tests, and a short one for the blocks at a border or a tail."""
    unrolled = {loop.var for loop in find(body, For) if loop.unroll == FULLY or loop.var in vectorized}

    def matters(test: Predicate, folds: bool) -> bool:
        """The C compiler makes a fold ahead of the sum, if neither its steps nor the lanes move that."""
        moved = any(var in vectorized or (isinstance(var, Var) and var.reduces) for var in test.symbols)
        return not test.symbols.isdisjoint(unrolled) and (moved or not folds)

    def starts_block(stmt: Stmt) -> bool:
        if isinstance(stmt, Section):
            return any(map(starts_block, stmt.body))
        return (isinstance(stmt, For) and stmt.var in unrolled) or (
            isinstance(stmt, Declare) and bool(stmt.buffer.shape)
        )

    if not any(map(starts_block, body)):
        return tuple(map_bodies(stmt, lambda body: _without_edges(body, vectorized)) for stmt in body)
    first = next((n for n, stmt in enumerate(body) if interior((stmt,), {}, matters)[0]), len(body))
    tests, quick = interior(body[first:], {}, matters)
    if not tests:
        return interior(body, {}, matters)[1]
    # Rolled loops index a copy, since they would push the registers out to memory.
    used, lanes = {element.buffer for element in all_accesses(body[first:])}, in_lanes(body, vectorized)
    held = [stmt.buffer for stmt in find(body[:first], Declare) if stmt.buffer.shape and stmt.buffer in used]
    copies = {buffer: replace(buffer, name=f"{buffer.name}_copy") for buffer in held}
    slow: Body = ()
    for buffer, copy in copies.items():
        along = vectorized if buffer in lanes else None
        slow += Declare(copy), *each_element(buffer, lambda at, b=buffer: Store(copies[b][at], b[at]), along)  # type: ignore[misc]
    return *interior(body[:first], {}, matters)[1], If(tests, quick, slow + with_buffers(rolled(body[first:]), copies))


def _step(value: Index, var: Var, most: int) -> int | None:
    """How far the index moves from lane to lane, in any vector of at most so many. None if that is uneven."""
    if var not in value.symbols:
        return 0
    if var not in (value - Index({var: (factor := value.terms.get(var, 0))})).symbols:
        return factor
    if most == 1:
        return None
    start, lane = Var("start", var.extent, most), Var("lane", index(most))
    rest = value.substitute({var: index(start) + lane})
    factor = rest.terms.get(lane, 0)
    return None if lane in (rest - Index({lane: factor})).symbols else factor


class _Vectorizer:
    """Turns one loop into a loop over vectors of at most `most` lanes."""

    def __init__(self, loop: For, most: int) -> None:
        self._loop, self._var, self._most = loop, loop.var, most
        self._steps = cache(lambda value: _step(value, loop.var, most))
        self._gathers: set[Var] = set()  # the variables that each lane takes from data of its own
        self._own = {stmt.buffer for stmt in find(loop.body, Declare)}
        self._varying = self._varying_in(loop.body)

    def _step(self, value: Index) -> int | None:
        return self._steps(value) if self._gathers.isdisjoint(value.symbols) else None

    def _varying_in(self, body: Body) -> set[Buffer]:
        """The variables that the loop declares, and whose lanes may differ."""
        self._varying = found = set()

        def visit(body: Body, parted: bool) -> None:
            for stmt in body:
                differs = parted or any(map(self._differs, own_exprs(stmt)))
                if differs and isinstance(stmt, Store | Select):
                    found.update({stmt.target.buffer} & self._own)
                if differs and isinstance(stmt, Declare) and stmt.value:
                    found.add(stmt.buffer)
                if isinstance(stmt, LetValue) and self._differs(stmt.value):
                    self._gathers.add(stmt.symbol)
                visit(inner(stmt), differs or (isinstance(stmt, If) and any(map(self._parts, stmt.tests))))

        count = -1
        while count < (count := len(found) + len(self._gathers)):
            visit(body, False)
        return found

    def _parts(self, test: Predicate) -> bool:
        """Whether lanes may disagree on the test."""
        return self._step(test.gaps[0]) != 0

    def _moves(self, node: Expr) -> bool:
        if isinstance(node, Access):
            return node.buffer in self._varying or any(self._step(position) != 0 for position in node.indices)
        return any(self._step(position) != 0 for position in ir.own_indices(node))

    def _differs(self, root: Expr) -> bool:
        return any(map(self._moves, ir.nodes(root)))

    def itemsize(self) -> int:
        """The bytes of the widest value that differs between lanes. Arithmetic on floats has at least 4."""
        sizes, differing = [1], set[Expr]()
        for node in (node for stmt in walk(self._loop.body) for root in own_exprs(stmt) for node in ir.nodes(root)):
            if self._moves(node) or not differing.isdisjoint(ir.children(node)):
                differing.add(node)
                floats = isinstance(node, Op) and any(is_float(each.dtype) for each in (node, *node.operands))
                sizes += [4 if isinstance(node, IndexValue) else node.dtype.itemsize, 4 * floats]
        return max(sizes)

    def loop(self, lane: Var) -> Body:
        loop, var, count = self._loop, self._var, lane.extent.atom
        shared = (stmt.target for stmt in find(loop.body, Store) if stmt.target.buffer not in self._own)
        if any(self._step(target.address) == 0 for target in shared):
            return (loop,)  # the lanes would each store to one place
        assert isinstance(count, LaneCount)
        self._lane, self._ends = lane, {var: (index(var), lane.extent + var - 1)}
        self._fewest = min(self._most, _NARROWEST_BYTES // count.itemsize)
        tests, quick = interior(loop.body, {}, lambda test, folds: self._parts(test))
        ragged, long = bool(var.extent.const % self._most), loop.unroll != FULLY and var.extent.const > 2 * self._most
        if long and (tests or ragged) and (parts := self._in_parts(tests, quick)):
            return parts
        tests, quick = interior(loop.body, self._ends, lambda test, folds: self._parts(test))
        tail = (at_most(lane.extent + var, var.extent),) * ragged
        inside = (less(index(var) + lane, var.extent),) * ragged
        quick = self._vectors_of(quick)
        slow = For(lane, guarded(inside, self._one_lane(loop.body)))
        return (replace(loop, body=guarded(tail + tests, quick, (slow,)), lane=lane),)

    def _in_parts(self, tests: Predicates, quick: Body) -> Body:
        """A loop over the whole vectors that pass the tests, between two over the other elements.

        Nothing, unless each test is a bound on the counter.
        """
        var, lanes = self._var, self._lane.extent
        lows, highs = ([at for t in tests if (at := solved(t, var, upper)) is not None] for upper in (False, True))
        if len(lows + highs) < len(tests):
            return ()
        named: list[Stmt] = []

        def name(word: str, value: Index) -> Index:
            if value.fixed:
                return value
            named.append(Let(symbol := Name(f"{var.name}_{word}", (0, var.extent.const)), value))
            return index(symbol)

        def part(body: Body, first: Index, last: Index, lane: Var | None = None) -> For:
            own = Var(var.name, last)
            return For(own, substitute(body, {var: own}), self._loop.unroll if lane else None, first, lane=lane)

        end, start = name("end", live := _live_end(self._loop)), index(0)
        for low in lows:
            start += fold("nearest", low - start, var.extent + 1)
        start = name("start", fold("nearest", (start + lanes - 1) // lanes * lanes, end + 1)) if lows else start
        room = end - start
        for high in (high for high in highs if not proves(at_most(live, high))):
            room = fold("nearest", high - start, room + 1)
        stop, slow = name("stop", start + room // lanes * lanes), rolled(self._loop.body)
        head = (part(slow, index(0), start),) * bool(lows)
        return *named, *head, part(self._vectors_of(quick), start, stop, self._lane), part(slow, stop, end)

    def _vectors_of(self, body: Body) -> Body:
        self._varying = self._varying_in(body)
        self._vectors = {each: replace(each, shape=(*each.shape, self._lane.extent)) for each in self._varying}
        return self._body(body)

    def _one_lane(self, body: Body) -> Body:
        own = {stmt.buffer for stmt in find(body, Declare)}
        vectors = {buffer: vector for buffer, vector in self._vectors.items() if buffer not in own}
        body = substitute(rolled(body), {self._var: index(self._var) + self._lane})
        return with_buffers(body, vectors, lambda element: (*element.indices, index(self._lane)))

    def _body(self, body: Body) -> Body:
        done, rest = list[Stmt](), list(body)
        while rest:
            stmt = rest.pop(0)
            if isinstance(stmt, Store) and rest and (both := self._interleaved(stmt, rest[0])):
                done += both
                rest.pop(0)
            else:
                done += self._statement(stmt)
        return tuple(done)

    def _interleaved(self, first: Store, second: Stmt) -> Body:
        """The parts of complex numbers, as two whole vectors that each take from both."""
        buffer, lane = first.target.buffer, self._lane
        if not (isinstance(buffer, Pairs) and isinstance(second, Store) and second.target.buffer is buffer):
            return ()
        if second.target.address - first.target.address != 1 or self._step(first.target.address) != 2:
            return ()
        real, imag = (Buffer(name, buffer.dtype, (lane.extent,), "registers") for name in ("real", "imag"))
        stores = (
            Store(
                buffer[(*first.target.indices[:-1], at)],
                ir.branch((equal(at % 2, 0),), real[[at // 2]], imag[[at // 2]]),
            )
            for at in (index(lane), lane.extent + lane)
        )
        return Declare(real, self._value(first.value)), Declare(imag, self._value(second.value)), *stores

    def _statement(self, stmt: Stmt) -> Body:
        match stmt:
            case Declare(buffer, value):
                return (Declare(self._vectors.get(buffer, buffer), value and self._value(value)),)
            case LetValue(symbol, value):
                return (LetValue(symbol, self._value(value)),)
            case Scatter(target) if self._moves(target):
                return self._scatter(stmt)
            case Select(target, source):
                return (replace(stmt, target=self._element(target), source=self._element(source)),)
            case Store(target, value):
                return self._store(target, self._value(value))
            case If(tests) if any(map(self._parts, tests)):
                slow = (For(self._lane, self._one_lane((stmt,))),)
                agreed = [self._for_all_lanes(test) for test in tests]
                return (If(tuple(filter(None, agreed)), self._body(stmt.body), slow),) if all(agreed) else slow
            case Rarely(condition) if self._differs(condition):
                return (For(self._lane, self._one_lane((stmt,))),)
            case Alias(_, value):
                return (stmt,) * self._gathers.isdisjoint(value.symbols)
        return (map_bodies(stmt, self._body),)

    def _for_all_lanes(self, test: Predicate) -> Predicate | None:
        if not self._parts(test):
            return test
        return throughout(test, self._ends) if self._gathers.isdisjoint(test.symbols) else None

    def _store(self, target: Access, value: Expr) -> Body:
        element = self._element(target)
        if self._is_whole(target) or not self._moves(target):
            return (Store(element, value),)
        spread = Buffer(f"{target.buffer.name}_vector", target.dtype, (self._lane.extent,), "registers")
        return Declare(spread, value), For(self._lane, (Store(element, spread[[self._lane]]),), FULLY)

    def _scatter(self, scatter: Scatter) -> Body:
        """The terms as a vector, and then one lane after another, since two may choose the same element."""
        (op, term), element, before = scatter.update, self._element(scatter.target), list[Stmt]()
        if self._differs(term):
            terms = Buffer("terms", term.dtype, (self._lane.extent,), "registers")
            before, term = [Declare(terms, self._value(term))], terms[[self._lane]]
        update = replace(scatter, target=element, value=Op(op, (element, term), element.dtype))
        return *before, For(self._lane, (update,), FULLY)

    def _is_whole(self, element: Access) -> bool:
        """Whether its lanes lie side by side."""
        if element.buffer in self._vectors:
            return all(self._step(position) == 0 for position in element.indices)
        return self._step(element.address) == 1

    def _moved(self, position: Index) -> Index:
        """The index of each lane. Where it divides, the lanes' own part is kept apart, so that it becomes constants."""
        if self._step(position) is None:
            start = Var(self._var.name, self._var.extent, self._fewest)
            return position.substitute({self._var: index(start) + self._lane}).substitute({start: self._var})
        return (
            position.substitute({self._var: index(self._var) + self._lane}) if self._step(position) != 0 else position
        )

    def _element(self, element: Access) -> Access:
        if vector := self._vectors.get(element.buffer):
            return vector[[*map(self._moved, element.indices), self._lane]]
        if self._is_whole(element):
            d = max((d for d, extent in enumerate(element.buffer.shape) if extent != 1), default=0)
            return element.buffer[[at + self._lane if n == d else at for n, at in enumerate(element.indices)]]
        return element.buffer[list(map(self._moved, element.indices))]

    def _value(self, root: Expr) -> Expr:
        def visit(node: Expr) -> Expr:
            if isinstance(node, Branch):
                return replace(node, tests=tuple(t.map(self._moved) if self._parts(t) else t for t in node.tests))
            if isinstance(node, IndexValue):
                return replace(node, index=self._moved(node.index))
            return self._element(node) if isinstance(node, Access) else node

        return ir.rewrite(root, visit)


def _as_vectors(body: Body, lane: Var, most: int) -> Body:
    """Declares as vectors the blocks of registers that are only used by whole ones."""
    starts = {index(loop.var) + lane for loop in find(body, For) if loop.lane}
    declared = {stmt.buffer for stmt in find(body, Declare) if stmt.buffer.shape}
    blocks = {buffer for buffer in declared if buffer.shape[-1].fixed and buffer.shape[-1].const % most == 0}
    blocks -= {each.buffer for each in all_accesses(body) if each.indices and each.indices[-1] not in starts}
    blocks -= {each.buffer for loop in find(body, For) if loop.var is lane for each in all_accesses(loop.body)}

    def whole(value: Index) -> Index:
        return Index({Div(value, lane.extent): 1})

    new = {each: replace(each, shape=(*each.shape[:-1], whole(each.shape[-1]), lane.extent)) for each in blocks}
    return with_buffers(body, new, lambda old: (*old.indices[:-1], whole(old.indices[-1] - lane), index(lane)))
