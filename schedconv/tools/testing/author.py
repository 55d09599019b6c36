"""Writes one random schedule. Each choice shrinks towards leaving its directive out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ...errors import ScheduleError
from ...ir.expr import Buffer, Space
from ...ir.hardware import VECTOR_BYTES, Arch
from ...ir.index import Index, index
from ...lang.algorithm.pipeline import Definition, Pipeline, reads
from ...lang.schedule.directives import StageDirective
from ...lang.schedule.schedule import Schedule
from ...lower.nests.loops import Loop, Loops
from ...lower.nests.scheduling import apply_directive
from ...lower.stages.results import staged_results
from ...lower.variant import Variant
from ...transforms.join import absorb
from ...transforms.scatter import scatterable

T = TypeVar("T")
_MOST_THREADS = 256
_MOST_ELEMENTS = 48  # that one thread holds, or unrolls over
_SMALL_BYTES, _MOST_RESULT_BYTES = 2048, 16384
_TYPICAL_BOX = 6  # stands for a fused Func's extents, which only lowering knows


class Author:
    def __init__(self, below: Callable[[int], int], pipeline: Pipeline, arch: Arch) -> None:
        """`below(n)` draws one of 0 to n - 1."""
        self.below, self.pipeline, self.arch = below, pipeline, arch
        self.schedule = Schedule()
        self.nests: dict[Buffer, Loops] = {}
        self.aim: Buffer = pipeline.output
        self.placed: set[Buffer] = set()
        self.count = 0

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def shuffled(self, items: Iterable[T]) -> list[T]:
        left = list(items)
        return [left.pop(self.below(count)) for count in range(len(left), 0, -1)]

    def maybe(self, fifths: int) -> bool:
        return self.pick(range(5)) >= 5 - fifths

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def add(self, func: Buffer, name: str, /, *arguments: Any, **options: Any) -> None:
        if func is not self.aim:
            self.schedule, self.aim = self.schedule.on(func.name), func
        self.schedule = getattr(self.schedule, name)(*arguments, **options)

    def apply(self, loops: Loops, name: str, /, *arguments: Any, **options: Any) -> None:
        """Adds a loop directive, unless the loops refuse it."""
        try:
            apply_directive(loops, getattr(Schedule(), name)(*arguments, **options)._directives[0])
        except ScheduleError:
            return
        self.add(loops.definition.buffer, name, *arguments, **options)

    def write(self) -> Schedule:
        for func, definition in reversed(self.pipeline.definitions.items()):
            space = "global" if func in self.pipeline.outputs else self.placement(definition)
            if func in self.pipeline.outputs[1:] and self.maybe(3):
                continue  # left alone, it may share the first output's kernel
            if space:
                shape = func.shape if space == "global" else [index(_TYPICAL_BOX)] * len(func.shape)
                self.nests[func] = self.nest(definition, shape, space)
        for buffer in self.pipeline.inputs:
            small = all(e.fixed for e in buffer.shape) and 0 < buffer.nbytes <= _SMALL_BYTES
            if small and self.maybe(2):
                self.add(self.aim, "place", buffer.name, self.pick(("constant", "parameter")))
                self.placed.add(buffer)
        for loops in self.nests.values():
            if self.may_stage_results(loops) and self.maybe(1):
                func = loops.definition.buffer
                self.add(func, "stage", func.name, "shared", copy=self.pick(("bulk", None)))
            filled_at = [self.stage(loops, tensor) for tensor in self.sources(loops.definition)]
            for loop in dict.fromkeys(filter(None, filled_at)):
                if self.maybe(3):
                    self.add(loops.definition.buffer, "pipeline", loop, self.pick((2, 3, 2, 4)))
        return self.schedule.overlap() if self.maybe(1) else self.schedule

    def nest(self, definition: Definition, shape: Sequence[Index], space: Space) -> Loops:
        loops = Loops(definition, shape, space, self.arch)
        self.scatter(loops)
        self.bind(loops)
        self.arrange(loops)
        return loops

    def scatter(self, loops: Loops) -> None:
        names = [axis.name for axis in scatterable(loops.definition)]
        if not names or not self.maybe(4):
            return
        spaces = (None, "registers", "shared", "global") if loops.space == "global" else (None, loops.space)
        if (bins := self.pick(spaces)) != "global" and self.maybe(1):
            self.apply(loops, "split", names[0], self.pick((4, 7)), outer=self.fresh(names[0]))
        endless = any(not loop.extent.fixed for loop in loops.serial if loop.name in names)
        self.apply(loops, "scatter", *names[-self.pick((2, 1)) :], bins=None if endless else bins)

    def may_stage_results(self, loops: Loops) -> bool:
        """Whether its results make a box. With several outputs, its nest might be another's too."""
        if len(self.pipeline.outputs) > 1 or loops.scatter or not (loops.block_loops and loops.thread_loops):
            return False
        directive = Schedule().stage(loops.func, "shared")._directives[0]
        assert isinstance(directive, StageDirective)
        try:
            return staged_results(loops, directive, Variant(None)).element.buffer.nbytes <= _MOST_RESULT_BYTES
        except ScheduleError:
            return False

    def has_nest(self, func: Buffer) -> bool:
        return func in self.nests or func in self.pipeline.outputs

    def sources(self, definition: Definition) -> list[Buffer]:
        return self.behind(read.buffer for read in definition.reads())

    def behind(self, tensors: Iterable[Buffer]) -> list[Buffer]:
        """What a nest finds when it reads these, looking through the Funcs that have none."""
        found: dict[Buffer, None] = {}
        for tensor in dict.fromkeys(tensors):
            inlined = tensor in self.pipeline.definitions and not self.has_nest(tensor)
            found |= dict.fromkeys(self.sources(self.pipeline.definitions[tensor]) if inlined else [tensor])
        return list(found)

    def readers(self, func: Buffer) -> list[Loops]:
        def reaches(definition: Definition) -> bool:
            direct = {read.buffer for read in definition.reads()}
            between = (d for f, d in self.pipeline.definitions.items() if f in direct and not self.has_nest(f))
            return func in direct or any(map(reaches, between))

        return [loops for loops in self.nests.values() if reaches(loops.definition)]

    def sites(self, loops: Loops, tensor: Buffer) -> list[str | None]:
        """The values of `at=` under which the reads of the tensor are likely to have a fixed footprint."""
        if loops.space == "global" and all(loop.reduces for loop in loops.block_loops + loops.thread_loops):
            return [None] if all(loop.extent.fixed for loop in loops.serial) else []
        start = max((n for n, loop in enumerate(loops.serial) if not loop.extent.fixed), default=-1)
        terms = any(read.buffer is tensor for r in loops.definition.reductions for read in reads(r.term))
        result = any(read.buffer is tensor for read in reads(loops.definition.result))
        names: list[str | None] = [None] * 2 if start < 0 or loops.is_default_site(loops.serial[start]) else []
        for loop in loops.serial[max(start, 0) :]:
            if loop.reduces and (result or not terms):
                break
            names.append(loop.name)
        return names

    def placement(self, definition: Definition) -> Space | None:
        func, readers = definition.buffer, self.readers(definition.buffer)
        lone = readers[0].definition if len(readers) == 1 else None
        direct = lone and func in {read.buffer for read in lone.reads()} and not lone.reductions
        joins = definition.reductions or definition.recurrence or (lone and lone.recurrence)
        if lone and direct and joins and absorb(lone, definition) and self.maybe(3):
            self.add(func, "compute_with")
            return None
        if definition.recurrence:
            return "global"
        choice = self.pick(("default", "compute_root", "inline", "shared", "registers", "shared"))
        sites = [self.sites(loops, func) for loops in readers]
        places = sites[0] if len(readers) == 1 else [None] * all(None in names for names in sites)
        places = places if readers else []
        if places and (choice == "shared" or (choice == "registers" and len(readers) == 1 and not readers[0].form)):
            per = self.team(readers[0]) if choice == "shared" and len(readers) == 1 else None
            at = self.pick(places)
            keep = self.keeps(readers[0], func, at)
            in_place = choice == "shared" and not (per or keep) and self.maybe(2)
            self.add(func, "compute_at", choice, at=at, per=per, keep=keep, in_place=in_place)
            return "shared" if choice == "shared" else "registers"
        if choice in ("compute_root", "inline"):
            self.add(func, choice)
        return "global" if choice == "compute_root" or (choice != "inline" and definition.reductions) else None

    def keeps(self, loops: Loops, tensor: Buffer, at: str | None) -> bool:
        """A value for `keep=`. It needs a loop that moves the reads evenly."""
        positions = (p for read in loops.definition.reads() if read.buffer is tensor for p in read.indices)
        walking = {atom for position in positions for atom in position.substitute(loops.values).terms}
        fit = any(loop.name == at and loop.var in walking and not loop.vectorized for loop in loops.serial)
        return fit and not loops.form and self.maybe(4)

    def team(self, loops: Loops) -> str | None:
        """A value for `per=`. It is needed where the threads of a block work on several tiles."""
        names = [loop.name for loop in loops.thread_loops[: -2 if loops.form else None] if not loops.distributed]
        turns = [loop.name for loop in loops.thread_loops if loops.picks_tile(loop.var)]
        return turns[-1] if turns else self.pick(names) if names and loops.space == "global" and self.maybe(1) else None

    def bind(self, loops: Loops) -> None:
        self.bind_outputs(loops)
        self.share_among_blocks(loops)
        room = _MOST_THREADS // math.prod(loop.extent.const for loop in loops.thread_loops)
        if loops.block_loops and self.maybe(2):
            teams = self.pick((2, 3)) if room > 2 and self.maybe(1) else None
            self.apply(loops, "persist", teams=teams)
            room //= teams or 1
            if room > 1 and not teams and self.maybe(2):
                self.apply(loops, "split", "turn", self.pick((2, 3)), inner=(group := self.fresh("group")))
                self.apply(loops, "threads", group)
                room //= 2
        reducing = [loop for loop in loops.serial if loop.reduces]
        if reducing and room > 1 and loops.space != "registers" and self.maybe(3 if loops.scatter else 1):
            loop, count = self.pick(reducing), self.pick([n for n in (2, 3, 4, 8, 32, 64, 96) if n <= room])
            self.apply(loops, "split", loop.name, count, inner=(lane := self.fresh("lane")))
            self.apply(loops, "threads", lane)

    def share_among_blocks(self, loops: Loops) -> None:
        while loops.space == "global" and (names := [x.name for x in loops.serial if x.reduces]) and self.maybe(1):
            name = self.pick(names)
            if size := self.pick((2, 0, 3, 16, 64)):
                self.apply(loops, "split", name, size, outer=(outer := self.fresh(name)))
            self.apply(loops, "blocks", outer if size else name)

    def bind_outputs(self, loops: Loops) -> None:
        recurrence = loops.definition.recurrence
        shared = recurrence and recurrence.running and self.maybe(3)
        names = [loop.name for loop in loops.serial if not loop.reduces and (shared or not loop.order)]
        if not names or loops.space == "registers":
            return
        if loops.space == "shared":
            if self.maybe(2):
                self.apply(loops, "per_thread", **{name: self.pick((1, 2, 4, 3)) for name in names[-2:]})
            return
        style = self.pick(("none", "tile", "tile", "by hand", "tile", "tile", "fused", "tile"))
        counts: dict[str, int] = {}
        for name in reversed(names) if style != "none" else ():
            count = self.pick((4, 8, 16, 3, 5, 1, 12, 32) if not counts else (2, 4, 3, 0, 8, 5))
            if count and math.prod(counts.values()) * count <= _MOST_THREADS:
                counts = {name: count} | counts
        if style == "tile":
            self.apply(loops, "tile", **counts)
            if self.maybe(3):
                parts = {name: self.pick((4, 2, 1, 3) if name == names[-1] else (1, 2, 3)) for name in counts}
                self.apply(loops, "per_thread", **dict(list(parts.items())[-3:]))
        elif style != "none":
            outer = {name: self.fresh(name) for name in counts}
            for name, count in counts.items():
                self.apply(loops, "split", name, count, outer=outer[name])
            blocks = [outer.get(name, name) for name in names if self.maybe(4)]
            threads = [name for name in self.shuffled(counts) if self.maybe(4)]
            if style == "fused" and len(threads) > 1:
                pitch = counts[threads[1]] + 1 if self.maybe(2) else None
                self.apply(loops, "fuse", *threads[:2], into=(fused := self.fresh("point")), pitch=pitch)
                threads[:2] = [fused]
            taps = [loop.name for loop in loops.serial if loop.reduces and _short(loop)]
            if taps and math.prod(counts.values()) <= _MOST_THREADS // 4 and self.maybe(2):
                threads.insert(self.pick(range(len(threads) + 1)), self.pick(taps))
            for kind, bound in (("blocks", blocks), ("threads", threads)):
                if bound:
                    self.apply(loops, kind, *bound)

    def arrange(self, loops: Loops) -> None:
        for _ in range(self.pick((0, 1, 2, 3, 4)) if loops.serial else 0):
            step = self.pick((self.split, self.slice, self.reorder, self.unroll, self.fuse, self.slide, self.slide))
            step(loops, self.pick(loops.serial))
        last = loops.definition.axes[-1] if loops.definition.axes else None
        for loop in loops.serial if last and loops.space != "registers" and not loops.scatter else ():
            assert last is not None
            rest = loops.values[last] - loop.var
            even = loop.extent.fixed and loop.extent.const % 2 == 0 and loop.extent.const <= _MOST_ELEMENTS
            rows = not last.extent.fixed or last.extent.const % 2 == 0
            if even and rows and loop.var not in rest.symbols and rest.stride % 2 == 0 and self.maybe(3):
                return self.apply(loops, "vectorize", loop.name)

    def split(self, loops: Loops, loop: Loop) -> None:
        part = self.pick(("outer", "inner"))
        self.apply(loops, "split", loop.name, self.pick((2, 3, 4, 5)), **{part: self.fresh(loop.name)})

    def slice(self, loops: Loops, loop: Loop) -> None:
        if reducing := [loop.name for loop in loops.serial if loop.reduces or loop.order]:
            self.apply(loops, "slice", **{self.pick(reducing): self.pick((2, 1, 3, 4))})

    def reorder(self, loops: Loops, loop: Loop) -> None:
        start = max((n + 1 for n, loop in enumerate(loops.serial) if not (loop.reduces or _short(loop))), default=0)
        if len(names := [loop.name for loop in loops.serial[start:]]) > 1:
            steps = [loop.name for loop in loops.steps if loop.name in names]  # which keep their order
            turns = iter(steps)
            self.apply(loops, "reorder", *(next(turns) if name in steps else name for name in self.shuffled(names)))

    def unroll(self, loops: Loops, loop: Loop) -> None:
        self.apply(loops, "unroll", loop.name, by=self.pick((None, 1, 2) if _short(loop) else (1, 2)))

    def fuse(self, loops: Loops, loop: Loop) -> None:
        others = [other for other in loops.serial if other is not loop and other.reduces == loop.reduces]
        if others and (loop.reduces or all(map(_short, [loop, *others]))):
            other = self.pick(others)
            pitch = other.extent.const + 1 if other.extent.fixed and self.maybe(1) else None
            self.apply(loops, "fuse", loop.name, other.name, into=self.fresh("both"), pitch=pitch)

    def slide(self, loops: Loops, loop: Loop) -> None:
        outputs = [loop for loop in loops.serial if not loop.reduces]
        if outputs and all(map(_short, outputs)):
            output, into = self.pick(outputs), self.fresh("row")
            for tap in [loop for loop in loops.serial if loop.reduces]:
                self.apply(loops, "slide", output.name, tap.name, into=into)

    def stage(self, loops: Loops, tensor: Buffer) -> str | None:
        """Returns the loop at which a shared stage is filled, if it is known and a ring could fill it."""
        func, sites = loops.definition.buffer, self.sites(loops, tensor)
        fused = tensor in self.nests and self.nests[tensor].space != "global"
        outer, staged_at, filled_at, rank = 0, None, None, len(tensor.shape)
        if rank and not fused and tensor not in self.placed and self.maybe(1):
            layout = self.layout(loops, tensor, None, "global", rank)
            self.add(func, "stage", tensor.name, "global", **layout)
            self.placed.add(tensor)
            rank = len(layout.get("gather", tensor.shape))
        if sites and not fused and self.maybe(3):
            outer = self.pick(range(len(sites)))
            kind, at = self.pick(("", "async", "bulk", "input", "halo", "bulk")), sites[outer]
            per = self.team(loops)
            options = self.layout(loops, tensor, at, "shared", rank) if kind != "halo" and self.maybe(2) else {}
            if per and "gather" in options:
                names = [loop.name for loop in loops.thread_loops]
                options["gather"] = [n for n in options["gather"] if n not in names[: names.index(per) + 1]] or None
            options |= {"block": "input"} if kind == "input" else {}
            if kind in ("async", "bulk"):
                options |= {"copy": kind, "vector": self.pick((None, None, 1, None))}
            kept = kind not in ("bulk", "halo") and "gather" not in options and self.keeps(loops, tensor, at)
            self.add(func, "stage", tensor.name, "shared", at=at, per=per, keep=kept, **options)
            if kind == "halo":
                self.add(func, "cache_halo", tensor.name)
            staged_at = at or self.default_site(loops, tensor)
            filled_at = None if kept else staged_at
        if sites and self.maybe(2):
            at = self.pick(sites[-1:] if fused else sites[outer:])
            wide = any(loop.vectorized for loop in loops.serial) and 2 * tensor.dtype.itemsize <= VECTOR_BYTES
            options = {"vector": self.pick((None, 1, 2 if wide and at is None else None))}
            if self.maybe(1) and (gather := self.gathered(loops, tensor, at, "registers")):
                options = {"gather": gather}
            elif not fused and at != staged_at:
                options["keep"] = self.keeps(loops, tensor, at)
            self.add(func, "stage", tensor.name, "registers", at=at, **options)
        return filled_at

    def layout(self, loops: Loops, tensor: Buffer, at: str | None, space: Space, rank: int) -> dict[str, Any]:
        if self.maybe(2) and (gather := self.gathered(loops, tensor, at, space)):
            return {"gather": gather, "pad": self.pick((None, 1, 4))}
        order = self.shuffled(range(rank)) if rank > 1 and self.maybe(3) else None
        return {"order": order, "pad": self.pick((None, 1, 4)) if rank else None}

    def moving(self, loops: Loops, tensor: Buffer) -> list[Loop]:
        """The loops that the nest's own reads of the tensor depend on."""
        positions = (p for read in loops.definition.reads() if read.buffer is tensor for p in read.indices)
        held, own = (loops.form.held, loops.form.own) if loops.form else ({}, ())
        symbols = {s for position in positions for s in position.substitute(loops.values).substitute(held).symbols}
        known = (*loops.block_loops, *loops.thread_loops, *loops.serial, *map(Loop, own))
        return [loop for loop in known if loop.var in symbols]

    def default_site(self, loops: Loops, tensor: Buffer) -> str | None:
        serial = [loop for loop in self.moving(loops, tensor) if loop in loops.serial]
        return next((loop.name for loop in reversed(serial) if loops.is_default_site(loop)), None)

    def gathered(self, loops: Loops, tensor: Buffer, at: str | None, space: Space) -> list[str]:
        """The loops that a gather at this site must list, in any order; none if it would be large."""
        moving, names = self.moving(loops, tensor), [loop.name for loop in loops.serial]
        if space != "global":
            at = at or self.default_site(loops, tensor)
            inside = loops.serial[names.index(at) + 1 if at else 0 :] + loops.thread_loops * (space == "shared")
            moving = [loop for loop in moving if loop in inside or (loops.form and loop.var in loops.form.own)]
        elements = math.prod(loop.extent.range[1] for loop in moving)
        small = elements <= (_MOST_ELEMENTS if space == "registers" else _SMALL_BYTES)
        return self.shuffled(loop.name for loop in moving) if small else []


def _short(loop: Loop) -> bool:
    return loop.extent.fixed and loop.extent.const <= 12
