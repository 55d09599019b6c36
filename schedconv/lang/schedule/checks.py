"""Checks what can be checked of a directive with no algorithm at hand. Until then its fields may hold anything."""

from typing import assert_never

from ...errors import listing
from ...ir.tensor_cores import GROUP, MOST_COLUMNS, ROWS
from . import directives as d

_LARGEST = 2**31 - 1
_STAGE_OPTIONS = {
    "registers": ("at", "gather", "vector", "keep"),
    "global": ("gather", "pad", "order"),
}


def check_directive(directive: d.Directive) -> None:
    match directive:
        case d.SizesDirective(sizes=()) | d.VariadicDirective(loops=()):
            raise directive.error("name at least one loop")
        case d.SizesDirective():
            _check_counts(directive, *(size for _, size in directive.sizes))
        case d.OnDirective() | d.ReorderDirective() | d.BlocksDirective() | d.ThreadsDirective():
            _check_names(directive, *directive.arguments)
        case d.MmaDirective() | d.VectorizeDirective() | d.CacheHaloDirective():
            _check_names(directive, *directive.arguments)
        case d.SplitDirective():
            _check_names(directive, directive.loop)
            _check_counts(directive, directive.size)
            _check_names(directive, *_given(directive.outer, directive.inner))
        case d.FuseDirective():
            _check_names(directive, *directive.loops, *_given(directive.into))
            _check_counts(directive, *_given(directive.pitch))
            _check_into(directive)
        case d.SlideDirective():
            _check_names(directive, directive.output, directive.tap, *_given(directive.into))
            _check_into(directive)
        case d.UnrollDirective():
            _check_names(directive, *directive.loops)
            _check_counts(directive, *_given(directive.by))
        case d.ScatterDirective():
            _check_names(directive, *directive.loops, *_given(directive.bins))
            _check_choice(directive, "bins=", directive.bins, ("registers", "shared", "global"))
            if directive.atomic is not None and directive.atomic is not True:
                raise directive.error("atomic= takes True or False")
        case d.PersistDirective():
            _check_counts(directive, *_given(directive.teams))
        case d.PipelineDirective():
            _check_names(directive, directive.loop)
            _check_counts(directive, directive.depth)
        case d.TensorizeDirective():
            _check_tensorize(directive)
        case d.PlaceDirective():
            _check_names(directive, directive.tensor, directive.space)
            _check_choice(directive, "the memory", directive.space, ("constant", "parameter"))
        case d.StageDirective():
            _check_layout(directive)
            _check_stage(directive)
            _check_keep(directive)
        case d.ComputeAtDirective():
            _check_names(directive, directive.space, *_given(directive.at, directive.per))
            _check_choice(directive, "the memory", directive.space, ("shared", "registers"))
            if directive.space == "registers" and directive.per:
                raise directive.error('per= is for "shared": registers always belong to one thread')
            _check_keep(directive)
            _check_in_place(directive)
            if directive.in_place and (directive.space != "shared" or directive.per or directive.keep):
                raise directive.error('in_place= is for a whole block\'s "shared" memory, with no per= or keep=')
        case d.ComputeWithDirective():
            _check_names(directive, *directive.arguments)
        case d.ComputeRootDirective():
            _check_in_place(directive)
        case d.InlineDirective() | d.OverlapDirective():
            pass
        case _:
            assert_never(directive)


def _given(*options: object) -> list[object]:
    return [option for option in options if option is not None]


def _check_names(directive: d.Directive, *values: object) -> None:
    for value in values:
        if not (isinstance(value, str) and value):
            raise directive.error(f"expected an axis, a tensor or a name, not {value!r}")


def _check_counts(directive: d.Directive, *values: object) -> None:
    for value in values:
        if type(value) is not int or value < 1:
            raise directive.error(f"expected a whole number, 1 or more, not {value!r}")
        if value > _LARGEST:
            raise directive.error(f"a number in a schedule may be {_LARGEST:,} at most")


def _check_choice(directive: d.Directive, what: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise directive.error(f"{what} must be one of {listing(map(repr, choices))}")


def _check_into(directive: d.FuseDirective | d.SlideDirective) -> None:
    if directive.into is None:
        raise directive.error('name the new loop with into="name"')


def _check_tensorize(directive: d.TensorizeDirective) -> None:
    rows, columns = directive.rows, directive.columns
    for side in (directive.m, directive.n, directive.k):
        _check_names(directive, *(side if isinstance(side, tuple) and side else [side]))
    _check_counts(directive, *_given(directive.pitch, rows, columns))
    if rows not in (None, *ROWS):
        raise directive.error(f"rows= must be {ROWS[0]}, for one warp, or {ROWS[1]}, for four")
    if columns and (columns % GROUP or columns > MOST_COLUMNS):
        raise directive.error(f"columns= must be a multiple of {GROUP}, up to {MOST_COLUMNS}")


def _check_in_place(directive: d.ComputeAtDirective | d.ComputeRootDirective) -> None:
    if directive.in_place is not None and directive.in_place is not True:
        raise directive.error("in_place= takes True or False")


def _check_keep(directive: d.BufferDirective) -> None:
    if directive.keep is None:
        return
    if directive.keep is not True:
        raise directive.error("keep= takes True or False")
    if directive.at is None:
        raise directive.error("keep= holds on to what the last step of a loop made; name that loop with at=")
    if isinstance(directive, d.StageDirective) and directive.gather:
        raise directive.error("a gathered stage has no box to keep a part of; leave out keep= or gather=")
    if isinstance(directive, d.StageDirective) and directive.copy == "bulk":
        raise directive.error('a bulk copy fills its whole buffer; use copy="async", or leave out keep=')


def _check_layout(stage: d.StageDirective) -> None:
    gather, pad, order = stage.gather, stage.pad, stage.order
    if gather is not None and not (isinstance(gather, tuple) and gather):
        raise stage.error('gather= takes a tuple of loops, such as ("ky", "kx")')
    if pad is not None and (type(pad) is not int or not 0 <= pad <= _LARGEST):
        raise stage.error(f"pad= takes a whole number of elements, 0 or more and {_LARGEST:,} at most, not {pad!r}")
    whole = isinstance(order, tuple) and all(type(axis) is int for axis in order)
    if order is not None and not (whole and sorted(order) == list(range(len(order)))):
        raise stage.error("order= lists the number of each axis once, outermost first, as in (1, 2, 0)")


def _check_stage(stage: d.StageDirective) -> None:
    _check_names(stage, stage.tensor, stage.space, *_given(stage.at, stage.per))
    _check_counts(stage, *_given(stage.vector))
    _check_names(stage, *_given(stage.copy, stage.block), *(stage.gather or ()))
    _check_choice(stage, "the memory", stage.space, ("shared", "registers", "global"))
    _check_choice(stage, "copy=", stage.copy, ("plain", "async", "bulk"))
    _check_choice(stage, "block=", stage.block, ("input", "output"))
    vector, space = stage.vector or 1, stage.space
    if vector & (vector - 1):
        raise stage.error("vector= must be a power of two, such as 1, 2 or 4")
    if space != "shared" and (strays := [f"{key}=" for key in stage.keywords if key not in _STAGE_OPTIONS[space]]):
        takes = listing(f"{key}=" for key in _STAGE_OPTIONS[space])
        raise stage.error(f'a stage in "{space}" takes {takes}, and not {listing(strays)}')
    if stage.block == "input" and vector > 1:
        raise stage.error('block="input" has a thread copy one element; leave out vector=')
