"""Stages with an element for each point of some loops, and no box: the operands of an implicit matrix product."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ...errors import listing
from ...ir.borders import unborder
from ...ir.bounds import Predicates, unproven
from ...ir.expr import Access, Const
from ...ir.index import Atom, Index, Name, Size, Var, index, map_operands
from ...ir.stmt import FULLY, Body, Copy, guarded, substitute
from ...ir.text import show_index, show_read
from ...lang.schedule.directives import StageDirective
from ..nests.nest import Nest
from ..nests.vectorize import vector_conditions
from ..variant import Variant, widths
from .copies import Mover, filled, widest_vector
from .derive import matrix_order
from .footprint import Reads
from .operands import Role


@dataclass(frozen=True)
class Gathered:
    """A stage that is laid out by loops.

    Element `counters` holds `read` if it is `live`, and zero otherwise. `elements` says where each reader finds it.
    """

    counters: tuple[Var, ...]
    read: Access
    live: Predicates
    elements: dict[Access, tuple[Index, ...]]
    zeroed: Predicates = ()  # `live`, as the readers spell it


def gather_reads(
    reads: Reads,
    nest: Nest,
    outer: Collection[Var],
    roles: Mapping[Access, Role],
    directive: StageDirective,
) -> list[Gathered]:
    """One stage for each distinct read. It has one element along a loop that the read does not depend on.

    With no `gather=`, the loops are those that the first read needs. With no `order=`, an operand's make a matrix.
    """
    first, role = reads[0][0], roles.get(reads[0][0])
    gathered = (
        _named(directive.gather, first, nest, directive) if directive.gather else _needed(first, role, nest, outer)
    )
    if role and directive.order is None and {role.row, role.term} <= set(gathered):
        gathered = matrix_order(gathered, role)
    else:
        role = None
    _check(gathered, nest, outer, directive)
    counters = {var: Var(var.name, var.extent) for var in gathered}
    # A loop is known to its reads by its own counter, by its value under `persist`, or as a vector and a lane.
    spellings = [(var, nest.loops.tiles.get(var, index(var))) for var in gathered]
    spellings += [(var, index(start) + lane) for var, start, lane in nest.lanes if var in counters]
    values: dict[Atom, Index] = {atom: index(counters[var]) for var, value in spellings if (atom := value.atom)}
    for var, start, lane in (parts for parts in nest.lanes if parts[0] in counters):
        values |= {start: index(counters[var]) // start.step * start.step, lane: index(counters[var]) % start.step}

    def put(value: Index) -> Index:
        return value.rebuild(lambda atom: values[atom] if atom in values else map_operands(atom, put))

    stages: dict[object, Gathered] = {}
    for read, facts in reads:
        source = replace(read, indices=tuple(map(put, read.indices)), direct=True)
        symbols = {symbol for position in source.indices for symbol in position.symbols}
        if strays := [s.name for s in symbols - {*outer, *counters.values()} if isinstance(s, Var)]:
            way_out = "add those loops to gather=, or make them stand still with at= or per="
            if directive.space == "global":
                way_out = f"gather= must list them all, and can list only the loops of {nest.loops.func} but turn"
            raise directive.error(f"{show_read(read)} also depends on {listing(sorted(strays))}; {way_out}")
        # An instruction reads whole matrices, even where a loop of one step has left the read's indices.
        whole = roles[read].loops if read in roles else set()
        used = {var: counter for var, counter in counters.items() if counter in symbols or var in whole}
        atoms = {*whole, *(atom for position in read.indices for atom in position.atoms())}
        found = {var: value for var, value in spellings if var in used and not atoms.isdisjoint(value.terms)}
        known = {*outer, *used.values()}
        tests = (test.map(put) for test in facts if test.relation != "==")
        live = tuple(t for t in tests if t.symbols & set(used.values()) and all(_known(s, known) for s in t.symbols))
        own = tuple(used.get(var) or Var(var.name, index(1)) for var in gathered)
        key = source.buffer, source.indices, source.border
        stage = stages.get(key) or Gathered(own, source, live, {})
        stage.elements[read] = tuple(found.get(var, index(0)) for var in gathered)
        live = tuple(test for test in stage.live if test in live)
        stages[key] = replace(stage, live=live, zeroed=tuple(test for test in facts if test.map(put) in live))
    return [_as_rows(stage) if role and gathered[-2] is not role.row else stage for stage in stages.values()]


def _as_rows(stage: Gathered) -> Gathered:
    """The gather with the last two axes made one, which can be padded or swizzled as a whole."""
    *others, step, term = stage.counters
    row = Var(term.name, step.extent * term.extent)
    parts = {step: index(row) // term.extent, term: index(row) % term.extent}
    read = replace(stage.read, indices=tuple(position.substitute(parts) for position in stage.read.indices))
    elements = {
        use: (*element[:-2], element[-2] * term.extent + element[-1]) for use, element in stage.elements.items()
    }
    return Gathered((*others, row), read, tuple(test.substitute(parts) for test in stage.live), elements, stage.zeroed)


def _known(symbol: Size | Var | Name, counters: Collection[Var]) -> bool:
    return isinstance(symbol, Size) or symbol in counters


def _needed(read: Access, role: Role | None, nest: Nest, outer: Collection[Var]) -> list[Var]:
    atoms = {atom for position in read.indices for atom in position.atoms()}
    atoms |= role.loops if role else set()
    atoms |= {var for var, start, lane in nest.lanes if start in atoms or lane in atoms}
    loops = nest.loops
    still = {*outer, *(loops.tiles if outer else loops.tile_number.symbols)}  # none do for a whole tensor
    moving = [var for var in (*loops.counters, *(loops.form.own if loops.form else ())) if var not in still]
    needed = [var for var in moving if not atoms.isdisjoint(loops.tiles.get(var, index(var)).terms)]
    if loops.form and not role:  # what is stored as vectors can be loaded so
        needed.sort(key=lambda var: any(var is vector for vector, _, _ in nest.lanes))
    return [*needed, role.row, role.term] if role else needed or moving[-1:]


def _named(names: Sequence[str], read: Access, nest: Nest, directive: StageDirective) -> list[Var]:
    order, form = directive.order, nest.loops.form
    if len(set(names)) < len(names):
        raise directive.error("a loop is named twice")
    if order is not None and len(order) != len(names):
        raise directive.error(f"order= has {len(order)} numbers, and gather= {len(names)} loops")
    stored = any(form and form.lane in position.symbols for position in read.indices)
    return [nest.loops.any_loop(names[n], directive, stored) for n in order or range(len(names))]


def _check(gathered: Sequence[Var], nest: Nest, outer: Collection[Var], directive: StageDirective) -> None:
    whole = directive.space == "global"
    for var in gathered:
        if var in outer or (var in nest.loops.tiles and not whole):
            raise directive.error(f"{var.name} stands still while this stage is in use; leave it out of gather=")
        if whole and nest.loops.picks_tile(var):
            tiles = listing(tile.name for tile in nest.loops.tiles)
            raise directive.error(f"{var.name} depends on the size of the chip; gather the tiles' own loops: {tiles}")
        if not (var.extent.fixed or (whole and all(isinstance(symbol, Size) for symbol in var.extent.symbols))):
            raise directive.error(
                f"{var.name} runs to {show_index(var.extent)}, known only at the call; split it, and gather the "
                "inner part"
            )


def gather_fill(stage: Gathered, mover: Mover, directive: StageDirective, zeros: bool) -> Body:
    """Dead elements get `zeros`, or are left unset."""
    *others, last = stage.counters
    plain, within = unborder(stage.read)
    exists = unproven(stage.live + stage.read.bounds)
    asked, most = directive.vector or 1, widest_vector(plain.buffer, directive)

    def widest(variant: Variant) -> int:
        rows = (last.extent.const, mover.target.fixed_shape[-1])
        fits = (width for width in widths(most) if all(row % width == 0 for row in rows))
        able = plain.buffer.space in ("global", "shared")
        return next((w for w in fits if able and variant.ask(vector_conditions(last, plain, exists + within, w))), 1)

    if widest(Variant(None)) < asked and not mover.arch.simd_bytes:
        raise directive.error(
            f"the elements of {last.name} do not make whole, aligned vectors of {asked} in {plain.buffer.name}; end "
            "gather= with the loop that runs along its rows, or leave out vector="
        )
    width = 1 if mover.arch.simd_bytes else widest(mover.variant)
    target = mover.target[stage.counters]
    body: Body = (Copy(target, plain, width, mover.asynchronous(plain.buffer, width)),)
    if stage.read.border and any(stage.read.border.fill.bits):
        body, within = guarded(within, body, filled(target, width, stage.read.border.fill)), ()
    dead = filled(target, width, Const.of(0, plain.dtype)) if zeros or stage.read.border else ()
    body = guarded(exists + within, body, dead)
    vectors = Var(last.name, last.extent, width)
    return mover.over([*others, vectors], substitute(body, {last: vectors}), FULLY)
