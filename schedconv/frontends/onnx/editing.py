"""Changes some Funcs' parts of a schedule that covers many."""

from collections.abc import Iterator

from ...lang.schedule.directives import (
    Directive,
    InlineDirective,
    OnDirective,
    OverlapDirective,
    PlaceDirective,
    PlacementDirective,
    StageDirective,
)
from ...lang.schedule.schedule import Schedule


def _aims(schedule: Schedule, output: str, start: str) -> Iterator[tuple[str, Directive]]:
    aim = start
    for directive in schedule._directives:
        if isinstance(directive, OnDirective):
            aim = directive.func or output
        yield aim, directive


def aimed_at(own: Schedule, output: str, start: str) -> set[str]:
    return {start, *(aim for aim, _ in _aims(own, output, start))}


def with_own_directives(whole: Schedule, output: str, start: str, own: Schedule) -> Schedule:
    """The schedule with the user's directives in it.

    `own` begins with the Func `start`, and replaces the directives of each Func that it aims at.
    """
    edited = aimed_at(own, output, start)
    places = {aim: d for aim, d in _aims(own, output, start) if isinstance(d, PlacementDirective)}

    def stays(aim: str, directive: Directive) -> bool:
        emptied = isinstance(directive, StageDirective) and isinstance(places.get(directive.tensor), InlineDirective)
        return isinstance(directive, PlaceDirective | OverlapDirective) or not (aim in edited or emptied)

    kept = Schedule(tuple(directive for aim, directive in _aims(whole, output, output) if stays(aim, directive)))
    # Otherwise a Func with no reduction would be inlined, and have no loops to direct.
    for func in sorted(edited - places.keys() - {start}):
        kept = kept.on(func).compute_root()
    kept = kept.on(start) if start in places else kept.on(start).compute_root()
    return Schedule(kept._directives + own._directives)
