"""Applies the loop directives to one Func. Split, fuse and slide are substitutions of its axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import takewhile
from typing import assert_never

from ...errors import listing
from ...ir.bounds import Predicate, at_most, equal, inside, less
from ...ir.expr import Space
from ...ir.hardware import Arch
from ...ir.index import Index, Var, exact_div, index, inexact, operands, product, unflatten
from ...ir.program import BLOCKS, TURNS
from ...ir.stmt import FULLY
from ...ir.text import show_index, show_shape
from ...lang.algorithm.conditions import count_of
from ...lang.algorithm.pipeline import Definition, reads
from ...lang.algorithm.recurrences import Recurrence
from ...lang.schedule.directives import (
    BlocksDirective,
    Directive,
    FuseDirective,
    LoopDirective,
    MmaDirective,
    PersistDirective,
    PerThreadDirective,
    ReorderDirective,
    ScatterDirective,
    SliceDirective,
    SlideDirective,
    SplitDirective,
    TensorizeDirective,
    ThreadsDirective,
    TileDirective,
    UnrollDirective,
    VectorizeDirective,
)
from .mma import Form

_DEFAULT_THREADS = 256
_MOST_LOOPS = 40
_LONGEST_INDEX = 400
_MOST_OWN_BINS, _MOST_SHARED_BINS = 1024, 4096  # unless the schedule asks for more
_MOST_MASKED = 256  # taps that are unrolled unasked, so that a constant mask costs nothing


class LoopRole(Enum):
    """What a loop is for. Whether it is part of `turn` is no role: `Loops.picks_tile` asks the index algebra."""

    PLAIN = auto()
    SLICE = auto()  # stages are filled in it by default, and `tensorize` leaves it rolled
    INSTRUCTION = auto()  # the warps or the lanes of a tensor-core instruction, which no loop directive can name


@dataclass(frozen=True, eq=False)
class Loop:
    var: Var
    role: LoopRole = LoopRole.PLAIN
    unroll: int | None = None
    vectorized: Directive | None = None
    # Of a part of a recurrence's axis: its place among the parts, coarsest first, and how far its steps move.
    order: tuple[int, ...] = ()
    step: int = 1

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def extent(self) -> Index:
        return self.var.extent

    @property
    def reduces(self) -> bool:
        return self.var.reduces


class Loops:
    """The loops of a Func that is computed into `space`, over a box of `shape`."""

    def __init__(self, definition: Definition, shape: Sequence[Index], space: Space, arch: Arch) -> None:
        self.definition, self.space, self.arch = definition, space, arch
        self.func = definition.buffer.name
        own = {a: _named_loop(a.name, n, reduces=False) for a, n in zip(definition.axes, shape) if not a.reduces}
        if recurrence := definition.recurrence:
            own[recurrence.axis] = replace(own.pop(recurrence.axis), order=(0,))
        own |= {axis: _named_loop(axis.name, axis.extent, reduces=True) for axis in definition.reduced}
        masked = any(read.buffer.space == "literal" for each in definition.reductions for read in reads(each.term))
        if masked and count_of(definition.reduced) <= _MOST_MASKED:
            own |= {axis: replace(own[axis], unroll=FULLY) for axis in definition.reduced}
        self.serial = list(own.values())
        self.scattered: list[Loop] = []
        self.scatter: ScatterDirective | None = None
        self.sent_at: str | None = None  # the loop in each step of which staged results go out
        self.named: Collection[str] = ()  # the loops that some stage names
        self.parts: Index | None = None  # how many blocks share each reduction, if a reduction loop is bound to them
        self.block_loops: list[Loop] = []
        self.thread_loops: list[Loop] = []
        self.distributed = False  # whether the thread loops may have more points than the block has threads
        self.untiled = False  # whether a block is a run of outputs across rows of unknown length
        # The axis that numbers partial results has no loop. It follows from those blocks.
        self.values = dict.fromkeys(definition.axes, index(0)) | {a: index(loop.var) for a, loop in own.items()}
        self.tests: dict[bool, list[Predicate]] = {False: [], True: []}  # of live outputs, and of live reduction steps
        self.tiles: dict[Var, Index] = {}  # the block loops that `persist` took over, and their values
        self.tile_number = index(0)
        self.piece_number = index(0)  # where threads or blocks share a running sum
        self._persisted: list[Loop] = []
        self.form: Form | None = None
        self._applied: list[Directive] = []

    @property
    def _now(self) -> Directive:
        return self._applied[-1]

    @property
    def in_instruction(self) -> tuple[Var, ...]:
        return (*self.form.rows, self.form.term) if self.form else ()

    @property
    def around_results(self) -> tuple[list[Loop], list[Loop]]:
        """The serial loops outside the reduction or the vector, and the output loops inside, which index registers."""
        first = next((n for n, loop in enumerate(self.serial) if loop.reduces or loop.vectorized), len(self.serial))
        first = min([first, *(n + 1 for n, loop in enumerate(self.serial) if loop.order and loop.name == self.sent_at)])
        inside = [loop for loop in self.serial[first:] if not loop.reduces and not (self.form and loop.extent == 1)]
        return self.serial[:first], inside

    @property
    def sharing(self) -> list[Var]:
        """The thread loops that share each reduction."""
        return [loop.var for loop in self.thread_loops if loop.reduces and loop.extent.const > 1]

    @property
    def bins(self) -> str | None:
        """Where the accumulators of a scatter are."""
        if not self.scatter or self.scatter.bins:
            return self.scatter.bins if self.scatter else None
        count = count_of([loop.var for loop in self.scattered])
        if self.sharing and count <= _MOST_SHARED_BINS and (self.scatter.atomic or self.definition.is_exact):
            return "shared"
        return "registers" if count <= _MOST_OWN_BINS or self.space != "global" else "global"

    @property
    def needs_atomics(self) -> bool:
        """Whether two may update a bin in global memory at once. A core runs a block's threads one after another."""
        return self.parts is not None or bool(self.sharing and not self.arch.simd_bytes)

    @property
    def steps(self) -> list[Loop]:
        """The loops through which a recurrence hands its state on."""
        finest = self._finest_bound
        return [loop for loop in self.serial if loop.order > (finest.order if finest else ())]

    @property
    def piece(self) -> int | None:
        """How many steps of a recurrence a thread takes from one start, if not all."""
        if not (finest := self._finest_bound):
            return None
        blamed, recurrence = self.last(TileDirective, BlocksDirective, ThreadsDirective), self.definition.recurrence
        assert recurrence
        if not recurrence.running:
            raise blamed.error(
                f"{self.func} needs its steps along {recurrence.axis.name} in order, and only a running sum, maximum "
                f"or minimum of real numbers can be shared out; bind the other axes, and slice {recurrence.axis.name}"
            )
        parts = self._persisted + self.block_loops + self.thread_loops + self.serial
        if any(loop.step % finest.step for loop in parts if () < loop.order < finest.order and loop.extent != 1):
            raise blamed.error(f"the pieces of {recurrence.axis.name} must be alike; split it by sizes that divide")
        return finest.step

    @property
    def _finest_bound(self) -> Loop | None:
        bound = (loop for loop in self._persisted + self.block_loops + self.thread_loops if loop.extent != 1)
        return max((loop for loop in bound if loop.order), key=lambda loop: loop.order, default=None)

    def last(self, *kinds: type[Directive]) -> Directive:
        """The directive to blame for a fault that shows only once all are applied."""
        return next((directive for directive in reversed(self._applied) if isinstance(directive, kinds)), self._now)

    def apply(self, directive: LoopDirective) -> None:
        self._applied.append(directive)
        self._dispatch(directive)
        if len(self.counters) > _MOST_LOOPS:
            raise directive.error(f"{self.func} would have more than {_MOST_LOOPS} loops; split fewer times")

    def finish(self, named_places: Collection[str]) -> None:
        """Binds what the directives left unbound, and checks the threads.

        `named_places` are the loops that some stage names.
        """
        self.named = named_places
        idle = self.space == "global" and all(loop.reduces for loop in self.block_loops + self.thread_loops)
        if idle or (self.space == "shared" and not self.thread_loops):
            self._spread(named_places)
        if self.definition.recurrence:
            self._order_steps(self.definition.recurrence)
        counts = [loop.extent.const for loop in self.thread_loops]
        if not self.distributed and math.prod(counts) > self.arch.most_threads:
            way_out = "use a smaller tile, or give each thread more outputs with per_thread"
            if self.form:
                way_out = "each thread loop multiplies the instruction's threads, so bind fewer, and use no per_thread"
            raise self.last(TileDirective, ThreadsDirective, PerThreadDirective).error(
                f"{self.func} needs {show_shape(counts)} = {math.prod(counts)} threads; {self.arch} allows "
                f"{self.arch.most_threads}; {way_out}"
            )

    def _order_steps(self, recurrence: Recurrence) -> None:
        """Turns the loops of a backward recurrence round. A vector is stored forwards, so its loop stays as it is."""
        steps = [loop for loop in self.steps if loop.extent != 1]
        if steps != (wanted := sorted(steps, key=lambda loop: loop.order)):
            raise self.last(ReorderDirective, PerThreadDirective).error(
                f"{self.func} needs its steps along {recurrence.axis.name} in order, so "
                f"{listing(loop.name for loop in wanted)} must stay in that order"
            )
        # The lines are independent, and only a loop inside the steps has a state for each of its values.
        if self.steps and (vector := next((loop for loop in self.serial if loop.vectorized and not loop.order), None)):
            self.serial = [*(loop for loop in self.serial if loop is not vector), vector]
        if piece := self.piece:
            self.piece_number = self.values[recurrence.axis].substitute({loop.var: 0 for loop in steps}) // piece
        for loop in (loop for loop in steps if recurrence.backward and not loop.vectorized):
            self._replace({loop: loop.extent - 1 - loop.var}, loop, [loop])

    def start_early(self, name: str, steps: int) -> None:
        """Puts that many dead iterations before the loop's first."""
        loop = next(loop for loop in self.serial if loop.name == name)
        longer = replace(loop, var=replace(loop.var, extent=loop.extent + steps))
        self._replace({loop: index(longer.var) - steps}, loop, [longer])
        self.tests[loop.reduces].append(at_most(steps, longer.var))

    def find(self, name: str, directive: Directive) -> Loop:
        """The serial loop of this name."""
        serial = f"the serial loops of {self.func} are {listing(loop.name for loop in self.serial)}"
        for loops, unit in ((self.block_loops, "blocks"), (self.thread_loops, "threads")):
            if any(loop.name == name and loop.role is not LoopRole.INSTRUCTION for loop in loops):
                more = f", and per_thread({name}=4) would make it one" * (unit == "threads")
                if more and isinstance(directive, MmaDirective):
                    more = ", and tensorize takes the loops of a tile"
                raise directive.error(f"{name} is bound to {unit}, so it has no place in the nest; {serial}{more}")
        for loop in self.serial:
            if loop.name == name:
                return loop
        if any(loop.name == name for loop in self.scattered):
            raise directive.error(f"{name} is scattered, so it is no loop now; {serial}")
        if any(var.name == name for var in self.in_instruction):
            raise directive.error(f"{name} is part of the tensor-core instruction, so it is no loop now; {serial}")
        bound = listing(loop.name for loop in self.block_loops + self.thread_loops)
        raise directive.error(f"unknown loop {name!r}; {serial}, and the bound ones are {bound}")

    def picks_tile(self, var: Var) -> bool:
        """Whether the counter decides which tile a persistent block is at, as the parts of `turn` do."""
        return var in self.tile_number.symbols

    def is_default_site(self, loop: Loop) -> bool:
        """Whether a stage with no `at=` is filled in this loop, if its reads depend on it."""
        return loop.role is LoopRole.SLICE or self.picks_tile(loop.var)

    @property
    def counters(self) -> list[Var]:
        """The counters of all the loops, outermost first, and of the tiles that `persist` took over."""
        return [*self.tiles, *(loop.var for loop in self.block_loops + self.thread_loops + self.serial)]

    def any_loop(self, name: str, directive: Directive, stored: bool) -> Var:
        """The loop of this name, of any kind. Where results are `stored`, an instruction's is the thread's part."""
        own = self.form.own if self.form and stored else self.in_instruction
        known = [*self.counters, *own]
        if found := next((var for var in reversed(known) if var.name == name), None):
            return found
        spread = "; tile it first, to name its output loops" * any(axis.name == name for axis in self.definition.axes)
        names = listing(var.name for var in known)
        raise directive.error(f"unknown loop {name!r}; the loops of {self.func} are {names}{spread}")

    def _dispatch(self, directive: LoopDirective) -> None:
        match directive:
            case TileDirective(sizes):
                self._tile(dict(sizes))
            case PerThreadDirective(sizes):
                self._per_thread(dict(sizes))
            case SliceDirective(sizes):
                self._slice(dict(sizes))
            case SplitDirective(loop, size):
                self._split(loop, size, directive.outer, directive.inner)
            case FuseDirective(loops):
                self._fuse(*loops, into=directive.into, pitch=directive.pitch)
            case ReorderDirective(loops):
                self._reorder(*loops)
            case BlocksDirective(loops):
                self._blocks(*loops)
            case ThreadsDirective(loops):
                self._threads(*loops)
            case PersistDirective():
                self._persist(directive.teams)
            case UnrollDirective(loops):
                self._unroll(*loops, by=directive.by)
            case VectorizeDirective(loop):
                self._vectorize(loop)
            case SlideDirective(output, tap):
                self._slide(output, tap, directive.into)
            case ScatterDirective():
                self._scatter(directive)
            case MmaDirective() | TensorizeDirective():
                raise TypeError(f"{directive} needs MatrixLoops")
            case _:
                assert_never(directive)

    def _tile(self, outputs: Mapping[str, int]) -> None:
        self._pure(outputs)
        for loop in [loop for loop in self.serial if not loop.reduces]:
            if loop.name in outputs:
                self._split(loop.name, outputs[loop.name], outer=f"{loop.name}_block")
                self._blocks(f"{loop.name}_block")
                self._threads(loop.name)
            elif not loop.order:
                self._blocks(loop.name)

    def _per_thread(self, outputs: Mapping[str, int]) -> None:
        if self.space != "global" and not self.thread_loops:
            self._threads(*(loop.name for loop in self.serial if not loop.reduces))
        names = [loop.name for loop in self.thread_loops if loop.role is not LoopRole.INSTRUCTION]
        if strays := [name for name in outputs if name not in names]:
            raise self._now.error(
                f"{listing(strays)} must be bound to threads, as by tile({strays[0]}=...); "
                f"the thread loops of {self.func} are {listing(names)}"
            )
        for position, name in enumerate(names):
            if name in outputs:
                self.serial.append(replace(self.thread_loops.pop(position), unroll=FULLY))
                self._split(name, outputs[name], outer=f"{name}_thread")
                self.thread_loops.insert(position, self.serial.pop(-2))

    def _slice(self, steps: Mapping[str, int]) -> None:
        for name, size in steps.items():
            if (sliced := self.find(name, self._now)).order:
                self._split(name, size, outer=f"{name}_slice")
                continue
            if not sliced.reduces:
                reducing = listing(loop.name for loop in self.serial if loop.reduces or loop.order)
                raise self._now.error(f"{name} is not a reduction loop; those of {self.func} are {reducing}")
            self._split(name, size, outer=f"{name}_slice")
            outer = self.find(f"{name}_slice", self._now)
            self.serial.remove(outer)
            first = next(
                loop for loop in self.serial if loop.reduces and (loop.name == name or loop.role is not LoopRole.SLICE)
            )
            self.serial.insert(self.serial.index(first), outer)

    def _split(self, name: str, size: int, outer: str | None = None, inner: str | None = None) -> None:
        loop = self.find(name, self._now)
        outer, inner = outer or name, inner or name
        if outer == inner:
            raise self._now.error(f'the two parts need two names; add outer="{name}_outer" or inner="{name}_inner"')
        coarse = replace(self._new(outer, loop.extent.ceil_div(size), loop), unroll=loop.unroll)
        fine = replace(self._new(inner, index(size), loop), unroll=loop.unroll, vectorized=loop.vectorized)
        if loop.order:
            coarse = replace(coarse, order=(*loop.order, 0), step=loop.step * size)
            fine = replace(fine, order=(*loop.order, 1), step=loop.step)
        value = index(coarse.var) * size + fine.var
        self._replace({loop: value}, loop, [coarse, fine])
        if loop.extent % size != 0:
            self.tests[loop.reduces].append(less(value, loop.extent))

    def _fuse(self, *names: str, into: str, pitch: int | None = None) -> None:
        loops = self._distinct(names)
        if len({loop.reduces for loop in loops}) > 1:
            raise self._now.error("an output loop and a reduction loop cannot be one; fuse each kind apart")
        if along := [loop.name for loop in loops if loop.order]:
            raise self._now.error(
                f"{along[0]} takes the steps of a recurrence; split, slice or unroll it, but fuse others"
            )
        shape = [loop.extent for loop in loops]
        extent = product(shape)
        if pitch is not None:
            if len(loops) != 2 or not shape[1].fixed or shape[1].const > pitch:
                raise self._now.error(
                    f"pitch={pitch} needs two loops, the second of a fixed extent up to {pitch}; "
                    f"these are {show_shape(shape)}"
                )
            extent, shape = (shape[0] - 1) * pitch + shape[1], [shape[0], index(pitch)]
        asked = [loop.unroll for loop in loops if loop.unroll or (loop.unroll == FULLY and extent.fixed)]
        unrolled = min(asked, key=lambda count: count or math.inf, default=None)
        vectorized = next((loop.vectorized for loop in loops if loop.vectorized), None)
        fused = replace(self._new(into, extent, *loops), unroll=unrolled, vectorized=vectorized)
        values = unflatten(index(fused.var), shape)
        self._replace(dict(zip(loops, values)), max(loops, key=self.serial.index), [fused])
        if pitch is not None:
            self.tests[fused.reduces].append(less(values[1], loops[1].extent))

    def _reorder(self, *names: str) -> None:
        loops = self._distinct(names)
        for position, loop in zip(sorted(map(self.serial.index, loops)), loops):
            self.serial[position] = loop

    def _blocks(self, *names: str) -> None:
        if self.space != "global":
            raise self._now.error(
                f"{self.func} is fused, so its reader's blocks compute it; use per_thread, or compute_root()"
            )
        if self.tiles:
            raise self._now.error(f"the blocks of {self.func} already persist; bind all of them before persist()")
        self._bind(loops := self._distinct(names), self.block_loops)
        for loop in (loop for loop in loops if loop.reduces):
            self.parts = loop.extent if self.parts is None else self.parts * loop.extent
            self.values |= {a: self.values[a] * loop.extent + loop.var for a in self.definition.axes if a.reduces}

    def _persist(self, teams: int | None) -> None:
        if self.tiles or not self.block_loops:
            cause = "its blocks already persist" if self.tiles else "it has no blocks yet; put tile or blocks first"
            raise self._now.error(f"{self.func} has no tiles to take in turn: {cause}")
        turn, block = self._new("turn", index(TURNS)), self._new("block", index(BLOCKS))
        self.tile_number = index(turn.var) * BLOCKS + block.var
        shape = [loop.extent for loop in self.block_loops]
        first, *rest = unflatten(self.tile_number, shape)
        values = [first % shape[0], *rest]  # wrapped, so that each keeps the range of its loop
        self._replace(dict(zip(self.block_loops, values)), turn, [])
        self.tiles = {loop.var: value for loop, value in zip(self.block_loops, values)}
        self._persisted, self.block_loops, self.serial = self.block_loops, [block], [turn, *self.serial]
        if teams:
            self._split("turn", teams, inner="team")
            self._threads("team")

    def _threads(self, *names: str) -> None:
        if self.space == "registers":
            raise self._now.error(f'one thread computes all of {self.func}\'s registers; use compute_at("shared")')
        self._bind([self._fixed(loop, "be bound to threads") for loop in self._distinct(names)], self.thread_loops)
        # The threads of one tile stay side by side, and those of one instruction too.
        self.thread_loops.sort(key=lambda loop: (not self.picks_tile(loop.var), loop.role is LoopRole.INSTRUCTION))

    def _unroll(self, *names: str, by: int | None = None) -> None:
        for loop in self._distinct(names):
            if by is None:
                self._fixed(loop, "be unrolled fully")
            self.serial[self.serial.index(loop)] = replace(loop, unroll=by or FULLY)

    def _vectorize(self, name: str) -> None:
        loop = self._fixed(self._pure([name])[0], "be a vector")
        if other := next((other for other in self.serial if other.vectorized and other is not loop), None):
            raise self._now.error(f"{other.name} is already vectorized; fuse the two loops, or keep one")
        self.serial[self.serial.index(loop)] = replace(loop, vectorized=self._now)

    def _slide(self, output_name: str, tap_name: str, into: str) -> None:
        output, tap = (self._fixed(loop, "slide") for loop in self._distinct([output_name, tap_name]))
        if output.reduces or not tap.reduces:
            raise self._now.error("slide takes an output loop and then a reduction loop, as in slide(y, ky, ...)")
        stride, dilation = self._spacing(output.var, tap.var)
        low, high = (index(output.var) * stride + index(tap.var) * dilation).range
        row = replace(self._new(into, index(int(high - low) + 1), tap), unroll=FULLY)
        distance = (index(row.var) + int(low) - index(output.var) * stride) * (1 if dilation > 0 else -1)
        value = exact_div(distance, abs(dilation))
        # The tap loops in between go inside, or each of their steps would visit the row again.
        between = [loop for loop in self.serial[self.serial.index(tap) + 1 : self.serial.index(output)] if loop.reduces]
        self.serial = [loop for loop in self.serial if loop not in between]
        self._replace({tap: value}, output, [row, output, *between])
        self.tests[True] += [equal(distance % abs(dilation), 0), *inside(inexact(value), tap.extent)]

    def _scatter(self, directive: ScatterDirective) -> None:
        if self.scatter:
            raise directive.error(f"{self.func} already has {self.scatter}; name all the loops in one")
        if not self.definition.reductions or self.definition.ranks:
            raise directive.error(f"{self.func} has no sum, maximum or minimum of its own, so no terms to scatter")
        if directive.bins not in (None, "registers", self.space) and self.space != "global":
            raise directive.error(f'{self.func} is fused in {self.space}, so its bins cannot be "{directive.bins}"')
        self._bind(self._pure(directive.loops), self.scattered)
        self.scatter = directive

    def _spacing(self, output: Var, tap: Var) -> tuple[int, int]:
        """How far a read moves for one step of each loop, in lowest terms."""
        if index(output).fixed or index(tap).fixed:
            return 1, 1
        terms = (reduction.term for reduction in self.definition.reductions)
        for position in (p.substitute(self.values) for term in terms for read in reads(term) for p in read.indices):
            # Behind an inlined Func, the sum may stand inside that Func's border or a division.
            for part in (position, *(operand for atom in position.atoms() for operand in operands(atom))):
                if output in part.terms and tap in part.terms:
                    stride, dilation = part.terms[output], part.terms[tap]
                    unit = math.gcd(stride, dilation) * (1 if stride > 0 else -1)
                    return stride // unit, dilation // unit
        raise self._now.error(
            f"no read of {self.func} has an index that adds {output.name} and {tap.name}; "
            "slide an output loop with the tap loop of its own axis"
        )

    def _spread(self, named_places: Collection[str]) -> None:
        """Shares out the outer output loops that no directive needs among the threads, if none is bound."""
        free = takewhile(
            lambda loop: not (loop.reduces or loop.order or loop.vectorized or loop.name in named_places), self.serial
        )
        outer = [loop for loop in free if loop.unroll is None]
        if self.space == "shared":
            self.distributed = True
            self._bind(outer, self.thread_loops)
        elif outer and self.arch.simd_bytes and {"block", "point"}.isdisjoint(named_places):
            self._spread_rows(outer)
        elif outer:
            shape = [loop.extent for loop in outer]
            points = max(_DEFAULT_THREADS // max(math.prod(loop.extent.const for loop in self.thread_loops), 1), 1)
            blocks, threads = Loop(Var("block", product(shape).ceil_div(points))), Loop(Var("point", index(points)))
            point = index(blocks.var) * points + threads.var
            self._replace(dict(zip(outer, unflatten(point, shape))), outer[0], [])
            self.tests[False].append(less(point, product(shape)))
            self.block_loops, self.thread_loops = [*self.block_loops, blocks], [threads, *self.thread_loops]
            self.untiled = not all(extent.fixed for extent in shape[1:])

    def _spread_rows(self, outer: list[Loop]) -> None:
        """Gives each task a piece of a row, or some short rows, so that its lanes hold neighbours."""
        room, inside = _DEFAULT_THREADS, list[Loop]()
        while len(outer) > 1 and outer[-1].extent.fixed and 0 < outer[-1].extent.const <= room // 2:
            inside.insert(0, outer.pop())
            room //= inside[0].extent.const
        last = outer.pop()
        size = int(max(min(room, last.extent.range[1]), 1))
        pieces, points = Loop(Var("block", last.extent.ceil_div(size))), Loop(Var(last.name, index(size)))
        self._replace({last: (point := index(pieces.var) * size + points.var)}, last, [pieces, points])
        self.tests[False].append(less(point, last.extent))
        sharing, self.thread_loops = self.thread_loops, []
        self._bind([*outer, pieces], self.block_loops)
        self._bind([points, *inside], self.thread_loops)
        self.thread_loops += sharing

    def _distinct(self, names: Collection[str]) -> list[Loop]:
        if len(set(names)) < len(names):
            raise self._now.error("a loop is named twice")
        return [self.find(name, self._now) for name in names]

    def _pure(self, names: Collection[str]) -> list[Loop]:
        loops = self._distinct(names)
        if reducing := [loop.name for loop in loops if loop.reduces]:
            outputs = listing(loop.name for loop in self.serial if not loop.reduces)
            raise self._now.error(
                f"{listing(reducing)} is a reduction loop, which only threads(...) and blocks(...) can share out; "
                f"the serial output loops of {self.func} are {outputs}"
            )
        return loops

    def _fixed(self, loop: Loop, purpose: str) -> Loop:
        if not loop.extent.fixed:
            raise self._now.error(
                f"{loop.name} runs to {show_index(loop.extent)}, known only at the call, so it cannot {purpose}; "
                f'split it first, as in split({loop.name!r}, 4, outer="{loop.name}_outer")'
            )
        return loop

    def _bind(self, loops: list[Loop], bound: list[Loop]) -> None:
        for loop in loops:
            if loop.vectorized:
                raise self._now.error(f"{loop.name} is vectorized, so it stays serial; split it, and bind a part")
            if loop.reduces and self.definition.ranks:
                raise self._now.error(f"one thread needs all the terms of a rank, so {loop.name} stays serial")
        for loop in loops:
            self.serial.remove(loop)
            bound.append(loop)

    def _new(self, name: str, extent: Index, *replacing: Loop) -> Loop:
        known = self.block_loops + self.thread_loops + self.serial + self.scattered
        others = [loop for loop in known if loop not in replacing]
        if name in (
            *(loop.name for loop in others if loop.role is not LoopRole.INSTRUCTION),
            *(v.name for v in self.in_instruction),
        ):
            raise self._now.error(f"{self.func} already has a loop named {name!r}; choose another name")
        return _named_loop(name, extent, reduces=any(loop.reduces for loop in replacing))

    def _replace(self, old: dict[Loop, Index], place: Loop, new: list[Loop]) -> None:
        """Puts `new` where `place` is, and says what the counters of the `old` loops now equal."""
        values = {loop.var: value for loop, value in old.items()}
        self.serial = [
            kept for loop in self.serial for kept in (new if loop is place else [] if loop in old else [loop])
        ]
        self.values = {axis: value.substitute(values) for axis, value in self.values.items()}
        self.tests = {kind: [test.substitute(values) for test in tests] for kind, tests in self.tests.items()}
        self.tiles = {var: value.substitute(values) for var, value in self.tiles.items()}
        self.tile_number, self.piece_number = self.tile_number.substitute(values), self.piece_number.substitute(values)
        if self._applied and any(value.length > _LONGEST_INDEX for value in self.values.values()):
            raise self._now.error(
                f"an index of {self.func} would have more than {_LONGEST_INDEX} terms; each fuse of split loops "
                "doubles it, so fuse first and split afterwards"
            )


def _named_loop(name: str, extent: Index, reduces: bool) -> Loop:
    """A new loop. The manual lets a schedule make a slice by hand, by giving any loop a name that ends in `_slice`."""
    return Loop(Var(name, extent, reduces=reduces), LoopRole.SLICE if name.endswith("_slice") else LoopRole.PLAIN)
