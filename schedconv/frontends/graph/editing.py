"""Changes some Funcs' parts of a schedule that covers many."""

from collections.abc import Callable

from ...errors import ScheduleError
from ...lang.schedule.directives import (
    ComputeAtDirective,
    Directive,
    InlineDirective,
    OnDirective,
    OverlapDirective,
    PlaceDirective,
    PlacementDirective,
    StageDirective,
)
from ...lang.schedule.schedule import Schedule
from ...runtime.code import Code
from ...runtime.kernel import Kernel
from ...search.auto import designer_for
from ...search.auto.choices import Goal

_OfAll = PlaceDirective | OverlapDirective  # whatever they are aimed at


def edited(kernel: Kernel, layer: str, own: Schedule) -> Kernel:
    """An unbound kernel whose schedule has `own` for this Func, and for any other that `own` aims at."""
    code, whole, first = kernel._code, kernel.schedule, kernel._pipeline.output.name

    def apart(funcs: set[str]) -> Schedule:
        designer = designer_for(code.pipeline, Goal(code.arch, code.card, code.sizes))
        return designer.design(refusals=dict.fromkeys(funcs, 1)).schedule

    schedule = _with_own_directives(whole, first, layer, _with_partners(whole, first, layer, own, apart))
    try:
        return Kernel(Code(code.pipeline, schedule, code.sizes, code.target, code.arch))
    except ScheduleError as error:
        if error._kernel is None or error._kernel in _aimed_at(own, first, layer):
            raise
        raise ScheduleError(
            f"{error}. The directives of {error._kernel} were made for the old schedule of {layer}; "
            f'replace them too, by going on with .on("{error._kernel}")'
        ) from None


def _aimed_at(own: Schedule, output: str, start: str) -> set[str]:
    return {start, *(aim for aim, _ in own._aims(output, start))}


def _with_partners(
    whole: Schedule, output: str, start: str, own: Schedule, apart: Callable[[set[str]], Schedule]
) -> Schedule:
    """`own`, with directives for each Func that shares its teams with an edited one. `apart` unfuses Funcs."""
    edited, partners, aims = _aimed_at(own, output, start), set(), [output]
    for aim, directive in whole._aims(output):
        aims += [aim] * (aim != aims[-1])
        if isinstance(directive, ComputeAtDirective) and directive.per == "team" and edited & {*aims[-2:]}:
            partners |= {*aims[-2:]} - edited
    unfused = list(apart(edited | partners)._aims(output)) if partners else []
    for func in sorted(partners):
        taken = (each for aim, each in unfused if aim == func and not isinstance(each, OnDirective | _OfAll))
        own = Schedule((*own.on(func)._directives, *taken))
    return own


def _with_own_directives(whole: Schedule, output: str, start: str, own: Schedule) -> Schedule:
    """The schedule with the user's directives in it.

    `own` begins with the Func `start`, and replaces the directives of each Func that it aims at.
    """
    edited = _aimed_at(own, output, start)
    places = {aim: d for aim, d in own._aims(output, start) if isinstance(d, PlacementDirective)}

    def stays(aim: str, directive: Directive) -> bool:
        emptied = isinstance(directive, StageDirective) and isinstance(places.get(directive.tensor), InlineDirective)
        return isinstance(directive, _OfAll) or not (aim in edited or emptied)

    kept = Schedule(tuple(directive for aim, directive in whole._aims(output) if stays(aim, directive)))
    # Otherwise a Func with no reduction would be inlined, and have no loops to direct.
    for func in sorted(edited - places.keys() - {start}):
        kept = kept.on(func).compute_root()
    kept = kept.on(start) if start in places else kept.on(start).compute_root()
    return Schedule(kept._directives + own._directives)
