"""Writes random schedules for tensor cores, where a Func is a sum of products that they can make."""

from collections.abc import Sequence
from typing import Any

from ...errors import ScheduleError
from ...ir.expr import Buffer, Space, free_axes
from ...ir.index import Index
from ...ir.tensor_cores import depth_of
from ...lang.algorithm.pipeline import Definition, reads
from ...lower.nests.loops import Loops
from ...lower.nests.mma import factors_of
from .author import Author


class MatrixAuthor(Author):
    def nest(self, definition: Definition, shape: Sequence[Index], space: Space) -> Loops:
        sides = self.sides(definition) if space != "registers" else []
        if sides and all(sides) and self.maybe(4):
            before, loops = (self.schedule, self.aim), Loops(definition, shape, space, self.arch)
            self.multiply(loops, *(sides if self.maybe(3) else sides[::-1]))
            if loops.form:
                return loops
            self.schedule, self.aim = before
        return super().nest(definition, shape, space)

    def sides(self, definition: Definition) -> list[list[str]]:
        """For each factor, the output axes that it can give to an instruction."""
        try:
            factors = factors_of(definition, self.arch)
        except ScheduleError:
            return []
        self.depth = depth_of(factors[0].type)
        left, right = ([axis.name for axis in definition.axes if axis in free_axes(f.value)] for f in factors)
        # A grouped layer's image changes with the filter too, but not within a group.
        return [[name for name in left if name not in right], right]

    def multiply(self, loops: Loops, *sides: list[str]) -> None:
        m, n = (side[-self.pick((2, 1)) :] for side in sides)
        reducing = [loop.name for loop in loops.serial if loop.reduces]
        k = reducing[-self.pick((1, 1, 2, 3)) :]
        sizes = {
            name: self.pick((8, 4, 3, 16) if len(side) > 1 else (16, 8, 24, 64, 40)) for side in (m, n) for name in side
        }
        whole, by_hand = loops.space == "global", self.maybe(2)
        if whole and by_hand:
            others = [loop.name for loop in loops.serial if not loop.reduces and loop.name not in sizes]
            for name, size in sizes.items():
                self.apply(loops, "split", name, size, outer=f"{name}_block")
            self.apply(loops, "blocks", *others, *(f"{name}_block" for name in sizes))
        elif whole:
            self.apply(loops, "tile", **sizes)
        if whole and self.maybe(1):
            self.apply(loops, "split", k[-1], self.depth * self.pick((1, 2, 3)), outer=(part := self.fresh(k[-1])))
            self.apply(loops, "blocks", part)
        if whole and self.maybe(2):
            self.apply(loops, "persist", teams=self.pick((None, 2, 1)))
        for loop in [loop for loop in loops.serial if loop.reduces]:
            if not loop.extent.fixed or (loop.name == k[-1] and self.maybe(2)):
                self.apply(loops, "slice", **{loop.name: self.depth * self.pick((2, 1, 4, 3)) // self.pick((1, 1, 2))})
        pair = next((side for side in (m, n) if len(side) == 2), None)
        pitch = sizes[pair[1]] + self.pick((2, 4, 0)) if pair and whole and self.maybe(2) else None
        if by_hand:
            self.by_hand(loops, (m, n, k), pitch)
        else:
            how = {"rows": self.pick((None, 16, None)), "columns": self.pick((None, None, 16))}
            self.apply(
                loops, "tensorize", *(side if len(side) > 1 else side[0] for side in (m, n, k)), pitch=pitch, **how
            )
        if not loops.form:
            return
        short = [loop.name for loop in loops.serial if loop.extent.fixed and loop.extent.const <= 3]
        if short and self.maybe(2):
            self.apply(loops, "threads", self.pick(short))
        if loops.serial and self.maybe(2):
            self.pick((self.unroll, self.reorder, self.split))(loops, self.pick(loops.serial))

    def by_hand(self, loops: Loops, sides: Sequence[list[str]], pitch: int | None) -> None:
        names = []
        for side, sizes in zip(sides, ((64, 16, 48, 8), (16, 8, 20, 64), (self.depth, self.depth, self.depth - 3))):
            names.append(name := self.fresh("both") if len(side) > 1 else side[0])
            if len(side) > 1:
                self.apply(
                    loops, "fuse", *side, into=name, pitch=pitch if len(side) == 2 and side is not sides[2] else None
                )
            self.apply(loops, "split", name, self.pick(sizes), outer=self.fresh(name))
        self.apply(loops, "mma", *names)

    def stage(self, loops: Loops, tensor: Buffer) -> str | None:
        form, func = loops.form, loops.definition.buffer
        sources = [
            self.behind(read.buffer for read in reads(factor.value)) for factor in (form.factors if form else ())
        ]
        if not form or not any(tensor in found for found in sources):
            return super().stage(loops, tensor)
        side, sites = int(tensor in sources[1]), self.sites(loops, tensor)
        needed = bool(side) and form.instruction.asynchronous
        fused = tensor in self.nests and self.nests[tensor].space != "global"
        if not fused and tensor not in self.placed and self.maybe(2):
            self.add(func, "stage", tensor.name, "global")
            self.placed.add(tensor)
        if not sites or (fused and not needed) or not (needed or self.maybe(4)):
            return None
        names = [loop.name for loop in loops.serial]
        at, per = self.pick(sites), self.team(loops)
        options: dict[str, Any] = {"copy": self.pick((None, "bulk", "async", "bulk"))}
        if self.maybe(2) or (needed and fused):
            # At the innermost loop, a gather is one instruction's matrix.
            threads = [loop.name for loop in loops.thread_loops[:-2]]
            at = sites[-1]
            inside = threads[threads.index(per) + 1 if per else 0 :] + names[names.index(at) + 1 if at else 0 :]
            options["gather"] = [*inside, form.rows[side].name, form.term.name]
        self.add(func, "stage", tensor.name, "shared", at=at, per=per, **options)
        return None if fused else at or self.default_site(loops, tensor)
