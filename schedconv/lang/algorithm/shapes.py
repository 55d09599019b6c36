"""Finds the sizes of a call, and checks that every read stays inside its array."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ...errors import AlgorithmError, ArgumentError, listing
from ...ir.expr import Access, Buffer
from ...ir.index import Div, Index, Mod, Size, Var, index
from ...ir.text import show_expr, show_index, show_indices
from .lookups import LONGEST
from .pipeline import Definition, Pipeline, reads

_MOST_POINTS = 1 << 24  # tried one by one when ranges cannot decide


def shape_of(buffer: Buffer, sizes: Mapping[Size, int]) -> tuple[int, ...]:
    return tuple(extent.evaluate(sizes) for extent in buffer.shape)


def elements_of(buffer: Buffer, sizes: Mapping[Size, int]) -> int:
    return math.prod(shape_of(buffer, sizes))


def by_name(sizes: Mapping[Size, int]) -> dict[str, int]:
    """The sizes by their names, as `sizes=` takes them."""
    return {size.name: length for size, length in sizes.items()}


def find_sizes(pipeline: Pipeline, shapes: Mapping[str, tuple[int, ...]], given: object) -> dict[Size, int]:
    """The sizes of a call with arrays of these shapes, once all that depends on them is checked."""
    sizes = given_sizes(pipeline, given)
    origins = dict.fromkeys(sizes, "sizes=")
    for buffer in pipeline.inputs:
        check_fixed_shape(buffer, shapes[buffer.name])
        for extent, length in zip(buffer.shape, shapes[buffer.name]):
            if isinstance(size := extent.atom, Size) and size not in sizes:
                sizes[size], origins[size] = length, buffer.name
    if missing := [size.name for size in pipeline.sizes if size not in sizes]:
        example = ", ".join(f"{name!r}: ..." for name in missing)
        raise ArgumentError(f"no input has a dimension that is exactly {listing(missing)}; pass sizes={{{example}}}")
    known = listing(f"{size.name} = {value} (from {origins[size]})" for size, value in sizes.items())
    for buffer in pipeline.inputs:
        if shapes[buffer.name] != shape_of(buffer, sizes):
            raise ArgumentError(
                f"{buffer.name} has shape {shapes[buffer.name]}, but is declared ({show_indices(buffer.shape)}), "
                f"which is {shape_of(buffer, sizes)} with {known}"
            )
    for definition in pipeline.definitions.values():
        if fault := next(_faults(definition, sizes), None):
            raise ArgumentError(f"with {known}, {fault}")
    return sizes


def bound_sizes(pipeline: Pipeline, shapes: Mapping[str, tuple[int, ...]]) -> dict[Size, int]:
    """The sizes that some of the inputs tell."""
    sizes: dict[Size, tuple[int, str]] = {}
    for buffer in (buffer for buffer in pipeline.inputs if buffer.name in shapes):
        check_fixed_shape(buffer, shapes[buffer.name])
        for extent, length in zip(buffer.shape, shapes[buffer.name]):
            if isinstance(size := extent.atom, Size) and sizes.setdefault(size, (length, buffer.name))[0] != length:
                earlier, origin = sizes[size]
                raise ArgumentError(f"{size.name} is {earlier} in {origin}, but {length} in {buffer.name}")
    return {size: length for size, (length, _) in sizes.items()}


def declared_shapes(pipeline: Pipeline, sizes: Mapping[Size, int]) -> dict[str, tuple[int, ...]]:
    """The inputs' shapes, where sizes are given and arrays are not."""
    if missing := [size.name for size in pipeline.sizes if size not in sizes]:
        example = ", ".join(f"{name}=1024" for name in missing)
        raise ArgumentError(f"missing size {listing(missing)}; give each by name, as in {example}")
    shapes = {buffer.name: shape_of(buffer, sizes) for buffer in pipeline.inputs}
    for name, shape in shapes.items():
        if min(shape, default=0) < 0:
            raise ArgumentError(f"{name} would have shape {shape} at these sizes; use larger ones")
    return shapes


def told_sizes(pipeline: Pipeline, shapes: Mapping[str, tuple[int, ...]], *given: object) -> dict[Size, int]:
    """The sizes that some inputs' shapes and some dictionaries tell, checked as those of a call are."""
    known = bound_sizes(pipeline, shapes)
    for lengths in given:
        known |= given_sizes(pipeline, lengths)
    return find_sizes(pipeline, declared_shapes(pipeline, known) | dict(shapes), by_name(known))


def check_fixed_shape(buffer: Buffer, shape: tuple[int, ...]) -> None:
    """Checks as much of an input's shape as can be with no sizes known."""
    if len(shape) != len(buffer.shape) or any(e.fixed and e != n for e, n in zip(buffer.shape, shape)):
        raise ArgumentError(f"{buffer.name} has shape {shape}, but is declared ({show_indices(buffer.shape)})")


def given_sizes(pipeline: Pipeline, given: object) -> dict[Size, int]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ArgumentError(f"sizes= takes a dictionary such as {{'H': 480}}, not {given!r}")
    known = {size.name: size for size in pipeline.sizes}
    sizes = {}
    for key, value in given.items():
        name = key if isinstance(key, str) else repr(key)  # a size's repr is its name
        if name not in known:
            raise ArgumentError(f"unknown size {name!r}; the sizes of {pipeline.name} are {listing(known)}")
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
            raise ArgumentError(f"size {name} must be a whole number, 0 or more, not {value!r}")
        sizes[known[name]] = int(value)
    return sizes


def refuse_options(function: str, options: Mapping[str, object], pipeline: Pipeline) -> None:
    """Refuses the keywords that `function` does not take. Those that name sizes get their right spelling."""
    if lengths := {name: n for name, n in options.items() if Size(name) in pipeline.sizes}:
        raise ArgumentError(f"{function} takes sizes in one dictionary; write sizes={lengths!r}")
    if options:
        raise ArgumentError(f"{function} has no option {listing(options)}")


def check_reads(pipeline: Pipeline) -> None:
    """Refuses the reads that leave their arrays at any size."""
    for definition in pipeline.definitions.values():
        if fault := next(_faults(definition, {}), None):
            raise AlgorithmError(fault)


def divisors(definition: Definition) -> list[Index]:
    """The divisors in its reads' indices that only the call tells."""
    atoms = (atom for read in definition.reads() for position in read.indices for atom in position.atoms())
    return list({atom.divisor: None for atom in atoms if isinstance(atom, Div | Mod) and not atom.divisor.fixed})


def _faults(definition: Definition, sizes: Mapping[Size, int]) -> Iterator[str]:
    name = definition.buffer.name
    extents = {axis: axis.extent.substitute(sizes) for axis in definition.axes + definition.reduced}
    for axis, extent in extents.items():
        if extent.range[1] < 0:
            yield (
                f"axis {axis.name} of {name} has extent {show_index(axis.extent)} = {show_index(extent)}, "
                "which is negative; use a larger input, or a border"
            )
    if any(extents[axis] == 0 for axis in definition.axes):
        return
    for var in definition.looked_up:
        extents[var] = count = var.extent.substitute(sizes)
        if count.range[1] < 1 or count.range[0] > LONGEST:
            yield f"{name} takes {var.name} from data, among {show_index(count)} values; there may be 1 to {LONGEST:,}"
    for divisor in divisors(definition):
        if (value := divisor.substitute(sizes)).range[1] < 1:
            yield f"{name} divides an index by {show_index(divisor)}, which is {show_index(value)}; it must be positive"
    for place in (each.place.substitute(sizes) for each in definition.reductions if each.place):
        if place.range[1] < 0:
            yield f"{name} takes the rank at place {show_index(place)}, and places count from 0"
    no_terms = any(extents[axis] == 0 for axis in definition.reduced)
    for root in definition.exprs:
        for read in reads(root):
            made = root is definition.result or not no_terms
            yield from (f"{name} reads {show_expr(read)}, {why}" for why in _escapes(read, extents, sizes, made))


def _escapes(read: Access, extents: dict[Var, Index], sizes: Mapping[Size, int], made: bool) -> Iterator[str]:
    for d, (position, extent, mode) in enumerate(zip(read.indices, read.buffer.shape, read.modes)):
        extent = extent.substitute(sizes)
        if mode not in (None, "constant") and extent == 0:
            yield f"but dimension {d} is empty, so {mode!r} has nothing to repeat; use 'constant'"
        if mode is None and made and (reach := _outside(position.substitute(sizes), extents, extent)) is not None:
            yield (
                f"whose index {show_index(position)} reaches {show_index(reach)}, outside dimension {d} of length "
                f"{show_index(extent)}; read sc.border({read.buffer.name}, mode), or "
                + ("keep the data inside with sc.clamp" if position.has_data else "shrink the axes")
            )


def _outside(position: Index, extents: dict[Var, Index], length: Index) -> Index | None:
    """A value outside `length` that the index surely takes, if one can be found."""
    axes = [axis for axis in extents if axis in position.symbols]
    fixed = {axis: Var(axis.name, extents[axis]) for axis in axes}
    low, high = position.substitute(fixed).range
    if low >= 0 and high < length.range[0]:
        return None
    for sign in (-1, 1):
        corner = {axis: extents[axis] - 1 if position.terms.get(axis, 1) * sign > 0 else 0 for axis in axes}
        reach = position.substitute(corner)
        if reach.range[1] < 0 or (reach - length).range[0] >= 0:
            return reach
    linear = all(isinstance(atom, Var) for atom in position.terms)
    if linear or not (length.fixed and position.symbols <= set(axes) and all(extents[a].fixed for a in axes)):
        return None
    # With // and %, ranges can be too wide, and corners need not be extremes.
    counts = [extents[axis].const for axis in axes]
    if math.prod(counts) <= _MOST_POINTS:
        values = position.evaluate(dict(zip(axes, np.ix_(*map(np.arange, counts)))))
        low, high = np.min(values), np.max(values)
    return index(int(low)) if low < 0 else index(int(high)) if high >= length.const else None
