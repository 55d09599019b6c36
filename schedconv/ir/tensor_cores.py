"""The tensor-core instructions as a table, which lowering, the printer and the simulator all read.

Every instruction adds the product of an m x k matrix and the transpose of an n x k one to m x n accumulators. The maps
below take indices and NumPy arrays alike.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .expr import DType
from .hardware import round_up

ROWS = (16, 64)  # of one warp, and of four
WARPGROUP = 128  # the threads of those four
GROUP = 8  # rows that lie evenly spaced in memory, and the unit of n
MOST_COLUMNS = 256
DEPTH_BYTES = 32  # of k, whatever the type
RUN_BYTES = 16  # of k that four lanes hold between them, and that a swizzle moves as one
SWIZZLES = (32, 64, 128)  # the bytes of a row
TRANSPOSABLE_BYTES = 2  # of the elements that can be read with their rows side by side, and not their terms


@dataclass(frozen=True)
class OperandType:
    ptx: str
    bytes: int
    accumulator: str  # the type of the sums


# By the type's name. Only types of equal `bytes` and `accumulator` can meet, and floats only their own.
OPERAND_TYPES = {
    "float16": OperandType("f16", 2, "float32"),
    "bfloat16": OperandType("bf16", 2, "float32"),
    "tf32": OperandType("tf32", 4, "float32"),
    "int8": OperandType("s8", 1, "int32"),
    "uint8": OperandType("u8", 1, "int32"),
}


@dataclass(frozen=True)
class Instruction:
    """One `wgmma` if it is `asynchronous`. Otherwise each warp takes 16 rows, with a `mma.sync` for 8 columns."""

    rows: int
    columns: int
    types: tuple[str, str]
    asynchronous: bool

    @property
    def depth(self) -> int:
        return depth_of(self.types[0])

    @property
    def threads(self) -> int:
        return 2 * self.rows

    @property
    def accumulator(self) -> DType:
        return np.dtype(OPERAND_TYPES[self.types[0]].accumulator)

    @property
    def name(self) -> str:
        return "wgmma" if self.asynchronous else "mma.sync"

    @property
    def ptx(self) -> str:
        accumulator = "f32" if self.accumulator.kind == "f" else "s32"
        types = ".".join((accumulator, *(OPERAND_TYPES[name].ptx for name in self.types)))
        if self.asynchronous:
            return f"wgmma.mma_async.sync.aligned.m{self.rows}n{self.columns}k{self.depth}.{types}"
        return f"mma.sync.aligned.m{ROWS[0]}n{GROUP}k{self.depth}.row.col.{types}.{accumulator}"

    @property
    def accumulators_shape(self) -> tuple[int, int]:
        """The rows and the columns of which one thread holds the accumulators."""
        return 2, self.columns // 4

    def fragment_shape(self, side: int) -> tuple[int, int]:
        """The rows and the terms that one thread holds of the first or the second operand."""
        return self.columns // GROUP if side else 2, self.depth // 4

    def __str__(self) -> str:
        return f"{self.name} {self.rows}x{self.columns}x{self.depth}"


def depth_of(name: str) -> int:
    return DEPTH_BYTES // OPERAND_TYPES[name].bytes


def columns_for(count: int, name: str, asynchronous: bool) -> int:
    """The least n that holds this many."""
    unit = 2 * GROUP if asynchronous and OPERAND_TYPES[name].bytes == 1 and count > 4 * GROUP else GROUP
    return round_up(count, unit)


def row_of(warp: Any, lane: Any, own: Any) -> Any:
    """The row of one of a thread's accumulators or fragments. Every warp holds all of the second operand, as warp 0."""
    return warp * ROWS[0] + own * GROUP + lane // 4


def column_of(lane: Any, own: Any, run: int = 2) -> Any:
    """The column of one of a thread's accumulators; with `run` the elements in four bytes, the term of a fragment."""
    return own // run * (4 * run) + lane % 4 * run + own % run


def run_of(lane: Any, side: int) -> tuple[Any, Any]:
    """The row, and the run in it, whose address a lane gives to `ldmatrix` for the first or the second operand."""
    if side:
        return lane // (2 * GROUP) * GROUP + lane % GROUP, lane // GROUP % 2
    return lane % (2 * GROUP), lane // (2 * GROUP)


def line_of(lane: Any, side: int, transposed: bool, itemsize: int) -> tuple[Any, Any]:
    """The row and the term of the first element that a lane names for `ldmatrix`."""
    row, run = run_of(lane, side)
    if transposed:
        return row - lane % GROUP, run * GROUP + lane % GROUP
    return row, run * (RUN_BYTES // itemsize)


class Strides(NamedTuple):
    """How a descriptor steps through a matrix, whose lines are those of the swizzle.

    A line holds the terms of one row, and groups of 8 lines lie `group` elements apart. In a transposed matrix a line
    holds rows of one term instead, and the next line's worth of rows lies a `panel` further on.
    """

    group: int
    panel: int | None = None

    @property
    def transposed(self) -> bool:
        return self.panel is not None

    def element(self, row: Any, term: Any, line: int) -> Any:
        """How far from the first this element lies, before the swizzle."""
        if self.panel is None:
            return row // GROUP * self.group + row % GROUP * line + term
        return term // GROUP * self.group + term % GROUP * line + row // line * self.panel + row % line
