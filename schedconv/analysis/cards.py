"""The cards that a report can be made for."""

import math
import re
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from ..errors import ArgumentError, listing
from ..ir.hardware import ARCHS, ISAS, Arch, find_arch
from ..ir.tensor_cores import OPERAND_TYPES

# The dense float16 multiply-adds that a multiprocessor's tensor cores make in a cycle, by architecture.
_TENSOR_LANES = {75: 512, 80: 1024, 86: 512, 87: 1024, 89: 512, 90: 2048, 100: 4096, 103: 4096, 110: 4096}
_TENSOR_LANES |= {120: 512, 121: 512}
CPU_GIGAHERTZ, _CORE_GIGABYTES_PER_SECOND, _SOCKET_GIGABYTES_PER_SECOND = 3.2, 25, 150


@dataclass(frozen=True)
class Card:
    """A GPU's ceilings. `teraflops` is for float32 with no tensor cores, a multiply-add counting as two.

    `tensor_teraflops` is for dense float16 with float32 sums. Left out, it follows from the architecture.
    """

    name: str
    arch: str
    multiprocessors: int
    gigabytes_per_second: float
    teraflops: float
    _: KW_ONLY
    tensor_teraflops: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.arch, str) and self.arch in ISAS):
            find_arch(self.arch)
        given = ("tensor_teraflops",) * (self.tensor_teraflops is not None)
        for field in ("multiprocessors", "gigabytes_per_second", "teraflops", *given):
            value = getattr(self, field)
            if not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ArgumentError(f"the {field} of a card must be a number above 0, not {value!r}")


def tensor_peak(card: Card, operand_type: str = "float16") -> float:
    """The tensor cores' rate in TFLOP/s, for operands of that type.

    A GeForce card makes float32 sums at half the rate of its integer ones.
    """
    arch, kind = ARCHS[card.arch], OPERAND_TYPES[operand_type]
    slowdown = 2 if re.search(r"geforce|rtx ?\d0[5-9]0", card.name, re.IGNORECASE) else 1
    halves = card.tensor_teraflops or card.teraflops * _TENSOR_LANES[arch.number] / arch.float_lanes / slowdown
    return halves * 2 / kind.bytes * (slowdown if kind.accumulator == "int32" else 1)


# From NVIDIA's data sheets. The last of an architecture is its default.
CARDS = (
    Card("T4", "sm_75", 40, 320, 8.1, tensor_teraflops=65),
    Card("A100", "sm_80", 108, 2039, 19.5, tensor_teraflops=312),
    Card("RTX 3060", "sm_86", 28, 360, 12.7, tensor_teraflops=25.5),
    Card("RTX 3090", "sm_86", 82, 936, 35.6, tensor_teraflops=71.2),
    Card("L4", "sm_89", 58, 300, 30.3, tensor_teraflops=121),
    Card("RTX 4090", "sm_89", 128, 1008, 82.6, tensor_teraflops=165.2),
    Card("H200", "sm_90", 132, 4800, 66.9, tensor_teraflops=989.4),
    Card("H100", "sm_90", 132, 3352, 66.9, tensor_teraflops=989.4),
    Card("B200", "sm_100", 148, 8000, 75, tensor_teraflops=2250),
    Card("Jetson Thor", "sm_110", 20, 273, 8.1, tensor_teraflops=258),
    Card("RTX 5090", "sm_120", 170, 1792, 104.8, tensor_teraflops=209.5),
)


def default_card(arch: Arch) -> Card:
    """The table's card of that architecture, or else of the last before it."""
    return [card for card in CARDS if ARCHS[card.arch].number <= arch.number][-1]


def cpu_card(isa: Arch, cores: int) -> Card:
    """The nominal ceilings of so many cores: two vectors of multiply-adds a cycle, and a socket's memory."""
    speed = min(_CORE_GIGABYTES_PER_SECOND * cores, _SOCKET_GIGABYTES_PER_SECOND)
    return Card(f"{isa} CPU", str(isa), cores, speed, 2 * isa.float_lanes * cores * CPU_GIGAHERTZ / 1e3)


def find_card(name: object) -> Card:
    if isinstance(name, Card):
        return name
    for card in CARDS:
        if isinstance(name, str) and _letters(name) == _letters(card.name):
            return card
    raise ArgumentError(
        f"unknown card {name!r}; the cards are {listing(card.name for card in CARDS)}, and sc.Card describes others"
    )


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower())).removeprefix("nvidia").removeprefix("geforce").removeprefix("rtx")
