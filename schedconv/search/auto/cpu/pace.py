"""What a core does in a cycle, and what its caches hold. The figures are those of the smaller among today's cores."""

import math

from ....ir import expr as ir
from ....ir.hardware import KB, Arch, Isa
from ....ir.ops import is_float, real_type
from ....lang.algorithm.pipeline import Definition

FIRST_CACHE, SECOND_CACHE, THIRD_CACHE = 32 * KB, 384 * KB, 4 * KB * KB  # what a task may count on
OPERATIONS = 2.2  # on vectors
LOAD, GATHERED_LANE, STORE = 0.6, 0.7, 1.0  # cycles
IN_FLIGHT = 8  # multiply-adds, which is how many accumulators keep the units busy
SECOND_BYTES, THIRD_BYTES, MEMORY_BYTES = 28, 10, 3.5  # a cycle, and the last while other cores are asking too
RUN = 150  # cycles until a new run of addresses is prefetched
TASK, KERNEL = 60, 1500  # cycles
_CORES = 16  # to plan for on any machine, since the order of a sum must not depend on that
_SHARED_FROM = 40_000  # cycles
_MANY_CORES = 0.4  # the weight of such a machine's time, beside one core's


def lanes_for(definition: Definition, arch: Arch) -> int:
    """The lanes of the Func's arithmetic."""
    terms = [ir.Op(each.op, (each.term,), each.term.dtype) for each in definition.reductions]
    nodes = [node for root in (*terms, *definition.exprs) for node in ir.nodes(root)]
    # An index from data that is the same in all lanes is worked out as a number.
    indices = (list(ir.nodes(at)) for node in nodes if isinstance(node, ir.Lookup) for at in node.at)
    last = set(
        definition.axes[-2:] if definition.axes and definition.axes[-1].extent.range[1] <= 4 else definition.axes[-1:]
    )
    steady = {
        n for own in indices if all(last.isdisjoint(at.symbols) for n in own for at in ir.own_indices(n)) for n in own
    }
    values = [real_type(node.dtype) for node in nodes if isinstance(node, ir.Op) and node not in steady]
    # Most sums of 64-bit integers are made in 32.
    sizes = (max(dtype.itemsize, 4) if is_float(dtype) else min(dtype.itemsize, 4) for dtype in values)
    return arch.simd_bytes // max(sizes, default=4)


def accumulators(definition: Definition, arch: Arch) -> int:
    """The vectors that each of the Func's reductions may hold. The other registers are for operands."""
    assert isinstance(arch, Isa)
    return max(arch.registers * 3 // 4 // max(len(definition.reductions), 1), 2)


def with_idle_cores(cycles: float, tasks: int, spare: float = 0, told: bool = True) -> float:
    """The cycles of one core, and a share of those that many would lose while the last tasks run.

    That is at least the `spare` part of a task on each, since cores differ in speed. Unless the sizes were `told`,
    the count of tasks is only a guess.
    """
    cores = min(max(cycles / _SHARED_FROM, 1), _CORES)
    idle = max((math.ceil(tasks / cores) * cores - tasks) * told, spare * (cores - 1))
    return cycles * (1 + _MANY_CORES * idle / tasks) + tasks * TASK + KERNEL
