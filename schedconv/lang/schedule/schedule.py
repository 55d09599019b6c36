"""`Schedule`: a list of directives. It checks their spelling; `compile` checks that they fit."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Never, TypeAlias

import numpy as np

from ...errors import ArgumentError, ScheduleError
from ..algorithm.tensors import Func, Tensor
from ..algorithm.values import Axis
from ..text.reader import Reader
from ..text.source import SourceText
from . import directives as d
from .checks import check_directive

Loop: TypeAlias = Axis | str
_MOST_FUNCS_IN_A_LINE = 4


@dataclass(frozen=True, repr=False)
class Schedule:
    """How to compute an algorithm. Each method returns a new schedule, one directive longer.

    Loops and tensors are given as objects or by name. `str(schedule)` is the Python that builds it.
    """

    _directives: tuple[d.Directive, ...] = ()

    def __post_init__(self) -> None:
        # Only the last is new, and looking at all would make a long chain quadratic.
        given = self._directives
        if not isinstance(given, tuple) or not all(isinstance(last, d.BaseDirective) for last in given[-1:]):
            raise ScheduleError("sc.Schedule() takes no arguments; pass the Func to sc.compile(func, schedule)")

    def __repr__(self) -> str:
        if sum(isinstance(directive, d.OnDirective) for directive in self._directives) <= _MOST_FUNCS_IN_A_LINE:
            return "sc.Schedule()" + "".join(f".{directive}" for directive in self._directives)
        calls = (f"\n    .{each}" if isinstance(each, d.OnDirective) else f".{each}" for each in self._directives)
        return f"(\n    sc.Schedule(){''.join(calls)}\n)"

    def __len__(self) -> int:
        return len(self._directives)

    def _aims(self, output: str, start: str | None = None) -> Iterator[tuple[str, d.Directive]]:
        """Each directive, after the name of the Func that it is aimed at. The first are at `start`, or the output."""
        aim = start or output
        for directive in self._directives:
            if isinstance(directive, d.OnDirective):
                aim = directive.func or output
            yield aim, directive

    @staticmethod
    def parse(text: str) -> Schedule:
        """The schedule that `str` gave this text. It is read as data, and nothing in it is run."""
        if not isinstance(text, str):
            raise ScheduleError(f"Schedule.parse takes text, such as str(schedule), not {text!r}; sc.load reads a file")
        return Reader(SourceText("<schedule>", text, ScheduleError), {"sc": {"Schedule": Schedule}}, Schedule).one()

    def on(self, func: Func | str | None = None) -> Schedule:
        """Aims the directives that follow at another Func; with no argument, back at the (first) output."""
        return self._add(d.OnDirective, func)

    def tile(self, /, *unnamed: Never, **outputs: int) -> Schedule:
        """The outputs of a block, a thread for each. An axis not named gets a block per value.

        for y: for x:   ->   blocks y_block, x_block: threads y, x:
        """
        return self._add_sizes(d.TileDirective, unnamed, outputs)

    def per_thread(self, /, *unnamed: Never, **outputs: int) -> Schedule:
        """The neighbouring outputs of a thread, out of the tile or a fused Func's box.

        threads x: for k:   ->   threads x_thread: for k: for x (unrolled):
        """
        return self._add_sizes(d.PerThreadDirective, unnamed, outputs)

    def slice(self, /, *unnamed: Never, **steps: int) -> Schedule:
        """Takes a reduction a slice at a time. Stages that depend on it are filled for each slice.

        for k: for c:   ->   for c_slice: for k: for c:
        """
        return self._add_sizes(d.SliceDirective, unnamed, steps)

    def split(self, loop: Loop, size: int, *, outer: str | None = None, inner: str | None = None) -> Schedule:
        """Makes two loops of one. Name either part or both; an unnamed part keeps the name.

        for x < W:   ->   for outer < ceil(W / size): for inner < size: if outer * size + inner < W:
        """
        return self._add(d.SplitDirective, loop, size, outer=outer, inner=inner)

    def fuse(self, *loops: Loop, into: str | None = None, pitch: int | None = None) -> Schedule:
        """Makes one loop of several, given outermost first. `pitch` is the distance between rows.

        for y < 4: for x < 6:   ->   for into < 24: y, x = divmod(into, 6)
        """
        return self._add(d.FuseDirective, loops, into=into, pitch=pitch)

    def reorder(self, *loops: Loop) -> Schedule:
        """Permutes the named serial loops among their places, outermost first."""
        return self._add(d.ReorderDirective, loops)

    def blocks(self, *loops: Loop) -> Schedule:
        """Gives each iteration of these loops a block; the last runs fastest.

        Blocks of a reduction loop store partial results, which a second kernel adds up in a fixed order.
        """
        return self._add(d.BlocksDirective, loops)

    def threads(self, *loops: Loop) -> Schedule:
        """Gives each iteration of these loops a thread; the last runs fastest.

        Threads over a reduction combine their accumulators by shuffles, and past a warp through shared memory.
        """
        return self._add(d.ThreadsDirective, loops)

    def persist(self, *, teams: int | None = None) -> Schedule:
        """Launches only as many blocks as the chip holds at once. Each takes its tiles in turn.

        With `teams`, a block works on that many tiles at once, one for each value of the new thread loop `team`.

        blocks y_block, x_block:   ->   blocks block: for turn: y_block, x_block = tile turn * blocks + block
        """
        return self._add(d.PersistDirective, teams=teams)

    def mma(self, m: Loop, n: Loop, k: Loop) -> Schedule:
        """Makes two output loops and a reduction loop one tensor-core instruction, and adds its threads.

        Each is rounded up: m to 16 or 64, n to a multiple of 8 up to 256, and k to 32 bytes of the operands.

        for m < 64: for n < 32: for k < 16: acc += a[m, k] * b[n, k]   ->   threads warp, lane: acc += a @ b.T
        """
        return self._add(d.MmaDirective, m, n, k)

    def tensorize(
        self,
        m: Loop | Sequence[Loop],
        n: Loop | Sequence[Loop],
        k: Loop | Sequence[Loop],
        *,
        pitch: int | None = None,
        rows: Literal[16, 64] | None = None,
        columns: int | None = None,
    ) -> Schedule:
        """Splits, fuses and unrolls loops of any length, the tile's too, until `mma` fits them.

        The instruction has `rows` rows and at most `columns` columns. A pair of output loops is cut into patches 8
        wide, or with `pitch` read as one run.

        threads y < 8, x < 16, f: for c:   ->   for c_step: for x_part < 2: mma(y_x, f, c)
        """
        return self._add(d.TensorizeDirective, m, n, k, pitch=pitch, rows=rows, columns=columns)

    def unroll(self, *loops: Loop, by: int | None = None) -> Schedule:
        """Unrolls fully, or `by` iterations at a time; `by=1` keeps a loop rolled."""
        return self._add(d.UnrollDirective, loops, by=by)

    def vectorize(self, loop: Loop) -> Schedule:
        """Stores the outputs of this loop up to 16 bytes at a time, when the arguments are aligned."""
        return self._add(d.VectorizeDirective, loop)

    def slide(self, output: Loop, tap: Loop, *, into: str | None = None) -> Schedule:
        """Replaces the tap loop by the input row that the two reach, so that each row is visited once.

        for ky < 3: for kx: for y < 4:   ->   for into < 6: for y < 4: ky = into - y; if 0 <= ky < 3: for kx:
        """
        return self._add(d.SlideDirective, output, tap, into=into)

    def scatter(
        self, *loops: Loop, bins: Literal["registers", "shared", "global"] | None = None, atomic: bool = False
    ) -> Schedule:
        """Solves the equalities in `where=` for these output loops, which then do not run.

        `bins` says where the accumulators are. With `atomic`, threads may add floats to them in any order.

        for b: for x: if image[x] == b: acc += 1   ->   for x: acc[image[x]] += 1
        """
        return self._add(d.ScatterDirective, loops, bins=bins, atomic=_flag(atomic))

    def place(self, tensor: Tensor | str, space: Literal["constant", "parameter"]) -> Schedule:
        """Keeps a small input in a `__constant__` symbol, or passes it by value as a kernel parameter."""
        return self._add(d.PlaceDirective, tensor, space)

    def stage(
        self,
        tensor: Tensor | str,
        space: Literal["shared", "registers", "global"],
        *,
        at: Loop | None = None,
        per: Loop | None = None,
        gather: Sequence[Loop] | None = None,
        vector: int | None = None,
        copy: Literal["plain", "async", "bulk"] | None = None,
        block: Literal["input", "output"] | None = None,
        pad: int | None = None,
        order: Sequence[int] | None = None,
        keep: bool = False,
    ) -> Schedule:
        """Copies the box that the block, or the thread, reads in each iteration of `at` to faster memory.

        `per` makes a copy for each value of a thread loop. `gather` holds an element for each point of those loops, in
        place of a box. `vector` is the copy's width and `copy` its engine. `block="input"` gives each element
        a thread. `order` permutes the axes and `pad` lengthens the rows. "global" repacks the whole tensor in a
        kernel of its own, which `bind` runs once. `keep` holds on to what the last step of `at` copied, and copies only
        the new part.
        """
        gather = (gather,) if isinstance(gather, Axis | str) else gather
        how: dict[str, Any] = {"vector": vector, "copy": copy, "block": block, "pad": pad, "order": order}
        return self._add(d.StageDirective, tensor, space, at=at, per=per, gather=gather, keep=_flag(keep), **how)

    def pipeline(self, loop: Loop, depth: int) -> Schedule:
        """Gives each shared stage at this loop a ring of `depth` buffers, and fills them ahead of the arithmetic.

        for c: copy c; use c   ->   copy 0; for c: start the copy of c + 1; use c
        """
        return self._add(d.PipelineDirective, loop, depth)

    def cache_halo(self, tensor: Tensor | str) -> Schedule:
        """Shrinks the tensor's shared stage to the size of the tile, and leaves the halo to the caches."""
        return self._add(d.CacheHaloDirective, tensor)

    def compute_at(
        self,
        space: Literal["shared", "registers"],
        *,
        at: Loop | None = None,
        per: Loop | None = None,
        keep: bool = False,
        in_place: bool = False,
    ) -> Schedule:
        """Fuses the Func into its readers' kernel, computing what they need in each iteration of their `at`.

        With `per`, the threads at each value of that thread loop of theirs compute a box of their own. `keep` holds on
        to what the last step of `at` computed, and computes only the new part. `in_place` has the threads hold their
        results until all have read, so that the Func can take the shared memory of what it reads.
        """
        return self._add(d.ComputeAtDirective, space, at=at, per=per, keep=_flag(keep), in_place=_flag(in_place))

    def compute_root(self, *, in_place: bool = False) -> Schedule:
        """Gives the Func a kernel of its own, and an array in global memory.

        `in_place` is for a concatenation along the last axis: its parts are stored in its array, and it has no kernel.
        """
        return self._add(d.ComputeRootDirective, in_place=_flag(in_place))

    def compute_with(self, func: Tensor | str | None = None) -> Schedule:
        """Computes the Func in its reader's loop nest, which takes over its reduction.

        With a `func` of the same shape, it is computed and stored in that one's nest instead.

        for x: (for k: f += ...); g = relu(f)   ->   the same, with k a loop of g
        """
        return self._add(d.ComputeWithDirective, func)

    def inline(self) -> Schedule:
        """Computes the Func anew wherever it is read."""
        return self._add(d.InlineDirective)

    def overlap(self) -> Schedule:
        """Lets each kernel start while the one before it in the stream finishes. It holds for all Funcs, from sm_90.

        kernel: ...   ->   kernel: set up; wait for the last kernel; ...
        """
        return self._add(d.OverlapDirective)

    def _placed(self, origin: str) -> Schedule:
        """The schedule, with its last directive said to come from there."""
        return Schedule((*self._directives[:-1], replace(self._directives[-1], origin=origin)))

    def _add(self, kind: type[d.Directive], *arguments: Any, **keywords: Any) -> Schedule:
        keywords = {key: _plain(value) for key, value in keywords.items()}
        return self._with(kind(*_plain(arguments), **keywords, origin=_origin()))

    def _add_sizes(
        self,
        kind: type[d.TileDirective | d.PerThreadDirective | d.SliceDirective],
        unnamed: tuple[object, ...],
        sizes: dict[str, int],
    ) -> Schedule:
        directive = kind(_plain(tuple(sizes.items())), origin=_origin())
        if unnamed:
            call = f"{directive.origin}: {d.show_call(kind.name, _plain(unnamed), directive.keywords)}"
            raise ScheduleError(f"{call}: give each size with its loop's name, as in {kind.name}(x=4)")
        return self._with(directive)

    def _with(self, directive: d.Directive) -> Schedule:
        check_directive(directive)
        return replace(self, _directives=(*self._directives, directive))


def named_schedules(schedules: object) -> dict[str, Schedule]:
    if isinstance(schedules, list | tuple):
        schedules = {str(n): schedule for n, schedule in enumerate(schedules)}
    if not (isinstance(schedules, Mapping) and schedules and all(isinstance(s, Schedule) for s in schedules.values())):
        raise ArgumentError(f"expected a dictionary of schedules by name, or a list of them, not {schedules!r}")
    return {str(name): schedule for name, schedule in schedules.items()}


def _origin() -> str:
    """The file and line that called a method of `Schedule`, which called `_add` or `_add_sizes`, which called this."""
    caller = sys._getframe(3)
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


def _flag(value: bool) -> bool | None:
    """False is an option left out, which is not printed."""
    return None if value is False else value


def _plain(value: Any) -> Any:
    if isinstance(value, Axis | Tensor):
        return value.name
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.integer | np.str_) else value
