"""Finds the Funcs with no reduction that are better stored than inlined, which is lowering's default."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...analysis.work import instructions
from ...ir import expr as ir
from ...ir.borders import crosses_border
from ...ir.expr import Access, Buffer
from ...ir.index import Div, Index, Var
from ...ir.regions import varying
from ...lang.algorithm.pipeline import Definition, Pipeline, reads, tensor_reads
from ...lower.stages.fusion import passes_through
from .choices import Goal
from .patterns import patterns_of
from .products import find_pixel_sum, find_product

_CHEAP_INSTRUCTIONS = 100  # for an element, of a Func that may as well be computed at each read
_TABLE_USES, _TABLE_INSTRUCTIONS = 16, 8  # of an element, from which it is cheaper to look up
MANY_FILTERS = 8
ONCE = 1.2  # reads for each element
_MOST_USES = 64  # that are followed through an inlined Func


@dataclass(frozen=True)
class _Use:
    """A read in the nest of `host`, made for each point of `loops`. It has `modes` where a border may fold it."""

    host: Definition
    indices: tuple[Index, ...]
    modes: tuple[str | None, ...]
    loops: tuple[Var, ...]


def reused_funcs(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The Funcs with no reduction that inlining would compute over and over, however their reads are spelled."""
    uses: dict[Buffer, dict[_Use, None]] = defaultdict(dict)
    found, tables = [], {tensor for tensor in pipeline.inputs if not tensor.shape or tensor.name in pipeline.constants}
    for func, definition in pipeline.definitions.items():
        if all(read.buffer in tables for root in definition.exprs for read in tensor_reads(root)):
            tables.add(func)
    rounds = set(butterfly_rounds(pipeline))
    for func, definition in reversed(pipeline.definitions.items()):
        kept = bool(definition.reductions or definition.recurrence) or func in pipeline.outputs
        kept |= func in rounds
        if not kept and _is_shared(definition, list(uses[func]), func in tables, goal):
            found.append(func)
        elif not kept:
            for use in uses[func]:
                for read in definition.reads():
                    uses[read.buffer][_through(use, definition, read)] = None
            continue
        for n, root in enumerate(definition.exprs):
            loops = definition.axes + definition.reduced * (n < len(definition.reductions))
            for read in reads(root):
                uses[read.buffer][_Use(definition, read.indices, _crossed(read, definition), loops)] = None
    return found


def _crossed(read: Access, reader: Definition) -> tuple[str | None, ...]:
    """The read's modes, on the axes where it does not plainly stay inside."""
    inside = (
        at.atom in reader.axes and isinstance(at.atom, Var) and at.atom.extent == n
        for at, n in zip(read.indices, read.buffer.shape)
    )
    return tuple(None if plain else mode for mode, plain in zip(read.modes, inside))


def _through(use: _Use, definition: Definition, read: Access) -> _Use:
    """A read of an inlined Func, as its host makes it."""
    place, passed = dict(zip(definition.axes, use.indices)), dict[object, str | None](zip(definition.axes, use.modes))
    modes = tuple(mode or passed.get(at.atom) for at, mode in zip(read.indices, _crossed(read, definition)))
    return _Use(use.host, tuple(at.substitute(place) for at in read.indices), modes, use.loops)


def _is_shared(definition: Definition, uses: Sequence[_Use], tabled: bool, goal: Goal) -> bool:
    folds = {(axis, mode) for use in uses for axis, mode in zip(definition.axes, use.modes) if mode}
    if any(mode != "constant" and not passes_through(definition, axis, mode == "wrap") for axis, mode in folds):
        return True  # each read behind it would be a branch
    if (reuse := sum(goal.points(use.loops) for use in uses) / goal.points(definition.axes)) <= ONCE:
        return len(uses) > _MOST_USES
    own = [_Use(definition, read.indices, (), ()) for read in definition.reads()]
    tensors = {read.buffer for read in definition.reads() if len(read.indices) > 1 or len(definition.axes) == 1}
    repeated = reuse * sum(instructions(node, goal.arch) for node in ir.nodes(definition.result))
    cheap = repeated <= _CHEAP_INSTRUCTIONS and len(tensors) <= 1
    looked_up = any(at.has_data for use in uses for at in use.indices)
    if (tabled or looked_up) and reuse >= _TABLE_USES and repeated >= _TABLE_INSTRUCTIONS * reuse:
        return True
    if reuse >= _TABLE_USES and len(own) > 1 and any(_is_hindered(use, definition) for use in uses):
        return True
    if any(_is_window([use for use, read in zip(own, definition.reads()) if read.buffer is t]) for t in tensors):
        return True
    hosts = {use.host: [other for other in uses if other.host is use.host] for use in uses}
    if any(_is_window(each) for host, each in hosts.items() if not find_product(host)):
        return not cheap or any(mode == "constant" for _, mode in folds)
    return len(hosts) > 1 and len(tensors) > 1 and not any(host.reductions for host in hosts)


def _is_hindered(use: _Use, inlined: Definition) -> bool:
    """Whether reads that few points differ in would fill a product's registers, or break up a reduction's vectors."""
    summed = bool(use.host.reduced) and use.host.reduced[0] in use.loops
    return not {*use.host.tensors}.isdisjoint(inlined.tensors) if summed else bool(find_product(use.host))


def _is_window(uses: Sequence[_Use]) -> bool:
    """Whether neighbouring outputs read some of the same elements."""
    for positions in zip(*(use.indices for use in uses)):
        moving = {at for at in positions if varying(at, ())}
        shared = (len(set(varying(at, ()))) > 1 or any(isinstance(atom, Div) for atom in at.terms) for at in moving)
        if len({at.const for at in moving}) > 1 or any(shared):
            return True
    return False


def butterfly_rounds(pipeline: Pipeline) -> list[Buffer]:
    """The butterflies, and the Funcs that they read, which each of their outputs would otherwise compute."""
    found = [func for func, definition in pipeline.definitions.items() if definition.mixed]
    read = (each.buffer for func in found for each in pipeline.definitions[func].reads())
    return [func for func in (*found, *read) if func in pipeline.definitions and func not in pipeline.outputs]


def costly_factors(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The Funcs that a product would compute again for every filter, or that would cost it its tensor cores."""
    found = []
    for product in filter(None, (find_pixel_sum(d) or find_product(d) for d in pipeline.definitions.values())):
        for func in (product.image.tensor, product.weights.tensor):
            own = pipeline.definitions.get(func)
            pointwise = own and not (own.reductions or own.recurrence) and func not in pipeline.outputs
            # On a CPU, a stage of the array behind a view would leave the view's border to the inner loop.
            edged = (
                goal.arch.simd_bytes and func is product.image.tensor and any(map(crosses_border, product.image.reads))
            )
            plain = not edged and _is_view(func, pipeline)
            many = product.sums_pixels or product.length(product.filters, goal) >= MANY_FILTERS
            if pointwise and many and not plain:
                found.append(func)
    return found


def summands(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The Funcs that combine several stencils for a long reduction. Those can fuse into them, and not into that."""

    def is_stencil(tensor: Buffer) -> bool:
        own = pipeline.definitions.get(tensor)
        return bool(own and own.reductions and any(p.windows for p in patterns_of(own)) and not find_product(own))

    long = (d for d in pipeline.definitions.values() if goal.points(d.reduced) > goal.points(d.axes))
    terms = (pipeline.definitions.get(p.tensor) for d in long for p in patterns_of(d) if p.in_terms)
    pointwise = (d for d in terms if d and not (d.reductions or d.recurrence or d.buffer in pipeline.outputs))
    return [d.buffer for d in pointwise if sum(is_stencil(p.tensor) for p in patterns_of(d)) > 1]


def _is_view(func: Buffer, pipeline: Pipeline) -> bool:
    """Whether, inlined, it is a box of a stored array, at most cast to a type of 32 bits or more."""
    own = pipeline.definitions.get(func)
    if own is None or own.reductions or own.recurrence:
        return True
    value = own.result
    while isinstance(value, ir.Op) and value.name in ("cast", "tf32") and value.dtype.itemsize >= 4:
        (value,) = value.operands
    return isinstance(value, ir.Access) and all(p.dims for p in patterns_of(own)) and _is_view(value.buffer, pipeline)
