"""`Loops`: one Func's loops, what its axes equal in them, and the few edits that all directives are made of."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ...errors import ScheduleError, listing
from ...ir.bounds import Predicate, at_most
from ...ir.expr import Space
from ...ir.hardware import Arch
from ...ir.index import Index, Var, index
from ...ir.stmt import FULLY
from ...ir.text import show_index
from ...lang.algorithm.conditions import count_of
from ...lang.algorithm.pipeline import Definition, reads
from ...lang.schedule.directives import (
    BlocksDirective,
    Directive,
    MmaDirective,
    ScatterDirective,
    ThreadsDirective,
    TileDirective,
)
from .mma import Form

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
        self.persisted: list[Loop] = []
        self.form: Form | None = None
        self.applied: list[Directive] = []

    @property
    def now(self) -> Directive:
        """The directive that is being applied."""
        return self.applied[-1]

    def error(self, message: str) -> ScheduleError:
        return self.now.error(message)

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
        parts = self.persisted + self.block_loops + self.thread_loops + self.serial
        if any(loop.step % finest.step for loop in parts if () < loop.order < finest.order and loop.extent != 1):
            raise blamed.error(f"the pieces of {recurrence.axis.name} must be alike; split it by sizes that divide")
        return finest.step

    @property
    def _finest_bound(self) -> Loop | None:
        bound = (loop for loop in self.persisted + self.block_loops + self.thread_loops if loop.extent != 1)
        return max((loop for loop in bound if loop.order), key=lambda loop: loop.order, default=None)

    def last(self, *kinds: type[Directive]) -> Directive:
        """The directive to blame for a fault that shows only once all are applied."""
        return next((directive for directive in reversed(self.applied) if isinstance(directive, kinds)), self.now)

    def start_early(self, name: str, steps: int) -> None:
        """Puts that many dead iterations before the loop's first."""
        loop = next(loop for loop in self.serial if loop.name == name)
        longer = replace(loop, var=replace(loop.var, extent=loop.extent + steps))
        self.substitute({loop: index(longer.var) - steps}, loop, [longer])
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

    def distinct(self, names: Collection[str]) -> list[Loop]:
        """The serial loops of these names."""
        if len(set(names)) < len(names):
            raise self.error("a loop is named twice")
        return [self.find(name, self.now) for name in names]

    def pure(self, names: Collection[str]) -> list[Loop]:
        """The serial loops of these names, which must all be output loops."""
        loops = self.distinct(names)
        if reducing := [loop.name for loop in loops if loop.reduces]:
            outputs = listing(loop.name for loop in self.serial if not loop.reduces)
            raise self.error(
                f"{listing(reducing)} is a reduction loop, which only threads(...) and blocks(...) can share out; "
                f"the serial output loops of {self.func} are {outputs}"
            )
        return loops

    def fixed(self, loop: Loop, purpose: str) -> Loop:
        """The loop, whose extent must be a number."""
        if not loop.extent.fixed:
            raise self.error(
                f"{loop.name} runs to {show_index(loop.extent)}, known only at the call, so it cannot {purpose}; "
                f'split it first, as in split({loop.name!r}, 4, outer="{loop.name}_outer")'
            )
        return loop

    def bind(self, loops: list[Loop], bound: list[Loop]) -> None:
        """Moves serial loops to the end of `bound`."""
        for loop in loops:
            if loop.vectorized:
                raise self.error(f"{loop.name} is vectorized, so it stays serial; split it, and bind a part")
            if loop.reduces and self.definition.ranks:
                raise self.error(f"one thread needs all the terms of a rank, so {loop.name} stays serial")
        for loop in loops:
            self.serial.remove(loop)
            bound.append(loop)

    def new_loop(self, name: str, extent: Index, *replacing: Loop) -> Loop:
        known = self.block_loops + self.thread_loops + self.serial + self.scattered
        others = [loop for loop in known if loop not in replacing]
        if name in (
            *(loop.name for loop in others if loop.role is not LoopRole.INSTRUCTION),
            *(v.name for v in self.in_instruction),
        ):
            raise self.error(f"{self.func} already has a loop named {name!r}; choose another name")
        return _named_loop(name, extent, reduces=any(loop.reduces for loop in replacing))

    def substitute(self, old: dict[Loop, Index], place: Loop, new: list[Loop]) -> None:
        """Puts `new` where `place` is, and says what the counters of the `old` loops now equal."""
        values = {loop.var: value for loop, value in old.items()}
        self.serial = [
            kept for loop in self.serial for kept in (new if loop is place else [] if loop in old else [loop])
        ]
        self.values = {axis: value.substitute(values) for axis, value in self.values.items()}
        self.tests = {kind: [test.substitute(values) for test in tests] for kind, tests in self.tests.items()}
        self.tiles = {var: value.substitute(values) for var, value in self.tiles.items()}
        self.tile_number, self.piece_number = self.tile_number.substitute(values), self.piece_number.substitute(values)
        if self.applied and any(value.length > _LONGEST_INDEX for value in self.values.values()):
            raise self.error(
                f"an index of {self.func} would have more than {_LONGEST_INDEX} terms; each fuse of split loops "
                "doubles it, so fuse first and split afterwards"
            )


def _named_loop(name: str, extent: Index, reduces: bool) -> Loop:
    """A new loop. The manual lets a schedule make a slice by hand, by giving any loop a name that ends in `_slice`."""
    return Loop(Var(name, extent, reduces=reduces), LoopRole.SLICE if name.endswith("_slice") else LoopRole.PLAIN)
