"""Decides which Funcs keep a loop nest. The others are inlined or computed with their readers."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...analysis.work import instructions
from ...errors import ScheduleError
from ...ir import expr as ir
from ...ir.borders import crosses_border
from ...ir.expr import Access, Buffer
from ...ir.index import Div, Index, Var, index
from ...ir.regions import varying
from ...lang.algorithm.pipeline import Definition, Pipeline, reads, tensor_reads
from ...lang.schedule.schedule import Schedule
from ...lower.concatenations import parts_of
from ...lower.inline import inline_funcs
from ...lower.nests.mma import factors_of
from ...lower.plan import make_plan
from ...lower.siblings import join_outputs
from ...lower.stages.fusion import passes_through
from ...transforms.join import absorb
from ...transforms.scatter import scatterable
from .choices import Goal
from .patterns import Pattern, live, patterns_of
from .products import find_pixel_sum, find_product

FEW_CHANNELS = 4  # that a thread takes whole, as those of a colour image
_CHEAP_INSTRUCTIONS = 100  # for an element, of a Func that may as well be computed at each read
_TABLE_USES, _TABLE_INSTRUCTIONS = 16, 8  # of an element, from which it is cheaper to look up
SMALL_FUNC = 1 << 18  # elements, up to which a launch costs as much as a pointwise kernel's work
_MANY_FILTERS = 8
_ONCE = 1.2  # reads for each element
_MOST_USES = 64  # that are followed through an inlined Func


@dataclass(frozen=True, eq=False)
class Member:
    """A Func with a loop nest. Its definition holds the Funcs that are inlined in it, and its `guests`."""

    definition: Definition
    patterns: Sequence[Pattern]
    guests: tuple[Buffer, ...] = ()  # that are computed with it
    beside: tuple[Buffer, ...] = ()  # that are stored by its nest too, and are no outputs
    parts: tuple[Buffer, ...] = ()  # that it concatenates, and whose kernels make it

    @property
    def func(self) -> Buffer:
        return self.definition.buffer

    @cached_property
    def kind(self) -> str:
        """Says "recurrence", "rank", "scatter" or "concatenation", none of which shares a kernel; or nothing."""
        if self.parts:
            return "concatenation"
        definition = self.definition
        if definition.recurrence or (definition.ranks and definition.axes):
            return "recurrence" if definition.recurrence else "rank"
        return "scatter" if scatterable(definition) else ""

    def pattern_of(self, tensor: Buffer) -> Pattern | None:
        return next((pattern for pattern in self.patterns if pattern.tensor is tensor), None)

    def all_taps(self, goal: Goal) -> dict[Var, int]:
        return {tap: goal.length(tap) for tap in self.definition.reduced}


@dataclass(frozen=True)
class _Use:
    """A read in the nest of `host`, made for each point of `loops`. It has `modes` where a border may fold it."""

    host: Definition
    indices: tuple[Index, ...]
    modes: tuple[str | None, ...]
    loops: tuple[Var, ...]


def members_of(pipeline: Pipeline, goal: Goal, share: bool) -> list[Member]:
    """Producers first. Only with `share` is a Func kept for its readers' sake, or computed with one."""
    schedule = Schedule()
    shared = (*_worth_sharing(pipeline, goal), *_summands(pipeline, goal)) if share else ()
    factors = _factors(pipeline, goal)
    wholes = _concatenations(factors, pipeline) if share and not goal.arch.simd_bytes else {}
    parts = [part for each in wholes.values() for part in each]
    for func in dict.fromkeys(
        (*shared, *factors, *wholes, *parts, *_rounds(pipeline), *_outputs_apart(pipeline, goal))
    ):
        schedule = schedule.on(func.name).compute_root()
    while True:
        plan = make_plan(pipeline, schedule, goal.arch)
        funcs = dict(join_outputs(plan, apart := inline_funcs(plan, {})))
        misfits = [func for nest in funcs.values() for func in _strangers(nest, apart, goal)]
        misfits += (func for nest in apart.values() for func in _hiding(nest, pipeline, goal) if func not in apart)
        if not misfits:
            break
        for func in dict.fromkeys(misfits):
            schedule = schedule.on(func.name).compute_root()
    guests = defaultdict[Buffer, list[Buffer]](list)
    readers: dict[Buffer, set[Buffer]] = defaultdict(set)
    for func in reversed(list(funcs)):
        if share and func not in pipeline.outputs and func not in parts and len(readers[func]) == 1:
            (host,) = readers[func]
            if joined := _joined(funcs[host], funcs[func], goal):
                funcs[host] = joined
                guests[host].append(funcs.pop(func).buffer)
                func = host
        for read in funcs[func].reads():
            readers[read.buffer].add(func)
    return [Member(d, patterns_of(d), tuple(guests[func]), (), wholes.get(func, ())) for func, d in funcs.items()]


def _concatenations(factors: Iterable[Buffer], pipeline: Pipeline) -> dict[Buffer, tuple[Buffer, ...]]:
    """The Funcs that would only be copies of others, each with those: factors, and what several read.

    A Func can lie in one.
    """
    readers = Counter(tensor for definition in pipeline.definitions.values() for tensor in definition.tensors)
    shared = (func for func in reversed(pipeline.definitions) if readers[func] > 1)
    found, taken, wholes = dict[Buffer, tuple[Buffer, ...]](), set[Buffer](), list(dict.fromkeys((*factors, *shared)))
    for whole in wholes:
        parts = parts_of(whole, pipeline)
        if (
            not isinstance(parts, str)
            and taken.isdisjoint(parts)
            and not any(scatterable(pipeline.definitions[p]) for p in parts)
        ):
            found[whole] = tuple(parts)
            taken.update(parts)
            wholes += [part for part in parts if part not in wholes]
    return found


def _strangers(nest: Definition, apart: Mapping[Buffer, Definition], goal: Goal) -> list[Buffer]:
    """The outputs that would share a large nest, and no array, with its first. They would only hold each other up."""
    if not (nest.siblings and nest.reductions) or not goal.knows(*nest.axes) or goal.points(nest.axes) <= SMALL_FUNC:
        return []
    first, *left = ({func, *(t for t in apart[func].tensors if len(t.shape) > 1)} for func in nest.outputs)
    for arrays in left * len(left):
        first |= arrays if first & arrays else set()
    return [func for func in nest.outputs if func not in first]


def _hiding(nest: Definition, pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The factors of a product for tensor cores that, once inlined, are no plain reads: a crop behind a border.

    So is an image whose rows have become its columns, under a window.
    """
    found = []
    with contextlib.suppress(ScheduleError):
        before = factors_of(pipeline.definitions[nest.buffer], goal.arch)
        written = [each.value.buffer for each in before if isinstance(each.value, Access)]
        found = [func for func in written if func in pipeline.definitions and len(written) == 2]
        product = find_product(nest)
        places = (
            [product.image.dims.index(dim) for dim in product.pixels.values()]
            if product and product.taps and product.image.dims
            else []
        )
        turned = product and not product.sums_pixels and places != sorted(places)
        if not turned and all(isinstance(each.value, Access) for each in factors_of(nest, goal.arch)):
            return []
    return found


def _rounds(pipeline: Pipeline) -> list[Buffer]:
    """The butterflies, and the Funcs that they read, which each of their outputs would otherwise compute."""
    found = [func for func, definition in pipeline.definitions.items() if definition.mixed]
    read = (each.buffer for func in found for each in pipeline.definitions[func].reads())
    return [func for func in (*found, *read) if func in pipeline.definitions and func not in pipeline.outputs]


def _joined(host: Definition, guest: Definition, goal: Goal) -> Definition | None:
    """The two in one nest, if that repeats no work and leaves a product or a scatter as it was."""
    if ways := [each.recurrence for each in (host, guest) if each.recurrence]:
        # A running sum can be cut into pieces only while it is alone.
        return None if len(ways) > 1 and all(each.running for each in ways) else absorb(host, guest)
    if not guest.reductions:
        return None
    places = {read.indices for read in host.reads() if read.buffer is guest.buffer}
    moving = {var for indices in places for position in indices for var in varying(position, ())}
    # A thread takes a few channels together, and then shares what they have in common.
    axes = (axis for axis in host.axes if axis in moving or axis.extent.range[1] > FEW_CHANNELS)
    if len(places) > 1 or goal.points(axes) > _ONCE * goal.points(guest.axes):
        return None
    if not (joined := absorb(host, guest)) or len(scatterable(joined)) < max(map(len, map(scatterable, (host, guest)))):
        return None
    if find_product(host) or find_product(guest):
        alike = [at for at in places.pop() if not at.fixed] == list(map(index, live(host.axes)))
        return joined if alike and not host.reductions and find_product(joined) else None
    return joined


def _worth_sharing(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The Funcs with no reduction that inlining would compute over and over, however their reads are spelled."""
    uses: dict[Buffer, dict[_Use, None]] = defaultdict(dict)
    found, tables = [], {tensor for tensor in pipeline.inputs if not tensor.shape or tensor.name in pipeline.constants}
    for func, definition in pipeline.definitions.items():
        tables |= (
            {func} if all(read.buffer in tables for root in definition.exprs for read in tensor_reads(root)) else set()
        )
    rounds = set(_rounds(pipeline))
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
    if (reuse := sum(goal.points(use.loops) for use in uses) / goal.points(definition.axes)) <= _ONCE:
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


def _outputs_apart(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The outputs that must join no earlier one. With a second reduction in its nest, a layer would be no product."""
    reducing = [output for output in pipeline.outputs if pipeline.definitions[output].reductions]
    products = {output: find_product(pipeline.definitions[output]) for output in reducing}
    shapes = {output.shape for output, p in products.items() if p and p.length(p.filters, goal) >= _MANY_FILTERS}
    shapes |= {output.shape for output in reducing if find_pixel_sum(pipeline.definitions[output])}
    scattered = {output: scatterable(pipeline.definitions[output]) for output in reducing}
    shapes |= {a.shape for a in reducing for b in reducing if a.shape == b.shape and scattered[a] != scattered[b]}
    return [output for output in reducing if output.shape in shapes][1:]


def _factors(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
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
            many = product.sums_pixels or product.length(product.filters, goal) >= _MANY_FILTERS
            if pointwise and many and not plain:
                found.append(func)
    return found


def _summands(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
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
