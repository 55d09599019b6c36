"""The types and functions that a C file needs. C has no overloads, so each is made for a type from a template.

One template serves numbers and vectors. In it `$T` is the type, `$S` that of one lane, and `$I` and `$U` the signed and
unsigned integers of its size. `$name` is another function of the type, and `$name@U` that of `$U`.
"""

import re
from dataclasses import dataclass, replace
from textwrap import dedent

import numpy as np

from ...ir.expr import DType
from ...ir.index import LaneCount
from ...ir.networks import Network
from ...ir.ops import BFLOAT16
from ..expressions import STRUCTS, TYPES
from ..helpers import HELPERS
from ..networks import network_body, network_loop, network_name
from .arithmetic import template
from .conversions import saturates

# What the file declares, so that no name of a user's can be one.
RESERVED = r"idx|LANES\d*|(\w+_)?(bf|[bfiu])\d+(v\d*)?|(\w+_)?mask\d*"
_MOST_INLINED = 400  # steps of a network, past which a call costs nothing to speak of
_MOST_WRITTEN = 8000  # of those steps, for the compiler's sake
_REFERENCE = re.compile(r"\$([A-Za-z]\w*)(?:@(\w+))?")
_WIDEST = """\
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif"""
_EACH_LANE = """\
// A vector of what the expression gives for each lane. In a vector that it fills in place, GCC 12 makes "true" -1.
#define EACH_LANE(type, ...) ({ \\
  __typeof__((type){0}[0]) lanes_[sizeof(type) / sizeof((type){0}[0])]; \\
  _Pragma("GCC unroll 64") for (idx lane = 0; lane < (idx)(sizeof lanes_ / sizeof lanes_[0]); ++lane) \\
    lanes_[lane] = (__VA_ARGS__); \\
  *(type*)lanes_; })"""
# The helpers for indices and literals are CUDA's, but for these.
_OWN = {
    "infinity": "static inline float infinity(void) { return __builtin_inff(); }",
    "not_a_number": 'static inline float not_a_number(void) { return __builtin_nanf(""); }',
    "nearest": """\
static inline idx nearest(idx i, idx n) {  // a a a | a b c d | d d d, with no branch to keep it inside a loop
  const idx last = n - 1, capped = i < last ? i : last;
  return capped > 0 ? capped : 0;
}""",
}


@dataclass(frozen=True)
class CType:
    """A number's type, or with `lanes` a vector's. A vector of bools is a mask: all of a lane's bits are alike."""

    dtype: DType
    lanes: LaneCount | None = None

    def of(self, dtype: DType | str) -> "CType":
        return replace(self, dtype=np.dtype(dtype))


class Support:
    """Collects what one file uses, each after what it needs."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._suffixes: dict[tuple[int, float], str] = {}

    def for_indices(self, name: str) -> str:
        shared = HELPERS[name].text.replace("__device__", "static").replace("INDEX", "idx")
        self.texts.setdefault(name, _OWN.get(name, shared))
        return name

    def each_lane(self) -> str:
        self.texts.setdefault("EACH_LANE", _EACH_LANE)
        return "EACH_LANE"

    def count(self, lanes: LaneCount) -> str:
        """The constant that holds the number of lanes. Loops that would have the same share one."""
        size, most = key = lanes.itemsize, lanes.range[1]
        name = "LANES" + self._suffixes.setdefault(key, str(len(self._suffixes) + 1) if self._suffixes else "")
        own = "VECTOR_BYTES" + f" / {size}" * (size > 1)
        value = own if size * most >= 64 else str(most) if size * most <= 16 else f"{own} < {most} ? {own} : {most}"
        if value != str(most):
            self.texts.setdefault("VECTOR_BYTES", _WIDEST)
        self.texts.setdefault(name, f"#define {name} ((idx)({value}))")
        return name

    def _tag(self, kind: CType) -> str:
        dtype, suffix = kind.dtype, self.count(kind.lanes).removeprefix("LANES") if kind.lanes else ""
        if dtype.kind == "b" and kind.lanes:
            return f"mask{suffix}"
        return f"{'bf' if dtype == BFLOAT16 else dtype.kind}{dtype.itemsize * 8}{'v' * bool(kind.lanes)}{suffix}"

    def type(self, kind: CType) -> str:
        dtype = kind.dtype
        if not kind.lanes:
            if dtype.name in STRUCTS:
                name = STRUCTS[dtype.name]
                self.texts.setdefault(name, f"typedef unsigned short {name};  // only its bits")
            return STRUCTS.get(dtype.name) or TYPES[dtype.name]
        dtype = np.dtype(f"i{kind.lanes.itemsize}") if dtype.kind == "b" else dtype
        name, lane, size = self._tag(kind), self.type(CType(dtype)), dtype.itemsize
        attributes = f"vector_size({size} * {self.count(kind.lanes)}), aligned({size})"
        self.texts.setdefault(name, f"typedef {lane} {name} __attribute__(({attributes}));")
        return name

    def function(self, name: str, kind: CType, source: CType | None = None) -> str:
        """The name to call. A conversion is called "from", and has a `source`."""
        if not kind.lanes and (plain := self._plain(name, kind, source)) is not None:
            return plain
        own = f"{self._tag(source)}_to_{self._tag(kind)}" if source else f"{name}_{self._tag(kind)}"
        if source and name == "from" and saturates(source.dtype, kind.dtype):
            own = f"clamp_{own}"
        if own not in self.texts:
            text = (
                dedent(template(name, kind.dtype, kind.lanes, source.dtype if source else None))
                .strip()
                .replace("$NAME", own)
            )
            text = _REFERENCE.sub(lambda found: self._resolved(found[1], found[2], kind, source), text)
            self.texts[own] = re.sub(r"^(?=\w)", "static inline ", text, flags=re.MULTILINE)
        return own

    def network(self, network: Network, kind: CType) -> str:
        name, ctype = network_name(network, self._tag(kind)), self.type(kind)
        if name not in self.texts:
            steps, functions = len(network.steps), {op: self.function(op, kind) for op in ("minimum", "maximum")}
            write = network_body if steps <= (_MOST_WRITTEN if kind.lanes else _MOST_INLINED) else network_loop
            body, short = write(network, ctype, functions), kind.lanes and steps <= _MOST_INLINED
            head = f"static {'inline __attribute__((always_inline))' if short else '__attribute__((noinline))'} void"
            self.texts[name] = f"{head}\n{name}(const {ctype}* restrict in, {ctype}* restrict out) {{\n{body}\n}}"
        return name

    def _plain(self, name: str, kind: CType, source: CType | None) -> str | None:
        """What stands for the function where a number needs none."""
        if source and STRUCTS.keys().isdisjoint((source.dtype.name, kind.dtype.name)):
            return None if name == "from" and saturates(source.dtype, kind.dtype) else f"({self.type(kind)})"
        return "" if name in ("splat", "any") else None

    def _resolved(self, name: str, at: str | None, kind: CType, source: CType | None) -> str:
        def named(word: str) -> CType | None:
            if word in ("T", "S", "F"):
                return kind if word == "T" else CType(kind.dtype) if word == "S" else source
            if word in ("I", "U"):
                return kind.of(f"{word.lower()}{kind.dtype.itemsize}")
            return kind.of(word) if word in TYPES else None

        if found := named(name):
            return self.type(found)
        if name == "EACH_LANE":
            return self.each_lane()
        if name == "lane":
            return "[lane]" * bool(kind.lanes)
        other = named(at or "T")
        assert other
        # Conversions name their source, as in `$from_int32@T`. One that is `plain` is C's own.
        way, _, origin = name.partition("_")
        if way in ("from", "plain") and (start := named(origin)):
            return self.function(way, other, start) if start != other else ""
        if name == "scalar":
            return self.function("from", CType(kind.dtype), source and CType(source.dtype))
        return self.function(name, other)
