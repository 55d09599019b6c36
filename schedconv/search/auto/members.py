"""Decides which Funcs keep a loop nest. The others are inlined or computed with their readers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...errors import ScheduleError
from ...ir.expr import Access, Buffer
from ...ir.hardware import Arch
from ...ir.index import Var, index
from ...ir.regions import varying
from ...lang.algorithm.pipeline import Definition, Pipeline
from ...lang.schedule.schedule import Schedule
from ...lower.concatenations import parts_of
from ...lower.inline import inline_funcs
from ...lower.nests.mma import factors_of
from ...lower.plan import make_plan
from ...lower.siblings import join_outputs
from ...transforms.join import absorb
from ...transforms.scatter import scatterable
from .choices import Goal
from .fitting import joined
from .patterns import Pattern, live, patterns_of
from .products import find_pixel_sum, find_product
from .sharing import MANY_FILTERS, ONCE, butterfly_rounds, costly_factors, reused_funcs, summands

FEW_CHANNELS = 4  # that a thread takes whole, as those of a colour image
SMALL_FUNC = 1 << 18  # elements, up to which a launch costs as much as a pointwise kernel's work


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


def members_of(pipeline: Pipeline, goal: Goal, share: bool) -> list[Member]:
    """The Funcs that keep a nest, producers first. Only with `share` is one kept for its readers, or joined to one."""
    shared = (*reused_funcs(pipeline, goal), *summands(pipeline, goal)) if share else ()
    factors = costly_factors(pipeline, goal)
    wholes = _concatenations(factors, pipeline) if share and not goal.arch.simd_bytes else {}
    parts = [part for each in wholes.values() for part in each]
    funcs = _nests(pipeline, [*shared, *factors, *wholes, *parts, *butterfly_rounds(pipeline)], goal)
    guests = defaultdict[Buffer, list[Buffer]](list)
    readers: dict[Buffer, set[Buffer]] = defaultdict(set)
    for func in reversed(list(funcs)):
        if share and func not in pipeline.outputs and func not in parts and len(readers[func]) == 1:
            (host,) = readers[func]
            if both := _absorbed(funcs[host], funcs[func], goal):
                funcs[host] = both
                guests[host].append(funcs.pop(func).buffer)
                func = host
        for read in funcs[func].reads():
            readers[read.buffer].add(func)
    return [Member(d, patterns_of(d), tuple(guests[func]), (), wholes.get(func, ())) for func, d in funcs.items()]


def _nests(pipeline: Pipeline, roots: Iterable[Buffer], goal: Goal) -> dict[Buffer, Definition]:
    """The nests that lowering makes if the `roots` have kernels, and so does any Func that would spoil another's."""
    apart = dict.fromkeys([*roots, *_rival_outputs(pipeline, goal)])
    while True:
        schedule = joined(*(Schedule().on(func.name).compute_root() for func in apart))
        plan = make_plan(pipeline, schedule, goal.arch)
        nests = dict(join_outputs(plan, alone := inline_funcs(plan, {})))
        misfits = [func for nest in nests.values() for func in _unrelated_outputs(nest, alone, goal)]
        misfits += (f for nest in alone.values() for f in _spoilt_factors(nest, pipeline, goal.arch) if f not in alone)
        if not misfits:
            return nests
        apart |= dict.fromkeys(misfits)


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


def _unrelated_outputs(nest: Definition, apart: Mapping[Buffer, Definition], goal: Goal) -> list[Buffer]:
    """The outputs that would share a large nest, and no array, with its first. They would only hold each other up."""
    if not (nest.siblings and nest.reductions) or not goal.knows(*nest.axes) or goal.points(nest.axes) <= SMALL_FUNC:
        return []
    first, *left = ({func, *(t for t in apart[func].tensors if len(t.shape) > 1)} for func in nest.outputs)
    for arrays in left * len(left):
        first |= arrays if first & arrays else set()
    return [func for func in nest.outputs if func not in first]


def _rival_outputs(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The outputs that must join no earlier one. With a second reduction in its nest, a layer would be no product."""
    reducing = [output for output in pipeline.outputs if pipeline.definitions[output].reductions]
    products = {output: find_product(pipeline.definitions[output]) for output in reducing}
    shapes = {output.shape for output, p in products.items() if p and p.length(p.filters, goal) >= MANY_FILTERS}
    shapes |= {output.shape for output in reducing if find_pixel_sum(pipeline.definitions[output])}
    scattered = {output: scatterable(pipeline.definitions[output]) for output in reducing}
    shapes |= {a.shape for a in reducing for b in reducing if a.shape == b.shape and scattered[a] != scattered[b]}
    return [output for output in reducing if output.shape in shapes][1:]


def _spoilt_factors(nest: Definition, pipeline: Pipeline, arch: Arch) -> list[Buffer]:
    """The Funcs that tensor cores could read as they are written, but not once they are inlined in this nest.

    Such are a crop behind a border, and an image whose rows have become its columns, under a window.
    """
    if not (written := _plain_factors(pipeline.definitions[nest.buffer], arch)):
        return []
    product = find_product(nest)
    dims = product.image.dims if product and product.taps and not product.sums_pixels else None
    places = [dims.index(dim) for dim in product.pixels.values()] if product and dims else []
    if places == sorted(places) and _plain_factors(nest, arch):
        return []
    return [func for func in written if func in pipeline.definitions]


def _plain_factors(definition: Definition, arch: Arch) -> list[Buffer]:
    """The two tensors of a product for tensor cores, if both are only read."""
    try:
        values = [factor.value for factor in factors_of(definition, arch)]
    except ScheduleError:
        return []
    found = [value.buffer for value in values if isinstance(value, Access)]
    return found if len(found) == len(values) else []


def _absorbed(host: Definition, guest: Definition, goal: Goal) -> Definition | None:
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
    if len(places) > 1 or goal.points(axes) > ONCE * goal.points(guest.axes):
        return None
    if not (both := absorb(host, guest)) or len(scatterable(both)) < max(map(len, map(scatterable, (host, guest)))):
        return None
    if find_product(host) or find_product(guest):
        alike = [at for at in places.pop() if not at.fixed] == list(map(index, live(host.axes)))
        return both if alike and not host.reductions and find_product(both) else None
    return both
