"""What `kernel.report` returns, and how it prints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from ..ir.text import show_shape
from .cards import Card
from .display import Printable, amount, paragraphs, share, table, text

if TYPE_CHECKING:
    from rich.console import RenderableType

Bound: TypeAlias = Literal["memory", "arithmetic"]
MEMORIES = ("global", "shared", "constant", "parameter")


@dataclass(frozen=True)
class Usage:
    """The registers of one thread, as ptxas counts them."""

    registers: int
    spilled_bytes: int


@dataclass(frozen=True)
class StageReport:
    """One buffer of a stage or of a fused Func."""

    tensor: str
    memory: str
    shape: tuple[int, ...]
    copies: int  # for a ring's steps, and for teams
    bytes: int  # of all its copies; of one thread's, in registers
    repeats: float  # elements filled in the whole call, over the elements of the tensor
    directive: str


@dataclass(frozen=True)
class AccessReport:
    """An interior block's loads or stores of one array. A request is one access by one warp."""

    array: str
    memory: str
    action: str
    requests: int
    transactions: int  # 32-byte sectors of global memory, or passes over the banks of shared memory
    fewest: int  # that could carry the same bytes


@dataclass(frozen=True, repr=False)
class LaunchReport(Printable):
    """What one CUDA kernel does."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    registers: int | None
    spilled_bytes: int | None
    occupancy: float
    occupancy_limit: str
    serial_steps: int
    idle_threads: float
    divergence: float
    interior_divergence: float
    executed_flops: int
    tensor_flops: int
    loaded: dict[str, int]
    stored: dict[str, int]
    block_loaded: dict[str, int]
    block_stored: dict[str, int]
    flops_per_loaded_byte: float
    flops_per_byte: float
    accesses: tuple[AccessReport, ...]
    uncached_bound: Bound
    uncached_microseconds: float
    exact: bool

    def __rich__(self) -> RenderableType:
        return paragraphs(self._sections())

    def _sections(self) -> Iterator[RenderableType]:
        registers = f"{self.registers} a thread, {self.spilled_bytes} bytes spilled"
        inside = f"{share(self.interior_divergence)} in an interior block"
        rows = {
            f"kernel {self.name}": f"{self.blocks:,} block{'s' * (self.blocks != 1)} of {self.threads} threads",
            "shared memory": f"{self.shared_bytes:,} bytes a block",
            "registers": "not known without NVRTC" if self.registers is None else registers,
            "occupancy": f"{share(self.occupancy)}, limited by {self.occupancy_limit}",
            "serial steps": f"{self.serial_steps:,} in the busiest thread",
            "idle threads": share(self.idle_threads),
            "divergent warps": f"{share(self.divergence)} of all, {inside}",
            "FLOP per byte": f"{amount(self.flops_per_loaded_byte)} loaded, {amount(self.flops_per_byte)} with stores",
        }
        if self.tensor_flops:
            rows["tensor cores"] = f"{self.tensor_flops:,} of the {self.executed_flops:,} FLOP that are done"
        yield table(None, rows.items(), words=2)
        counts = (self.block_loaded, self.block_stored, self.loaded, self.stored)
        header: tuple[str, ...] = ("bytes, with no caches", "a block loads", "stores", "all blocks load", "store")
        used = (memory for memory in MEMORIES if self.loaded[memory] or self.stored[memory])
        yield table(header, ([memory, *(amount(count[memory]) for count in counts)] for memory in used))
        header = ("in a block", "memory", "", "requests", "transactions", "fewest")
        lines = (
            [a.array, a.memory, a.action, *map(amount, (a.requests, a.transactions, a.fewest))] for a in self.accesses
        )
        yield table(header, lines, words=3)


@dataclass(frozen=True, repr=False)
class Report(LaunchReport):
    """What a call does at some sizes, derived from the lowered program.

    With several `launches`, counts add up and shares are of them all. What is said of one block, and the occupancy,
    is that of the launch which takes longest with no caches.
    """

    sizes: dict[str, int]
    card: Card
    multiply_adds: int
    flops: int
    recomputation: float
    ideal_bytes: int
    ideal_flops_per_byte: float
    peak_teraflops: float
    bound: Bound
    floor_microseconds: float
    stages: dict[str, StageReport]
    warnings: tuple[str, ...]
    launches: tuple[LaunchReport, ...]

    def _sections(self) -> Iterator[RenderableType]:
        sizes = "".join(f", {name} = {length}" for name, length in self.sizes.items())
        yield text(f"{self.name}{sizes}, on the {self.card.name}", "bold")
        rows = {
            "work": f"{self.multiply_adds:,} multiply-adds, of {self.flops:,} FLOP",
            "recomputation": f"{self.recomputation:.3f} times that work is done",
            "ideal": f"{self.ideal_bytes:,} bytes, {amount(self.ideal_flops_per_byte)} FLOP per byte",
            "floor": f"{amount(self.floor_microseconds)} microseconds, bound by {self.bound}",
            "with no caches": f"{amount(self.uncached_microseconds)} microseconds, bound by {self.uncached_bound}",
        }
        yield table(None, rows.items(), words=2)
        for launch in self.launches:
            yield from launch._sections()
        if self.stages:
            lines = (
                [name, s.memory, show_shape(s.shape), s.copies, amount(s.bytes), f"{s.repeats:.2f}"]
                for name, s in self.stages.items()
            )
            yield table(("stage", "memory", "shape", "copies", "bytes", "fills of an element"), lines, words=3)
        if not self.exact:
            yield text("Counts over all blocks are estimates, from a sample of the blocks or of a loop's steps.")
        yield from (text(f"warning: {warning}", "yellow") for warning in self.warnings)
