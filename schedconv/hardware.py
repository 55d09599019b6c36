"""What each GPU architecture allows."""

from dataclasses import dataclass

from .errors import ArgumentError, listing

KB = 1024
WARP = 32
MAX_THREADS = 1024
NUMBERED_BARRIERS = 16  # of which the first is the whole block's
MAX_GRID = (2**31 - 1, 65535, 65535)
STATIC_SHARED_BYTES = 48 * KB  # more than this must be asked for at launch
CONSTANT_BYTES = 64 * KB
PARAMETER_BYTES = 32764
VECTOR_BYTES = 16
ASYNC_COPY_BYTES = (4, 8, 16)
BULK_RANK = 5
BULK_EXTENT = 256
BULK_ALIGNMENT = 128  # of the tile in shared memory


@dataclass(frozen=True)
class Arch:
    number: int
    shared_bytes: int  # for one block

    def __str__(self) -> str:
        return f"sm_{self.number}"

    @property
    def has_async_copy(self) -> bool:
        return self.number >= 80

    @property
    def has_bulk_copy(self) -> bool:
        return self.number >= 90


_SHARED_KB = {
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    110: 227,
    120: 99,
    121: 99,
}
ARCHS = {f"sm_{number}": Arch(number, size * KB) for number, size in _SHARED_KB.items()}
DEFAULT_ARCH = "sm_90"


def find_arch(name: object) -> Arch:
    if not isinstance(name, str) or name not in ARCHS:
        raise ArgumentError(f"unknown architecture {name!r}; the known ones are {listing(ARCHS)}")
    return ARCHS[name]
