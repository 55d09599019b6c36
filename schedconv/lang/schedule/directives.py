"""The directives: a class for each method of `Schedule`, whose fields are that method's parameters."""

from __future__ import annotations

import json
import keyword
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import ClassVar, Literal, TypeAlias

from ...errors import ScheduleError


@dataclass(frozen=True)
class BaseDirective:
    """One step of a schedule, which prints as the call that made it. It knows loops and tensors by name."""

    name: ClassVar[str]
    origin: str = field(default="", compare=False, kw_only=True)  # the user's file and line

    @property
    def arguments(self) -> tuple[object, ...]:
        """The call's positional arguments."""
        return tuple(getattr(self, each.name) for each in fields(self) if not each.kw_only)

    @property
    def keywords(self) -> dict[str, object]:
        """The call's keyword arguments, less those that were left out."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.kw_only and each.compare}
        return {key: value for key, value in values.items() if value is not None}

    def __str__(self) -> str:
        return show_call(self.name, self.arguments, self.keywords)

    def error(self, message: str) -> ScheduleError:
        error = ScheduleError(f"{self.origin}: {self}: {message}")
        error._directive = self
        return error


@dataclass(frozen=True)
class SizesDirective(BaseDirective):
    """A directive that takes a size for each of some loops, as `tile(y=8, x=32)` does."""

    sizes: tuple[tuple[str, int], ...]

    @property
    def arguments(self) -> tuple[object, ...]:
        return ()

    @property
    def keywords(self) -> dict[str, object]:
        return dict(self.sizes)


@dataclass(frozen=True)
class VariadicDirective(BaseDirective):
    """A directive that takes any number of loops, as `reorder(ky, kx, y)` does."""

    loops: tuple[str, ...]

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.loops


@dataclass(frozen=True)
class OnDirective(BaseDirective):
    name = "on"
    func: str | None  # None is the first output

    @property
    def arguments(self) -> tuple[object, ...]:
        return () if self.func is None else (self.func,)


@dataclass(frozen=True)
class TileDirective(SizesDirective):
    name = "tile"


@dataclass(frozen=True)
class PerThreadDirective(SizesDirective):
    name = "per_thread"


@dataclass(frozen=True)
class SliceDirective(SizesDirective):
    name = "slice"


@dataclass(frozen=True)
class SplitDirective(BaseDirective):
    name = "split"
    loop: str
    size: int
    _: KW_ONLY
    outer: str | None
    inner: str | None


@dataclass(frozen=True, kw_only=True)
class FuseDirective(VariadicDirective):
    name = "fuse"
    into: str
    pitch: int | None


@dataclass(frozen=True)
class ReorderDirective(VariadicDirective):
    name = "reorder"


@dataclass(frozen=True)
class BlocksDirective(VariadicDirective):
    name = "blocks"


@dataclass(frozen=True)
class ThreadsDirective(VariadicDirective):
    name = "threads"


@dataclass(frozen=True, kw_only=True)
class PersistDirective(BaseDirective):
    name = "persist"
    teams: int | None


@dataclass(frozen=True)
class MmaDirective(BaseDirective):
    name = "mma"
    m: str
    n: str
    k: str


@dataclass(frozen=True)
class TensorizeDirective(BaseDirective):
    name = "tensorize"
    m: str | tuple[str, ...]
    n: str | tuple[str, ...]
    k: str | tuple[str, ...]
    _: KW_ONLY
    pitch: int | None
    rows: int | None
    columns: int | None


@dataclass(frozen=True, kw_only=True)
class UnrollDirective(VariadicDirective):
    name = "unroll"
    by: int | None


@dataclass(frozen=True)
class VectorizeDirective(BaseDirective):
    name = "vectorize"
    loop: str


@dataclass(frozen=True)
class SlideDirective(BaseDirective):
    name = "slide"
    output: str
    tap: str
    _: KW_ONLY
    into: str


@dataclass(frozen=True, kw_only=True)
class ScatterDirective(VariadicDirective):
    name = "scatter"
    bins: Literal["registers", "shared", "global"] | None
    atomic: Literal[True] | None


@dataclass(frozen=True)
class PlaceDirective(BaseDirective):
    name = "place"
    tensor: str
    space: Literal["constant", "parameter"]


@dataclass(frozen=True)
class StageDirective(BaseDirective):
    name = "stage"
    tensor: str
    space: Literal["shared", "registers", "global"]
    _: KW_ONLY
    at: str | None
    per: str | None
    gather: tuple[str, ...] | None
    vector: int | None
    copy: Literal["plain", "async", "bulk"] | None
    block: Literal["input", "output"] | None
    pad: int | None
    order: tuple[int, ...] | None
    keep: Literal[True] | None = None


@dataclass(frozen=True)
class PipelineDirective(BaseDirective):
    name = "pipeline"
    loop: str
    depth: int


@dataclass(frozen=True)
class CacheHaloDirective(BaseDirective):
    name = "cache_halo"
    tensor: str


@dataclass(frozen=True)
class ComputeAtDirective(BaseDirective):
    name = "compute_at"
    space: Literal["shared", "registers"]
    _: KW_ONLY
    at: str | None
    per: str | None
    keep: Literal[True] | None = None
    in_place: Literal[True] | None = None


@dataclass(frozen=True)
class ComputeRootDirective(BaseDirective):
    name = "compute_root"
    _: KW_ONLY
    in_place: Literal[True] | None = None


@dataclass(frozen=True)
class ComputeWithDirective(BaseDirective):
    name = "compute_with"
    func: str | None = None  # None is its reader

    @property
    def arguments(self) -> tuple[object, ...]:
        return () if self.func is None else (self.func,)


@dataclass(frozen=True)
class InlineDirective(BaseDirective):
    name = "inline"


@dataclass(frozen=True)
class OverlapDirective(BaseDirective):
    name = "overlap"


# Those that change a Func's loops.
LoopDirective: TypeAlias = (
    TileDirective
    | PerThreadDirective
    | SliceDirective
    | SplitDirective
    | FuseDirective
    | ReorderDirective
    | BlocksDirective
    | ThreadsDirective
    | PersistDirective
    | MmaDirective
    | TensorizeDirective
    | UnrollDirective
    | VectorizeDirective
    | SlideDirective
    | ScatterDirective
)
# Those that say where a Func is computed.
PlacementDirective: TypeAlias = ComputeAtDirective | ComputeRootDirective | ComputeWithDirective | InlineDirective
# Those that give some of a tensor's elements a buffer.
BufferDirective: TypeAlias = StageDirective | ComputeAtDirective
Directive: TypeAlias = (
    OnDirective
    | LoopDirective
    | PlacementDirective
    | PlaceDirective
    | StageDirective
    | PipelineDirective
    | CacheHaloDirective
    | OverlapDirective
)


def show_call(name: str, arguments: Iterable[object], keywords: dict[str, object]) -> str:
    parts = [_literal(argument) for argument in arguments]
    for key, value in keywords.items():
        plain = key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
        parts.append(f"{key}={_literal(value)}" if plain else f"**{{{_literal(key)}: {_literal(value)}}}")
    return f"{name}({', '.join(parts)})"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
