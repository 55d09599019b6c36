"""One Func as the search sees it: what it reads and computes for a box of outputs, however that was spelled."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple, TypeAlias

from ....analysis.work import branches, fused_products, instructions
from ....ir import expr as ir
from ....ir.borders import crosses_border
from ....ir.expr import Access, Branch, Buffer, Expr, Named, Op
from ....ir.hardware import Arch
from ....ir.index import Div, Fold, Index, Mod, Var, index
from ....ir.regions import Interval, cover, varying
from ....lang.algorithm.pipeline import Definition, tensor_reads
from ....lower.stages.fusion import passes_through
from ..choices import Goal
from ..fitting import fresh
from ..members import FEW_CHANNELS, Member
from ..patterns import live, patterns_of

Loops: TypeAlias = Mapping[Var, Interval]
Box: TypeAlias = tuple[Interval, ...]
Offsets: TypeAlias = frozenset[tuple[int, ...]]
_TEST_INSTRUCTIONS = 4
_MOST_BITS = 1 << 16
_SHORT_PERIOD, _LONGEST_PERIOD = 8, 512


@dataclass(frozen=True, eq=False)
class Repeated:
    """Things that differ only by a shift: each stands at `courses` plus one of the `offsets`, which start from 0."""

    courses: tuple[Index, ...]
    offsets: Offsets
    spreads: tuple[int, ...]
    loops: frozenset[Var]

    @staticmethod
    def of(courses: Sequence[Index], offsets: Iterable[tuple[int, ...]]) -> Repeated:
        places = set(offsets)
        lows = [min(column) for column in zip(*places)]
        moved = frozenset(tuple(at - low for at, low in zip(place, lows)) for place in places)
        loops = frozenset(var for course in courses for var in varying(course, ()) if not var.looked_up)
        return Repeated(tuple(c + low for c, low in zip(courses, lows)), moved, tuple(map(max, zip(*moved))), loops)

    def box(self, loops: Loops) -> Box:
        box = [cover(course, loops) for course in self.courses]
        return tuple([Interval(e[0], e[1] + n, *e[2:]) if n else e for e, n in zip(box, self.spreads)])

    def count(self, loops: Loops) -> int:
        """How many different ones the loops reach. CUDA's compiler makes each once, if those are unrolled."""
        most = len(self.offsets) * math.prod([loops[var].length for var in self.loops])
        lengths = tuple([cover(course, loops).length for course in self.courses])
        return min(most, _dilated(self.offsets, self.spreads, lengths))


@lru_cache(4096)
def _dilated(offsets: Offsets, spreads: tuple[int, ...], lengths: tuple[int, ...]) -> int:
    """The elements of a box of these lengths, laid at each of the offsets."""
    shape = [spread + length for spread, length in zip(spreads, lengths)]
    if len(offsets) == math.prod(spread + 1 for spread in spreads) or math.prod(shape) > _MOST_BITS:
        return math.prod(shape)
    pitches = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    bits = sum(1 << sum(at * pitch for at, pitch in zip(place, pitches)) for place in offsets)
    for pitch, length in zip(pitches, lengths):
        for _ in range(length - 1):
            bits |= bits << pitch
    return bits.bit_count()


@dataclass(frozen=True, eq=False)
class Source:
    """The reads of one tensor that move alike."""

    tensor: Buffer
    reads: Repeated
    in_terms: bool
    modes: tuple[str | None, ...]
    led_by: frozenset[Var]  # the loops on which the data in its indices depends

    @property
    def through_data(self) -> bool:
        return any(course.has_data for course in self.reads.courses)

    @property
    def windowed(self) -> list[Var]:
        """The loops along which neighbours read some of the same elements."""
        found = []
        for course, spread in zip(self.reads.courses, self.reads.spreads):
            loops, divided = varying(course, ()), any(isinstance(atom, Div) for atom in course.terms)
            found += loops * bool(spread or divided or len(set(loops)) > 1)
        return found


class Operations(NamedTuple):
    """The cost of the operations that repeat alike. Some `stall` a thread, since they branch."""

    instructions: float
    stalls: int
    each: Repeated


class Stencil:
    """A Func's reads and operations, each grouped with those that differ from it only by a shift.

    A thread's outputs along the `lanes` share one row of its window. Neighbouring threads lie `along` one axis.
    The last axis is always a lane. If it holds channels, so is the axis of the pixels before it. A few channels are
    `merged` with their pixels into one run of memory.
    """

    def __init__(self, member: Member, goal: Goal, places: Sequence[Index] | None = None) -> None:
        self.member, self.definition, self.func = member, member.definition, member.func
        definition, count = member.definition, len(member.definition.reductions)
        self.axes, self.taps = definition.axes, member.all_taps(goal)
        self.tap_loops = {tap: Interval(0, count - 1) for tap, count in self.taps.items()}
        self.stores = Repeated.of(places or list(map(index, self.axes)), [(0,) * len(self.func.shape)])
        terms, results = list(map(ir.unguarded, definition.exprs[:count])), definition.exprs[count:]
        self.sources = [*_sources(terms, True), *_sources(results, False)]
        steps = [Op(each.op, (term,), term.dtype) for each, term in zip(definition.reductions, terms)]
        fused = fused_products([*steps, *(node for root in definition.exprs for node in ir.nodes(root))])
        totals = {each: _place_of(term, self.taps) for each, term in zip(definition.accumulators, terms)}
        self.work = {True: _work(terms, fused, {}, goal.arch), False: _work(results, fused, totals, goal.arch)}
        self.step_instructions = sum(instructions(step, goal.arch) for step in steps)
        # Where a Func has an axis for its reader's taps, points that read the same elements are computed once.
        courses = {course.substitute(dict.fromkeys(self.taps, 0)) for course in _courses(definition)}
        self.points = Repeated.of(list(courses), [(0,) * len(courses)])
        self.periods = _periods(definition)
        self.windowed = {var for source in self.sources for var in source.windowed if var in self.axes}
        self.hands_on = cache(partial(passes_through, definition))
        self.pointwise = not count and all(self.hands_on(axis, False) for axis in self.axes)

        *others, last = live(self.axes) or self.axes
        windows = [axis for axis in others if axis in self.windowed]
        self.merged = bool(others) and last.extent.range[1] <= FEW_CHANNELS and last not in self.windowed
        deep = last not in self.windowed and len(windows) > 1
        self.lanes = [others[-1], last] if self.merged else [windows[-1], last] if deep else [last]
        self.along = others[-1] if self.merged else last

    @cached_property
    def crossed(self) -> set[Buffer]:
        """The tensors that it may read past an edge."""
        return {read.buffer for read in self.definition.reads() if crosses_border(read)}

    def by_phases(self, goal: Goal) -> tuple[Stencil, Var | None]:
        """The stencil with its last axis split by its period, if that is long; and the inner axis.

        Outputs a period apart read alike.
        """
        axis, period = self.along, self.periods.get(self.along, 1)
        long = _SHORT_PERIOD < period <= _LONGEST_PERIOD and not goal.arch.simd_bytes
        if not long or self.merged or axis is not self.axes[-1]:
            return self, None
        outer = Var(axis.name, axis.extent.ceil_div(period))
        phase = Var(fresh(f"{axis.name}_phase", self.definition), index(period))
        place = {axis: index(outer) * period + phase}
        split = replace(self.definition.map(partial(ir.substitute, values=place)), axes=(*self.axes[:-1], outer, phase))
        member = replace(self.member, definition=split, patterns=patterns_of(split))
        return Stencil(member, goal, [index(each).substitute(place) for each in self.axes]), phase


def _unfolded(position: Index) -> Index:
    """The index away from any border, and without the loops of one step."""
    while isinstance(atom := position.atom, Fold):
        position = atom.index
    return position.rebuild(index)


def _sources(roots: Sequence[Expr], in_terms: bool) -> list[Source]:
    found: dict[tuple[Buffer, tuple[Index, ...], tuple[str | None, ...]], list[tuple[int, ...]]] = defaultdict(list)
    for read in (read for root in roots for read in tensor_reads(root)):
        positions = [_unfolded(at) for at in read.indices]
        modes = tuple(at.atom.mode if isinstance(at.atom, Fold) else m for at, m in zip(read.indices, read.modes))
        found[read.buffer, tuple(Index(at.terms) for at in positions), modes].append(
            tuple(at.const for at in positions)
        )
    leads: dict[object, frozenset[Var]] = {}
    for lookup in (node for root in roots for node in ir.nodes(root) if isinstance(node, ir.Lookup)):
        for var, at in zip(lookup.vars, lookup.at):
            symbols = {s for node in ir.nodes(at) for position in ir.own_indices(node) for s in position.symbols}
            leads[var] = frozenset(symbol for symbol in symbols if isinstance(symbol, Var))

    def led_by(courses: Sequence[Index]) -> frozenset[Var]:
        return frozenset(loop for course in courses for symbol in course.symbols for loop in leads.get(symbol, ()))

    return [Source(t, Repeated.of(at, places), in_terms, modes, led_by(at)) for (t, at, modes), places in found.items()]


def _place_of(term: Expr, taps: Container[Var]) -> list[Index]:
    """The axes along which the term's total changes."""
    return [index(axis) for axis in ir.free_axes(term) if axis not in taps]


def _work(
    roots: Sequence[Expr], fused: Set[Expr], totals: Mapping[Buffer, Sequence[Index]], arch: Arch
) -> list[Operations]:
    """The instructions, by value numbering that sees through shifts: a stage written out costs as if named."""
    numbers: dict[Hashable, int] = {}
    known: dict[Expr, tuple[int, dict[Index, int]]] = {}  # each node's number, and where it stands along its courses
    classes: dict[int, tuple[float, bool, tuple[Index, ...], set[tuple[int, ...]]]] = {}
    for node in (node for root in roots for node in ir.nodes(root) if node not in known):
        below = [known[child] for child in ir.children(node)]
        if isinstance(node, Named):
            known[node] = below[0]
            continue
        own, origin = [_unfolded(at) for at in ir.own_indices(node)], dict[Index, int]()
        own += totals.get(node.buffer, ()) if isinstance(node, Access) else ()
        for course, at in (
            *((Index(at.terms), at.const) for at in own if at.terms),
            *(i for _, o in below for i in o.items()),
        ):
            origin.setdefault(course, at)
        kind = node.buffer if isinstance(node, Access) else node.name if isinstance(node, Op) else None if own else node
        shifts = tuple((number, *(at - origin[course] for course, at in place.items())) for number, place in below)
        key = kind, node.dtype, tuple(Index(at.terms, at.const - origin.get(Index(at.terms), 0)) for at in own), shifts
        known[node] = (number := numbers.setdefault(key, len(numbers))), origin
        if cost := _TEST_INSTRUCTIONS if isinstance(node, Branch) else instructions(node, arch) * (node not in fused):
            classes.setdefault(number, (cost, branches(node), tuple(origin), set()))[-1].add(tuple(origin.values()))
    found: dict[Hashable, Operations] = {}
    for cost, stalls, courses, offsets in classes.values():
        alike = courses, frozenset(offsets) if len(offsets) > 1 else None
        earlier = found.get(alike) or Operations(0, 0, Repeated.of(courses, offsets))
        found[alike] = Operations(earlier.instructions + cost, earlier.stalls + stalls, earlier.each)
    return list(found.values())


def _courses(definition: Definition) -> set[Index]:
    positions = (at for root in definition.exprs for node in ir.nodes(root) for at in ir.own_indices(node))
    return {Index(_unfolded(at).terms) for at in positions}


def _periods(definition: Definition) -> dict[Var, int]:
    """For each loop, after how many steps its divisions and remainders repeat."""
    periods: dict[Var, int] = {}
    positions = {at for root in definition.exprs for node in ir.nodes(root) for at in ir.own_indices(node)}
    for atom in (atom for at in positions for atom in at.atoms() if isinstance(atom, Div | Mod) and atom.divisor.fixed):
        for var in varying(atom.index, ()):
            own = atom.divisor.const // math.gcd(atom.divisor.const, atom.index.terms.get(var, 1))
            periods[var] = math.lcm(periods.get(var, 1), own)
    return periods
