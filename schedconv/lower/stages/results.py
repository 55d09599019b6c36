"""Stages a Func's own results: threads store them in shared memory, and the box then goes out in whole rows."""

import math
from dataclasses import replace

from ...ir import hardware
from ...ir.bounds import Predicates, less, unproven
from ...ir.expr import Access, Buffer
from ...ir.index import Index, Var, index
from ...ir.regions import span, varying
from ...ir.stmt import (
    FULLY,
    Body,
    Copy,
    Event,
    ProxyFence,
    Section,
    StoreWait,
    Team,
    ThreadFor,
    guarded,
)
from ...ir.tensor_cores import SWIZZLES
from ...ir.text import axis_names, show_shape
from ...lang.schedule.directives import StageDirective
from ..nests.loops import Loops
from ..nests.nest import Outlet
from ..nests.vectorize import vector_conditions
from ..variant import Variant, widths
from .bulk import bulk_store
from .footprint import Box
from .sites import Context, Scope


def staged_results(loops: Loops, directive: StageDirective, variant: Variant) -> Outlet:
    func, threads = loops.definition.buffer, tuple(loop.var for loop in loops.thread_loops)
    _check(loops, directive)
    context = Context(func, (), threads)
    if directive.per not in (None, *context.per_choices()):
        raise directive.error(
            f"{func.name} has no thread loop {directive.per!r}; it has {', '.join(context.per_choices())}"
        )
    team = context.team_for(Scope("shared", directive.per))
    loops.sent_at = directive.at
    outer, tile = loops.around_results
    stored = [loop.var for loop in tile]
    if directive.at and (at := loops.find(directive.at, directive)) not in outer[-1:]:
        if at not in tile or at.vectorized:
            raise directive.error("results are stored after the reduction; leave out at=, or name an output loop in it")
        stored = stored[stored.index(at.var) + 1 :]
    moving = {*stored, *threads, *loops.in_instruction} - {*(team.vars if team else ())}
    place = [loops.values[axis] for axis in loops.definition.axes]
    still = set(loops.counters) - moving
    box, size = _own_box(loops, place, still, directive), func.dtype.itemsize

    banked = box.shape[1:] and not loops.arch.simd_bytes
    swizzle = next((n for n in reversed(SWIZZLES) if box.shape[-1] * size % n == 0 and banked), 0)
    box = replace(box, panel=swizzle // size if box.shape[-1] * size > swizzle else 0)
    buffer = Buffer(f"{func.name}_tile", func.dtype, tuple(map(index, box.padded)), "shared", swizzle)
    able = directive.copy == "bulk" and loops.arch.has_bulk_copy and swizzle
    bulk = bulk_store(buffer, func, box, variant) if able else None
    out = ThreadFor((), (bulk,), team=team) if bulk else _plain_store(func, buffer, box, variant, team, loops.arch)
    # A step past the end of its tile stores nothing, and its box is another's.
    out = replace(
        out, body=guarded(tuple(t for t in _own_tests(loops, place) if not varying(t.gaps[0], still)), out.body)
    )
    comment = f"Copy {show_shape(n for n in box.shape if n > 1) or 'the'} results out of shared memory."
    again = len(stored) < len(tile) or any(loop.extent != 1 for loop in outer)

    def around(stores: Body) -> Body:
        return (
            *(StoreWait(), Event("release", buffer, team)) * bool(bulk and again),
            Event("fill", buffer, team),
            *stores,
            Event("wait", buffer, team, (ProxyFence(),) * bool(bulk)),
            Section(comment, (out,)),
            *(Event("release", buffer, team),) * (not bulk),
        )

    element = buffer[box.placed([(at - base) // step for at, base, step in zip(place, box.base, box.steps)])]
    return Outlet(element, len(tile) - len(stored), around, (StoreWait(),) * bool(bulk))


def _check(loops: Loops, directive: StageDirective) -> None:
    func = loops.definition.buffer
    if directive.space != "shared" or loops.space != "global" or loops.definition.siblings or not func.shape:
        raise directive.error(
            'a Func\'s own results can be staged only in "shared", and only if it is an array that a kernel makes alone'
        )
    if loops.scatter:
        raise directive.error(f"the results of {func.name} are in its bins; leave out this or scatter")
    if strays := sorted(directive.keywords.keys() - {"at", "per", "copy"}):
        raise directive.error(f"a stage of results takes at=, per= and copy=; leave out {strays[0]}=")


def _own_tests(loops: Loops, place: list[Index]) -> Predicates:
    """Those that a live output passes, besides being inside the array."""
    ends = [less(position, extent) for position, extent in zip(place, loops.definition.buffer.shape)]
    tests = (test for test in loops.tests[False] if all(test.gaps != end.gaps for end in ends))
    return unproven(tests, ends)


def _own_box(loops: Loops, place: list[Index], still: set[Var], directive: StageDirective) -> Box:
    """The box of the results. No other block or step may have any inside it, or it would overwrite those."""
    tests, func = tuple(loops.tests[False]), loops.definition.buffer
    steps = (*(_step(position, still) for position in place[:-1]), 1)
    spans = [span(position // step, still, tests) for position, step in zip(place, steps)]
    mixed = any(varying(index(a), still) and index(a).symbols & still for position in place for a in position.terms)
    holes = any(test.symbols & still and varying(test.gaps[0], still) for test in _own_tests(loops, place))
    if mixed or holes or any(math.isinf(high) or 0 < anchor.stride <= high - low for anchor, low, high in spans):
        raise directive.error(
            f"these results fill no box of {func.name} by themselves; give it a tile, and with teams add per="
        )
    shape = tuple(max(int(high - low) + 1, 1) for _, low, high in spans)
    corners = zip(spans, place, steps)
    return Box(tuple((anchor + int(low)) * step + at % step for (anchor, low, _), at, step in corners), shape, steps)


def _step(position: Index, still: set[Var]) -> int:
    """The distance between the results along an axis. The elements between are those of other phases."""
    return math.gcd(*(factor for atom, factor in position.terms.items() if varying(index(atom), still))) or 1


def _plain_store(
    func: Buffer, buffer: Buffer, box: Box, variant: Variant, team: Team | None, arch: hardware.Arch
) -> ThreadFor:
    def copy(width: int) -> tuple[list[Var], Access, Predicates]:
        steps = [*(1 for _ in box.shape[1:]), width]
        counters = list(map(Var, axis_names(len(steps), ()), map(index, box.shape), steps))
        target = func[box.coordinates(list(map(index, counters)))]
        return counters, target, unproven(target.bounds)

    counters, target, exists = copy(1)
    fits = (w for w in widths(arch.copy_bytes // func.dtype.itemsize) if box.shape[-1] % w == 0)
    width = next((w for w in fits if variant.ask(vector_conditions(counters[-1], target, exists, w))), 1)
    counters, target, exists = copy(width)
    body = guarded(exists, (Copy(target, buffer[box.placed(list(map(index, counters)))], width),))
    return ThreadFor(tuple(counters), body, False, FULLY, team)
