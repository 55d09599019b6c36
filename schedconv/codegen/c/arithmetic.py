"""Templates of the arithmetic that C lacks. `support.py` explains their notation.

A comparison gives 1 for a number and -1 in a lane, so conditions only meet in `&` and `|`, and end in `$pick`.
"""

import numpy as np

from ...ir.expr import DType
from ...ir.index import LaneCount
from ...ir.ops import is_float
from ..expressions import STRUCTS
from .conversions import conversion
from .functions import MATHS, in_library
from .gathers import gathering

_SIGNS = {"wrap_add": "+", "wrap_subtract": "-", "wrap_multiply": "*", "maximum": ">", "minimum": "<"}
_ONE_INSTRUCTION = ("sqrt", "floor", "ceil", "rint")  # of which the compilers make a vector's
_NUMBERS = {
    "pick": "$T $NAME(bool first, $T a, $T b) { return first ? a : b; }",
    "bits": "$U $NAME($T a) { return (union { $T value; $U bits; }){a}.bits; }",
    "of_bits": "$T $NAME($U a) { return (union { $U bits; $T value; }){a}.value; }",
}
_VECTORS = {
    "pick": "$T $NAME($I first, $T a, $T b) { return ($T)((first & ($I)a) | (~first & ($I)b)); }",
    "bits": "$U $NAME($T a) { return ($U)a; }",
    "of_bits": "$T $NAME($U a) { return ($T)a; }",
    "splat": "$T $NAME($S a) { return a - ($T){0}; }",
    "held": """
        $T $NAME($T a) {  // in a register: GCC would load it again for each use
        #if defined(__x86_64__) && !defined(__clang__)
          __asm__("" : "+v"(a));
        #endif
          return a;
        }""",
    "every_other": """
        $T $NAME(const $S* start) {
          enum { COUNT = sizeof($T) / sizeof($S) };
          const $T low = *(const $T*)start, high = *(const $T*)(start + COUNT - 1);
          return $EACH_LANE($T, 2 * lane < COUNT ? low[2 * lane % COUNT] : high[(2 * lane + 1) % COUNT]);
        }""",
    "shuffled": """
        $T $NAME($T a, $T b, $I at) {  // whose lanes are numbered on from those of a
        #ifdef __clang__
          enum { COUNT = sizeof($T) / sizeof($S) };
          return $EACH_LANE($T, at[lane] < COUNT ? a[at[lane] % COUNT] : b[at[lane] % COUNT]);
        #else
          return __builtin_shuffle(a, b, at);
        #endif
        }""",
    "any": """
        bool $NAME($I a) {
          for (idx lane = 1; lane < (idx)(sizeof a / sizeof a[0]); ++lane) a[0] |= a[lane];
          return a[0];
        }""",
}
_BOTH = {
    "wrap_negative": "$T $NAME($T a) { return ($T)-($U)a; }",
    "wrap_abs": "$T $NAME($T a) { return $pick(a < 0, ($T)-($U)a, a); }",
    "abs": "$T $NAME($T a) { return $of_bits($bits(a) << 1 >> 1); }",
    "tf32": "$T $NAME($T a) { return $of_bits($bits(a) & 0xffffe000); }",
    "left_shift": "$T $NAME($T a, $T n) { return $pick(($U)n < BITS, ($T)(($U)a << ($U)(n & (BITS - 1))), a ^ a); }",
    "right_shift": "$T $NAME($T a, $T n) { return $pick(($U)n < BITS, a >> (n & (BITS - 1)), a >> (BITS - 1) >> 1); }",
}
_UNSIGNED = {
    "floor_divide": "$T $NAME($T a, $T b) { return $pick(b == 0, b, a / $pick(b == 0, $splat(1), b)); }",
}
_SIGNED = {
    "floor_divide": """
        $T $NAME($T a, $T b) {  // rounds down; 0 where b is
          const $T safe = $pick((b == 0) | (b == -1), $splat(1), b), whole = a / safe;
          const $T down = $pick((whole * safe != a) & ((a ^ safe) < 0), ($T)(($U)whole - 1), whole);
          return $pick(b == 0, b, $pick(b == -1, ($T)-($U)a, down));
        }""",
}
_ATOMIC = """
    void $NAME($T* total, $T term) {
      $T old, next;
      __atomic_load(total, &old, __ATOMIC_RELAXED);
      do next = NEW;
      while (!__atomic_compare_exchange(total, &old, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    }"""
_REMAINDER = "$T $NAME($T a, $T b) { return $pick(b == 0, b, ($T)(($U)a - ($U)$floor_divide(a, b) * ($U)b)); }"
_FLOAT_REMAINDER = """
    $T $NAME($T a, $T b) {  // has the sign of b
      const $T rest = $library_fmod(a, b), zero = $of_bits($bits(b) ^ $bits($abs(b)));
      return $pick(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, $pick(rest == 0, zero, rest));
    }"""


def template(name: str, dtype: DType, lanes: LaneCount | None, source: DType | None) -> str:
    """The function for vectors of these lanes, or else for numbers."""
    if source is not None:
        return conversion(source, dtype, lanes, plain=name == "plain")
    if name in ("maximum", "minimum"):
        return _extreme(name, dtype, lanes)
    if name.startswith("atomic_"):
        add = "old + term" if is_float(dtype) else "$wrap_add(old, term)"
        return _ATOMIC.replace("NEW", add if name == "atomic_add" else f"${name.removeprefix('atomic_')}(old, term)")
    if name == "reinterpret":
        own = f"float{8 * dtype.itemsize}"
        to_float = f"${own} $NAME($T a) {{ return $of_bits@{own}(($U)a); }}"
        return "$I $NAME($T a) { return ($I)$bits(a); }" if is_float(dtype) else to_float
    if name in _SIGNS:
        return f"$T $NAME($T a, $T b) {{ return ($T)(($U)a {_SIGNS[name]} ($U)b); }}"
    if name == "remainder":
        return _FLOAT_REMAINDER if is_float(dtype) else _REMAINDER
    if name in _ONE_INSTRUCTION or name.startswith("library_"):
        return in_library(name.removeprefix("library_"), dtype, bool(lanes))
    if found := gathering(name, dtype):
        return found
    if name in MATHS:
        return MATHS[name](dtype, bool(lanes))
    if name == "splat" and dtype == np.bool_:
        return "$T $NAME(bool a) { return a ? ~($T){0} : ($T){0}; }"
    known = _BOTH | (_VECTORS if lanes else _NUMBERS) | (_UNSIGNED if dtype.kind == "u" else _SIGNED)
    return known[name].replace("BITS", str(8 * dtype.itemsize))


def _extreme(name: str, dtype: DType, lanes: LaneCount | None) -> str:
    head, sign = "$T $NAME($T a, $T b)", _SIGNS[name]
    if dtype.kind == "b":
        return f"{head} {{ return a {'|' if name == 'maximum' else '&'} b; }}"
    if dtype.name in STRUCTS:
        return f"{head} {{ return $from_float32(${name}@float32($from_T@float32(a), $from_T@float32(b))); }}"
    if is_float(dtype):
        return f"{head} {{ return $pick((a {sign} b) | (a != a), a, b); }}  // NaN if either is"
    if not lanes:
        return f"{head} {{ return a {sign} b ? a : b; }}"
    if min(32 // lanes.itemsize, lanes.range[1]) * dtype.itemsize < 16:  # narrower than any register
        return f"{head} {{ return $pick(a {sign} b, a, b); }}"
    instruction = f"vp{name[:3]}{dtype.kind.replace('i', 's')}{'bwdq'[dtype.itemsize.bit_length() - 1]}"
    needs = "defined(__AVX512VL__)" if dtype.itemsize == 8 else "defined(__AVX2__)"
    return f"""
        {head} {{
        #if {needs} && (defined(__AVX512BW__) || !defined(__AVX512F__)) && !defined(__clang__)
          __asm__("{instruction} %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));  // which GCC does not find by itself
          return a;
        #else
          return $pick(a {sign} b, a, b);
        #endif
        }}"""
