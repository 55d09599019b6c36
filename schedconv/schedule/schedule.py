"""`Schedule`: a list of directives. It checks their spelling; `compile` checks that they fit."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Never, TypeAlias

import numpy as np

from ..algorithm.tensors import Func, Tensor
from ..algorithm.values import Axis
from ..errors import ScheduleError, listing
from .directive import Directive

Loop: TypeAlias = Axis | str

_CHOICES = {"copy": ("plain", "async", "bulk"), "block": ("input", "output")}
_SPACES = {
    "stage": ("shared", "registers"),
    "compute_at": ("shared", "registers"),
    "place": ("constant", "parameter"),
}
_COUNTS = ("pitch", "by", "vector")


@dataclass(frozen=True, repr=False)
class Schedule:
    """How to compute an algorithm. Each method returns a new schedule, one directive longer.

    Loops and tensors are given as objects or by name. `str(schedule)` is the Python that builds it.
    """

    _directives: tuple[Directive, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self._directives, tuple) or not all(isinstance(d, Directive) for d in self._directives):
            raise ScheduleError("sc.Schedule() takes no arguments; pass the Func to sc.compile(func, schedule)")

    def __repr__(self) -> str:
        return "sc.Schedule()" + "".join(f".{directive}" for directive in self._directives)

    def __len__(self) -> int:
        return len(self._directives)

    def on(self, func: Func | str | None = None) -> Schedule:
        """Aims the directives that follow at another Func; with no argument, back at the output."""
        return self._add("on", [] if func is None else [func])

    def tile(self, /, *unnamed: Never, **outputs: int) -> Schedule:
        """The outputs of a block, a thread for each. An axis not named gets a block per value.

        for y: for x:   ->   blocks y_block, x_block: threads y, x:
        """
        return self._add("tile", (), *unnamed, counts=outputs)

    def per_thread(self, /, *unnamed: Never, **outputs: int) -> Schedule:
        """The neighbouring outputs of a thread, out of the tile or a fused Func's box.

        threads x: for k:   ->   threads x_thread: for k: for x (unrolled):
        """
        return self._add("per_thread", (), *unnamed, counts=outputs)

    def slice(self, /, *unnamed: Never, **steps: int) -> Schedule:
        """Takes a reduction a slice at a time. Stages that depend on it are filled for each slice.

        for k: for c:   ->   for c_slice: for k: for c:
        """
        return self._add("slice", (), *unnamed, counts=steps)

    def split(self, loop: Loop, size: int, *, outer: str | None = None, inner: str | None = None) -> Schedule:
        """Makes two loops of one. Name either part or both; an unnamed part keeps the name.

        for x < W:   ->   for outer < ceil(W / size): for inner < size: if outer * size + inner < W:
        """
        return self._add("split", [loop], size, outer=outer, inner=inner)

    def fuse(self, *loops: Loop, into: str | None = None, pitch: int | None = None) -> Schedule:
        """Makes one loop of several, given outermost first. `pitch` is the distance between rows.

        for y < 4: for x < 6:   ->   for into < 24: y, x = divmod(into, 6)
        """
        return self._add("fuse", loops, into=into, pitch=pitch)

    def reorder(self, *loops: Loop) -> Schedule:
        """Permutes the named serial loops among their places, outermost first."""
        return self._add("reorder", loops)

    def blocks(self, *loops: Loop) -> Schedule:
        """Gives each iteration of these loops a block; the last runs fastest."""
        return self._add("blocks", loops)

    def threads(self, *loops: Loop) -> Schedule:
        """Gives each iteration of these loops a thread; the last runs fastest."""
        return self._add("threads", loops)

    def unroll(self, *loops: Loop, by: int | None = None) -> Schedule:
        """Unrolls fully, or `by` iterations at a time; `by=1` keeps a loop rolled."""
        return self._add("unroll", loops, by=by)

    def vectorize(self, loop: Loop) -> Schedule:
        """Stores the outputs of this loop up to 16 bytes at a time, when the arguments are aligned."""
        return self._add("vectorize", [loop])

    def slide(self, output: Loop, tap: Loop, *, into: str | None = None) -> Schedule:
        """Replaces the tap loop by the input row that the two reach, so that each row is visited once.

        for ky < 3: for kx: for y < 4:   ->   for into < 6: for y < 4: ky = into - y; if 0 <= ky < 3: for kx:
        """
        return self._add("slide", [output, tap], into=into)

    def place(self, tensor: Tensor | str, space: Literal["constant", "parameter"]) -> Schedule:
        """Keeps a small input in a `__constant__` symbol, or passes it by value as a kernel parameter."""
        return self._add("place", [tensor, space])

    def stage(
        self,
        tensor: Tensor | str,
        space: Literal["shared", "registers"],
        *,
        at: Loop | None = None,
        vector: int | None = None,
        copy: Literal["plain", "async", "bulk"] | None = None,
        block: Literal["input", "output"] | None = None,
    ) -> Schedule:
        """Copies the box that the block, or the thread, reads in each iteration of `at` to faster memory.

        `vector` is the copy's width in cells and `copy` its engine. `block="input"` gives each cell a thread.
        """
        return self._add("stage", [tensor, space], at=at, vector=vector, copy=copy, block=block)

    def cache_halo(self, tensor: Tensor | str) -> Schedule:
        """Shrinks the tensor's shared stage to the size of the tile, and leaves the halo to the caches."""
        return self._add("cache_halo", [tensor])

    def compute_at(self, space: Literal["shared", "registers"], *, at: Loop | None = None) -> Schedule:
        """Fuses the Func into its readers' kernel, computing what they need in each iteration of their `at`."""
        return self._add("compute_at", [space], at=at)

    def compute_root(self) -> Schedule:
        """Gives the Func a kernel of its own, and an array in global memory."""
        return self._add("compute_root")

    def inline(self) -> Schedule:
        """Computes the Func anew wherever it is read."""
        return self._add("inline")

    def _add(
        self,
        name: str,
        names: Sequence[Any] = (),
        *numbers: Any,
        counts: dict[str, Any] | None = None,
        **options: Any,
    ) -> Schedule:
        caller = sys._getframe(2)
        given = (counts or {}) | {key: value for key, value in options.items() if value is not None}
        directive = Directive(
            name,
            tuple(map(_plain, (*names, *numbers))),
            tuple((key, _plain(value)) for key, value in given.items()),
            f"{caller.f_code.co_filename}:{caller.f_lineno}",
        )
        if counts is not None and numbers:
            raise directive.error(f"give each size with its loop's name, as in {name}(x=4)")
        if not (names or counts) and name not in ("on", "compute_root", "inline"):
            raise directive.error("name at least one loop")
        _check(directive, len(names), counts is not None)
        return replace(self, _directives=(*self._directives, directive))


def _plain(value: Any) -> Any:
    if isinstance(value, Axis | Tensor):
        return value.name
    return value.item() if isinstance(value, np.integer | np.str_) else value


def _check(directive: Directive, named: int, all_counts: bool) -> None:
    """The first `named` arguments are names, and the others counts."""
    values = [(value, position >= named) for position, value in enumerate(directive.arguments)]
    values += [(value, all_counts or key in _COUNTS) for key, value in directive.options]
    for value, is_count in values:
        if is_count and (type(value) is not int or value < 1):
            raise directive.error(f"expected a whole number, 1 or more, not {value!r}")
        if not is_count and not (isinstance(value, str) and value):
            raise directive.error(f"expected an axis, a tensor or a name, not {value!r}")
    if all_counts:
        return
    if directive.name in _SPACES and directive.arguments[-1] not in _SPACES[directive.name]:
        raise directive.error(f"the memory must be one of {listing(map(repr, _SPACES[directive.name]))}")
    for key, value in directive.options:
        if key in _CHOICES and value not in _CHOICES[key]:
            raise directive.error(f"{key}= must be one of {listing(map(repr, _CHOICES[key]))}")
    if directive.name in ("fuse", "slide") and directive.option("into") is None:
        raise directive.error('name the new loop with into="name"')
    if directive.name == "stage":
        _check_stage(directive)


def _check_stage(directive: Directive) -> None:
    vector = directive.option("vector") or 1
    if vector & (vector - 1):
        raise directive.error("vector= must be a power of two, such as 1, 2 or 4")
    if directive.arguments[1] == "registers" and (directive.option("block") or directive.option("copy")):
        raise directive.error('copy= and block= are for "shared": a thread fills its own registers')
    if directive.option("block") == "input" and vector > 1:
        raise directive.error('block="input" has a thread copy one cell; leave out vector=')
