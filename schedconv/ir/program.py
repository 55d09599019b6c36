"""A lowered program: all that the printer, the simulator and the runtime need, as data."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

from .bounds import Predicate
from .expr import Buffer, Expr
from .index import Index, Name, Size, Var, index
from .stmt import Body, GridWait, Mma, Scatter, TensorMap, walk

THREAD_INDEX = Name("threadIdx.x", (0, 1023))
BLOCK_INDEX = tuple(Name(f"blockIdx.{axis}", (0, 2**31 - 2)) for axis in "xyz")
MOST_PERSISTENT_BLOCKS = 8192  # more than any chip holds at once
GRID_SIZE = Name("gridDim.x", (1, MOST_PERSISTENT_BLOCKS))
BLOCKS = Name("blocks", GRID_SIZE.range)  # of a persistent kernel
TURNS = Name("turns", (1, math.inf))  # the tiles that one of them takes
GLOBAL_NAMES = THREAD_INDEX, *BLOCK_INDEX, GRID_SIZE, BLOCKS, TURNS  # known by identity, so no copy may stand for one


@dataclass(frozen=True)
class Aligned:
    """The condition that an array starts at a multiple of this many bytes."""

    name: str
    bytes: int


@dataclass(frozen=True)
class OnHost:
    """The condition that the host holds an input's values, so that they can be passed by value."""

    name: str


@dataclass(frozen=True)
class ShortSum(Predicate):
    """The condition that a sum has so few terms that 32 bits serve."""


@dataclass(frozen=True)
class Required(Predicate):
    """A condition on the sizes without which lowering refuses the schedule. After any other no, it only goes slower."""


Condition: TypeAlias = Predicate | Aligned | OnHost


class Facts(Protocol):
    """What lowering may want to know about a call."""

    def meets(self, condition: Condition) -> bool: ...


@dataclass(frozen=True)
class Call:
    """The facts of one real call. An array with no offset is aligned."""

    sizes: Mapping[Size, int]
    offsets: Mapping[str, int]
    on_host: frozenset[str]

    def meets(self, condition: Condition) -> bool:
        match condition:
            case Aligned(name, size):
                return self.offsets.get(name, 0) % size == 0
            case OnHost(name):
                return name in self.on_host
        return bool(condition.evaluate(self.sizes))


@dataclass(frozen=True)
class Allocation:
    """A buffer's place in the block's shared memory. Its copies lie `stride` bytes apart.

    Buffers that are never in use together may have the same bytes.
    """

    buffer: Buffer
    offset: int
    copies: int
    stride: int

    @property
    def end(self) -> int:
        return self.offset + self.stride * (self.copies - 1) + self.buffer.nbytes


@dataclass(frozen=True)
class Staged:
    """A buffer that holds elements of `tensor`, because of the schedule's directive of this number."""

    buffer: Buffer
    tensor: Buffer
    directive: int


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel. It computes `outputs`, all of one shape, and is skipped when they or its grid are empty."""

    outputs: tuple[Buffer, ...]
    parameters: tuple[TensorMap | Buffer | Size, ...]
    grid: tuple[Index, ...]  # x, y, z
    persistent: bool  # any smaller grid does the same work, and one that just fills the chip is launched
    threads: int  # 0 on a CPU, where a block is a task
    body: Body
    shared: tuple[Allocation, ...]
    shared_bytes: int
    dynamic_shared: bool
    alignments: Mapping[Buffer, int]  # in bytes, of the shared and register buffers that need more than an element's
    stages: tuple[Staged, ...] = ()  # for people

    @property
    def output(self) -> Buffer:
        return self.outputs[0]

    @property
    def arrays(self) -> tuple[Buffer, ...]:
        """The arrays that it is passed, by address, by value or through a tensor map."""
        passed = (item.buffer if isinstance(item, TensorMap) else item for item in self.parameters)
        return tuple({item: None for item in passed if isinstance(item, Buffer)})

    @cached_property
    def in_place(self) -> bool:
        """Whether it scatters into its outputs, which the launch before it has cleared."""
        return any(isinstance(stmt, Scatter) and stmt.target.buffer in self.outputs for stmt in walk(self.body))

    @cached_property
    def starts_early(self) -> bool:
        """Whether it waits for the kernel before it by itself."""
        return any(isinstance(stmt, GridWait) for stmt in self.body)

    @property
    def dynamic_bytes(self) -> int:
        """The shared memory to ask for at launch."""
        return self.shared_bytes if self.dynamic_shared else 0

    def grid_at(self, sizes: Mapping[Size, int], resident: int) -> tuple[int, int, int]:
        """The grid to launch at these sizes. `resident` is how many blocks the chip holds at once."""
        x, y, z = (extent.evaluate(sizes) for extent in self.grid)
        return min(x, max(resident, 1), MOST_PERSISTENT_BLOCKS) if self.persistent else x, y, z


@dataclass(frozen=True, eq=False)
class Repack:
    """A temporary array that holds, at each point of `axes`, a `value` read from `source` alone."""

    buffer: Buffer
    source: Buffer
    axes: tuple[Var, ...]
    value: Expr


class Part(NamedTuple):
    """The place of a temporary that is some columns of another."""

    whole: Buffer
    first: int

    @property
    def pitch(self) -> int:
        return self.whole.shape[-1].const


@dataclass(frozen=True, eq=False)
class Program:
    launches: tuple[Launch, ...]
    inputs: tuple[Buffer, ...]  # each in the space where the kernels read it
    temporaries: tuple[Buffer, ...]
    repacks: tuple[Repack, ...]  # those temporaries that `bind` may fill ahead of the calls
    wholes: Mapping[Buffer, Buffer]  # the Func that each launch of partial results is for, by its output
    outputs: tuple[Buffer, ...]
    wide: bool  # indices take 64 bits
    conditions: Mapping[Condition, bool]  # what lowering asked about the call, and the answers
    heading: tuple[str, ...]  # the schedule and the architecture, for people
    outline: str
    parts: Mapping[Buffer, Part] = field(default_factory=dict)

    @cached_property
    def hopper_only(self) -> bool:
        """Whether it holds a `wgmma`, which neither older nor newer cards have."""
        statements = (stmt for launch in self.launches for stmt in walk(launch.body))
        return any(isinstance(stmt, Mma) and stmt.instruction.asynchronous for stmt in statements)

    def target(self, arch: object) -> str:
        """What CUDA's compiler calls the architecture, for this program."""
        return f"{arch}{'a' * self.hopper_only}"

    def home(self, array: Buffer) -> Buffer:
        """The array whose memory it has."""
        return self.parts[array].whole if array in self.parts else array

    def pitch(self, array: TensorMap) -> Index:
        """The elements from one row to the next."""
        return index(self.parts[array.buffer].pitch) if array.buffer in self.parts else array.shape[-1]

    def live(self, sizes: Mapping[Size, int], ready: Collection[str]) -> list[int]:
        """The numbers of the launches that a call makes, if the arrays that are `ready` need none."""
        found, needed = list[int](), {output.name for output in self.outputs}
        for number, launch in reversed(list(enumerate(self.launches))):
            if launch.output.name not in ready and any(self.home(out).name in needed for out in launch.outputs):
                needed.update(self.home(array).name for array in launch.arrays)
                found += [number] * all(extent.evaluate(sizes) for extent in (*launch.output.shape, *launch.grid))
        return found[::-1]

    def alone(self, number: int) -> Program:
        """One launch, as a program that only a printer can use. All its arrays stand as inputs."""
        launch = self.launches[number]
        return Program((launch,), launch.arrays, (), (), {}, (), self.wide, {}, (), "", self.parts)

    def serves(self, call: Call) -> bool:
        return all(call.meets(condition) == answer for condition, answer in self.conditions.items())
