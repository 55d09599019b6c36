"""`kernel.explore`: compiles each prefix of some schedules, reports on it and, on a device at hand, times it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..analysis.cards import Card
from ..analysis.explorer.page import Page, page_text
from ..analysis.explorer.steps import Explorer, Study
from ..analysis.profile import make_profile
from ..errors import ArgumentError, ScheduleError, listing, printable
from ..files import as_path, write_whole
from ..ir.index import Size
from ..lang.algorithm.arguments import host_array
from ..lang.algorithm.shapes import bound_sizes, by_name, given_sizes
from ..lang.algorithm.tensors import Tensor
from ..lang.arrays import to_host
from ..lang.schedule.schedule import Schedule, named_schedules
from .bench import Bench, steady_inputs
from .code import Code

if TYPE_CHECKING:
    from .kernel import Kernel

MOST_SCHEDULES = 16
_MOST_STEPWISE = 600  # directives times Funcs, since each step lowers all
_USUAL_ELEMENTS = 1 << 22  # of the array with the most sizes that nobody has told


def explore(
    kernel: Kernel,
    path: str | os.PathLike[str] | None,
    name: str | None,
    beside: object,
    card: Card | str | None,
    tensor: Tensor | str | None,
    steps: bool | None,
    sizes: Mapping[Any, int] | None,
    named: Mapping[str, Any],
) -> Page:
    pipeline, target = kernel._pipeline, None if path is None else as_path(path, "the page")
    tensor = tensor.name if isinstance(tensor, Tensor) else tensor
    if tensor is not None and tensor not in (known := [b.name for b in (*pipeline.inputs, *pipeline.definitions)]):
        raise ArgumentError(f"unknown tensor {tensor!r}; the tensors are {listing(known)}")
    arrays = {b.name: host_array(to_host(named[b.name]), b) for b in pipeline.given if b.name in named}
    full = _sizes(kernel, arrays, sizes, {key: value for key, value in named.items() if key not in arrays})
    if steps is None:
        steps = len(kernel.schedule) * len(pipeline.definitions) <= _MOST_STEPWISE
    schedules = _schedules(kernel, name, beside, full, steps)

    studies = _Studies(kernel, full, card)
    data = Explorer(studies.of, full, tensor, arrays).data(schedules, pipeline.output.name, steps)
    data |= {
        "title": printable(pipeline.name),
        "sizes": printable(listing(f"{size.name} = {full[size]:,}" for size in pipeline.sizes)) * bool(pipeline.sizes),
        "card": {"name": studies.card.name, "slope": studies.card.gigabytes_per_second / 1e3},
        "language": "C" if kernel._code.arch.simd_bytes else "CUDA",
        "timed": studies.bench is not None,
    }
    page = Page(page_text(pipeline.name, data), target)
    write_whole({target: page.html.encode()} if target else {})
    return page


def _sizes(kernel: Kernel, arrays: Mapping[str, Any], *given: object) -> dict[Size, int]:
    """All the sizes: as told, or else as the kernel was compiled for, or else about a photograph's."""
    pipeline = kernel._pipeline
    known = {**kernel._code.sizes, **bound_sizes(pipeline, kernel._shapes(arrays))}
    for lengths in given:
        known |= given_sizes(pipeline, lengths)
    counts = (sum(not n.symbols <= known.keys() for n in b.shape) for b in (*pipeline.inputs, *pipeline.definitions))
    usual = 1 << (_USUAL_ELEMENTS.bit_length() - 1) // max(1, *counts)
    return kernel._sizes(by_name(dict.fromkeys(pipeline.sizes, usual) | known), inputs=arrays)


def _schedules(
    kernel: Kernel, name: str | None, beside: object, sizes: Mapping[Size, int], steps: bool
) -> dict[str, Schedule]:
    """The page's schedules: the kernel's own, and then those given, or else the automatic or the empty one."""
    code = kernel._code
    own = str(name) if name is not None else "automatic" if code.schedule is None else "yours"
    if beside is None and steps:
        automatic = Code(code.pipeline, None, sizes, code.shown_on, code.arch)
        others = {"empty": Schedule()} if code.schedule is None else {"automatic": automatic.shown.schedule}
        others.pop(own, None)
    else:
        others = {} if beside is None or beside in ({}, [], ()) else named_schedules(beside)
    if len(others) >= MOST_SCHEDULES:
        raise ArgumentError(f"a page holds at most {MOST_SCHEDULES} schedules, and these are {len(others) + 1}")
    if others.get(own, kernel.schedule) != kernel.schedule:
        raise ArgumentError(f"the kernel's own schedule is called {own!r}; give it another name=, or rename the other")
    return {key: _without_folders(each) for key, each in ({own: kernel.schedule} | others).items()}


def _without_folders(schedule: Schedule) -> Schedule:
    """The schedule with only its files' names as origins, since a page gets passed on."""
    return Schedule(tuple(replace(each, origin=os.path.basename(each.origin)) for each in schedule._directives))


class _Studies:
    """Makes the kernel again under other schedules, with the same inputs bound."""

    def __init__(self, kernel: Kernel, sizes: Mapping[Size, int], card: Card | str | None) -> None:
        self._kernel, self._sizes, self._target = kernel, sizes, kernel._code.shown_on
        self.card, timing = kernel._card(card), self._target.timing
        self.bench = Bench(kernel._pipeline, sizes, timing()) if timing and card is None else None
        if self.bench:
            self.card = self.bench.measure(self.card)

    def of(self, schedule: Schedule) -> Study | str:
        like, sizes, bench = self._kernel, self._sizes, self.bench
        try:
            kernel = type(like)(Code(like._pipeline, schedule, sizes, self._target, like._code.arch))
            program = kernel._variants.program(kernel._variants.plain_call(sizes))
        except ScheduleError as error:
            return str(error)
        ready, times, time = {each.name for each in like._pipeline.inputs} & {*like._bound}, [], None
        if bench:
            kernel = bench.bind(kernel, ready | steady_inputs(schedule))
            inputs = {name: bench.inputs[name] for name in kernel._unbound}
            time, ready = bench.microseconds(kernel), {*kernel._bound}
            times = kernel._code.runner.time_launches(inputs, kernel._bound, by_name(sizes))
        else:  # which needs only the names of what binding would make
            ready |= steady_inputs(schedule)
            ready |= {repack.buffer.name for repack in program.repacks if repack.source.name in ready}
        report = kernel._report(self.card, sizes, ready)
        return Study(
            kernel._variants, ready, report, make_profile(kernel._variants, sizes, ready, self.card, times), time
        )
