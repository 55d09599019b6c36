"""Counts what the tasks of a CPU's kernel do, on the path that those away from any border take."""

from collections.abc import Iterator, Mapping

from ..ir.index import LaneCount, Name, Size, product
from ..ir.program import BLOCKS, TURNS, Launch
from ..ir.stmt import Body, For, Let, Nested, Rarely, Stmt, Store, find


def runs(launch: Launch, sizes: Mapping[Size, int], simd_bytes: int = 32) -> Iterator[tuple[Stmt, float, int]]:
    """Each statement with none in it, how often a whole call runs it, and the lanes of the loop that it is in."""
    values: dict[object, int] = dict(sizes.items())
    for let in (let for let in find(launch.body, Let) if let.symbol in (BLOCKS, TURNS)):
        values[let.symbol] = let.value.evaluate(dict.fromkeys(let.value.symbols, 0) | values)

    def is_edge(loop: For) -> bool:
        """Whether it takes the elements before or after a row's whole vectors."""
        return any(
            type(symbol) is Name and symbol not in values for symbol in loop.start.symbols | loop.var.extent.symbols
        )

    def visit(body: Body, times: float, lanes: int) -> Iterator[tuple[Stmt, float, int]]:
        for stmt in body:
            if isinstance(stmt, For) and not stmt.lane and is_edge(stmt):
                continue
            if isinstance(stmt, For):
                own = lanes
                if stmt.lane and isinstance(count := stmt.lane.extent.atom, LaneCount):
                    own = values[count] = int(min(count.range[1], simd_bytes // count.itemsize))
                extent = stmt.var.extent
                steps = -(
                    -(extent.evaluate(values) if values.keys() >= extent.symbols else extent.range[1])
                    // (own if stmt.lane else stmt.stride)
                )
                yield from visit(
                    stmt.body, times * max(steps, 0), 1 if isinstance(stmt.var.extent.atom, LaneCount) else own
                )
            elif not isinstance(stmt, Nested):
                yield stmt, times, lanes
            elif not isinstance(stmt, Rarely):
                yield from visit(stmt.body, times, lanes)

    return visit(launch.body, launch.grid[0].evaluate(sizes), 1)


def statements_run(launch: Launch, sizes: Mapping[Size, int]) -> float:
    """The statements that a whole call runs. It skips the part of a tile that lies past the output."""
    counts = list(runs(launch, sizes))
    stored = sum(
        n * lanes for stmt, n, lanes in counts if isinstance(stmt, Store) and stmt.target.buffer is launch.output
    )
    live: int = product(launch.output.shape).evaluate(sizes)
    return sum(times for _, times, _ in counts) * live / max(stored, live, 1)
