"""Layers of so few channels that one instruction takes several taps."""

from collections.abc import Sequence

from ....ir.hardware import BULK_ALIGNMENT, KB, VECTOR_BYTES, round_up
from ....ir.index import Var
from ....ir.tensor_cores import DEPTH_BYTES, GROUP
from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import ceil_div, even_part, fresh
from .layer import SPARE_BYTES, TEAM, Layer
from .resident import TEAMS, resident_stages


def runs_schedule(layer: Layer, choices: Choices) -> Schedule:
    product, goal = layer.product, layer.goal
    lines, run, pitch = _runs(layer)
    steps = goal.points(lines) * pitch

    filters = even_part(layer.filters, 128, GROUP)
    tile = layer.patch(TEAM * choices.pick("patches", 1 if filters > 32 else 2, (1, 2, 4)))
    step_bytes = DEPTH_BYTES if goal.arch.has_wgmma else layer.row_bytes(layer.depth)
    room = goal.arch.shared_bytes - SPARE_BYTES - ceil_div(steps, layer.depth) * filters * step_bytes
    buffers = room // (box := round_up(layer.box(tile) * layer.channels * layer.size, BULK_ALIGNMENT))
    if filters < layer.filters or not layer.one_set_of_filters or buffers < 3:
        return _by_lines(layer, lines, run, filters, choices)

    teams = choices.pick("teams", min(4, buffers), TEAMS)
    schedule, term = as_one_run(layer, layer.tiled(tile, filters).persist(teams=teams))
    schedule = schedule.tensorize(layer.names(tile), product.filters.name, term)
    depth = choices.pick("depth", 2 if buffers * 3 // 4 >= 2 * teams and box < 8 * KB else 1, (1, 2, 3))
    return resident_stages(layer, schedule, "turn", depth, "bulk")


def _runs(layer: Layer) -> tuple[list[Var], list[Var], int]:
    """The loops that count lines, those whose steps lie side by side in memory, and the pitch of such runs."""
    product = layer.product
    loops = product.in_memory(product.taps + product.channels)
    cut = max(len(loops) - 1 - product.channels_last, 0)
    run = layer.goal.points(loops[cut:])
    # Whole vectors keep the addresses simple.
    return loops[:cut], loops[cut:], round_up(run, VECTOR_BYTES // layer.size) if cut else run


def as_one_run(layer: Layer, schedule: Schedule) -> tuple[Schedule, str]:
    """Fuses all of the reduction into one loop, and names it."""
    lines, run, pitch = _runs(layer)
    schedule, names = _fused(layer, schedule, lines, run)
    if len(names) == 1:
        return schedule, names[0]
    return schedule.fuse(*names, into=(k := fresh("k", layer.product.definition)), pitch=pitch), k


def _by_lines(layer: Layer, lines: Sequence[Var], run: Sequence[Var], filters: int, choices: Choices) -> Schedule:
    """A schedule in which filters that shared memory cannot hold pass through it a line at a time."""
    if lines and layer.product.pixels[layer.plane[-1]].stride >= GROUP and layer.product.channels_last:
        return _by_patches(layer, lines, run, choices)
    tile = layer.patch(2 * TEAM)
    schedule, names = _fused(layer, layer.tiled(tile, filters), lines, run)
    schedule = schedule.tensorize(layer.names(tile), layer.product.filters.name, names[-1])
    line = names[0] if lines else None
    schedule = layer.packed(schedule.stage(layer.image, "shared", copy="bulk"))
    schedule = schedule.stage(layer.weights, "shared", at=line, copy="bulk")
    return schedule.pipeline(line, choices.pick("depth", 2, (3, 4))) if line else schedule


def _by_patches(layer: Layer, lines: Sequence[Var], run: Sequence[Var], choices: Choices) -> Schedule:
    """A schedule for windows that barely overlap: the line of each pixel is gathered, as a row of a matrix."""
    product, goal = layer.product, layer.goal
    teams = choices.pick(
        "teams",
        2 if product.blocks(layer.patch(TEAM) | {product.filters: 256}, goal) > goal.multiprocessors else 1,
        (1, 2),
    )
    tile = {layer.plane[-1]: (width := even_part(layer.width, teams * TEAM))}
    tile |= {y: even_part(goal.length(y), teams * TEAM // width) for y in layer.plane[:-1]}
    counts = [even_part(layer.filters, most, GROUP) for most in (256, 128, 64, 32)]
    enough = (n for n in counts if product.blocks(tile | {product.filters: n}, goal) >= goal.multiprocessors)
    filters = choices.pick("filters", next(enough, counts[-1]), counts)
    schedule, (line, term) = _fused(layer, layer.tiled(tile, filters), lines, run)
    pixels = layer.names(tile)
    schedule = schedule.tensorize(pixels, product.filters.name, term, pitch=None if isinstance(pixels, str) else width)
    name = pixels if isinstance(pixels, str) else "_".join(pixels)
    schedule = layer.packed(schedule.threads(f"{name}_part")).stage(layer.weights, "shared", at=line, copy="bulk")
    schedule = schedule.stage(layer.image, "shared", at=line, gather=[f"{name}_part", name, f"{term}_step", term])
    return layer.with_biases(schedule.pipeline(line, choices.pick("depth", 4, (3, 6))))


def _fused(layer: Layer, schedule: Schedule, lines: Sequence[Var], run: Sequence[Var]) -> tuple[Schedule, list[str]]:
    """The schedule with one loop for each of the two that has any."""
    names = []
    for loops, name in ((lines, "line"), (run, "run")):
        if len(loops) > 1:
            names.append(fresh(name, layer.product.definition))
            schedule = schedule.fuse(*(loop.name for loop in loops), into=names[-1])
        elif loops:
            names.append(loops[0].name)
    return schedule, names
