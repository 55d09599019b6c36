"""Gives up on the rare case in which a few threads do all the work, since with no GPU it takes minutes."""

import contextlib
import math
import time
from unittest import mock

from schedconv.ir import stmt as ir
from schedconv.runtime.simulator import host, machine

MOST_SWITCHES = 20_000_000  # from one thread to the next on the host


class TooSlow(BaseException):
    """Not an Exception, which a check would report as the kernel's fault."""


def too_slow():
    raise TooSlow


def meetings(body):
    """How often a thread waits for others. A loop whose length is known only at the call counts once."""

    def trips(stmt):
        fixed = isinstance(stmt, ir.For) and stmt.var.extent.fixed
        return math.ceil(stmt.var.extent.const / stmt.stride) if fixed else 1

    waits = ir.Barrier | ir.Shuffle | ir.Mma
    return sum(1 if isinstance(stmt, waits) else trips(stmt) * meetings(ir.inner(stmt)) for stmt in body)


@contextlib.contextmanager
def limited(most_statements, most_seconds=math.inf, give_up=too_slow):
    simulate, run, deadline = machine._Blocks.run, host.HostProgram.run, time.monotonic() + most_seconds

    def on_simulator(blocks, body, mask):
        blocks.statements = getattr(blocks, "statements", 0) + len(body)
        if blocks.statements > most_statements or time.monotonic() > deadline:
            give_up()
        simulate(blocks, body, mask)

    def on_host(built, arrays, sizes, ready):
        for launch in built._program.launches:
            if math.prod(machine.grid_of(launch, sizes)) * launch.threads * meetings(launch.body) > MOST_SWITCHES:
                give_up()
        run(built, arrays, sizes, ready)

    with mock.patch.object(machine._Blocks, "run", on_simulator), mock.patch.object(host.HostProgram, "run", on_host):
        yield
