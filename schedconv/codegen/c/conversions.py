"""Templates of the conversions between types. `$F` is the type converted from."""

from textwrap import dedent

import numpy as np

from ...ir.expr import DType
from ...ir.index import LaneCount
from ...ir.ops import BFLOAT16
from ..expressions import STRUCTS

_HEAD = "$T $NAME($F a)"
_FROM_HALF = """
    $T $NAME($F a) {
      const $U wide = $plain_uint16@U(($uint16)a), rest = (wide & 0x7fff) << 13;
      const $U tiny = $bits($of_bits(rest + (113 << 23)) - 0x1p-14f);
      const $U finite = $pick@U(rest < 1 << 23, tiny, rest + (112 << 23));
      return $of_bits((wide & 0x8000) << 16 | $pick@U(rest < 31 << 23, finite, rest + (224 << 23)));
    }"""
_TO_HALF = """
    $T $NAME($F a) {  // to nearest even
      const $uint32 bits = $bits@F(a), rest = bits & 0x7fffffff;
      const $uint32 tiny = $bits@F($of_bits@F(rest) + 0.5f) - 0x3f000000;
      const $uint32 usual = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
      const $uint32 huge = $pick@uint32(rest > 0x7f800000, $splat@uint32(0x7e00), $splat@uint32(0x7c00));
      const $uint32 large = $pick@uint32(rest < 143 << 23, usual, huge);
      return ($T)$plain_uint32@U((bits >> 16 & 0x8000) | $pick@uint32(rest < 113 << 23, tiny, large));
    }"""
_FROM_BFLOAT16 = "$T $NAME($F a) { return $of_bits($plain_uint16@U(($uint16)a) << 16); }"
_TO_BFLOAT16 = """
    $T $NAME($F a) {  // to nearest even
      const $uint32 bits = $bits@F(a), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      return ($T)$plain_uint32@U($pick@uint32(a != a, $splat@uint32(0x7fff), rounded));
    }"""
_FROM_DOUBLE = """
    $T $NAME($F a) {  // an inexact float on the way is made odd, so that it cannot pass for a tie
      const float nearest = a;
      const unsigned toward_zero = $bits@float32(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(a));
      return $from_float32($of_bits@float32(toward_zero | (nearest != a)));
    }"""
_FROM_LONG = """
    $T $NAME($F a) {  // the low bits, which a double may drop, are gathered into one that it keeps
      return $from_float64(__builtin_fabs((double)a) > 1e15 && (a & 2047) ? (a & ~($F)2047) | 2048 : a);
    }"""
_CLAMPED = """
    $T $NAME($F a) {{  // truncates and clamps; NaN gives 0
      const $F low = $splat@F({low}), high = $splat@F({high});
      const $T whole = $plain_F($pick@F(a < high, $pick@F(a > low, a, low), $splat@F(0)));
      return $pick($plain_{mask}@I(a >= high), $splat({most}u{suffix}), whole);
    }}"""


def saturates(source: DType, target: DType) -> bool:
    return source.kind == "f" and target.kind in "iu"


def conversion(source: DType, target: DType, lanes: LaneCount | None, plain: bool) -> str:
    """The template of a conversion. A float goes to an integer clamped, unless it is C's `plain` one."""
    if source.name in STRUCTS or target.name in STRUCTS:
        return _of_16_bits(source, target, lanes)
    if saturates(source, target) and not plain:
        limits, suffix = np.iinfo(target), "f" * (source.itemsize == 4)
        low, high = (f"{float(end)!r}{suffix}" for end in (limits.min, limits.max + 1))
        mask = f"int{8 * source.itemsize}"
        return _CLAMPED.format(low=low, high=high, most=limits.max, suffix="ll" * (target.itemsize == 8), mask=mask)
    mask = f"int{8 * lanes.itemsize if lanes else 0}"
    if source.kind == "b":
        return f"{_HEAD} {{ return $plain_{mask}(-(${mask})a); }}"
    if target.kind == "b":
        return f"{_HEAD} {{ return ($T)$plain_int{8 * source.itemsize}@{mask}(a != 0); }}"
    # These are the spellings that GCC has short code for.
    if source.kind != "f" and target.kind == "f" and source.itemsize < 4:
        return f"{_HEAD} {{ return $plain_int32($plain_F@int32(a)); }}"
    if target.kind != "f" and source.kind != "f" and source.itemsize > 2 * target.itemsize:
        half = f"uint{4 * source.itemsize}"
        return f"{_HEAD} {{ return $plain_{half}($plain_F@{half}(a)); }}"
    if target.itemsize > source.itemsize:
        return f"{_HEAD} {{ return $EACH_LANE($T, a[lane]); }}"
    return f"{_HEAD} {{ return __builtin_convertvector(a, $T); }}"


def _of_16_bits(source: DType, target: DType, lanes: LaneCount | None) -> str:
    if target == np.float32:
        return _FROM_BFLOAT16 if source == BFLOAT16 else _on_x86(_FROM_HALF, "vcvtph2ps", lanes)
    if source == np.float32:
        return _TO_BFLOAT16 if target == BFLOAT16 else _on_x86(_TO_HALF, "vcvtps2ph $0,", lanes)
    if source.itemsize < 4 or (source.kind != "f" and target != BFLOAT16):
        return f"{_HEAD} {{ return $from_float32($from_F@float32(a)); }}"
    if lanes:
        return f"{_HEAD} {{ return $EACH_LANE($T, $scalar(a[lane])); }}"
    if source.kind == "f":
        return _FROM_DOUBLE
    return _FROM_LONG if source.itemsize == 8 else f"{_HEAD} {{ return $from_float64(a); }}"


def _on_x86(template: str, instruction: str, lanes: LaneCount | None) -> str:
    """The conversion, by the one instruction that does it where vectors have at least 8 floats."""
    if lanes and (lanes.itemsize != 4 or lanes.range[1] < 8):
        return template
    head, *steps, end = dedent(template).strip().splitlines()
    own = f"""  $T b;
  __asm__("{instruction} %1, %0" : "=v"(b) : "v"(a));
  return b;"""
    if not lanes:
        own = f"""  typedef union {{ int __attribute__((vector_size(16))) all; $F from; $T to; }} Register;
  Register b = {{{{0}}}};
  b.from = a;
  __asm__("{instruction} %0, %0" : "+x"(b.all));
  return b.to;"""
    return "\n".join([head, "#if defined(__AVX2__) && defined(__F16C__)", own, "#else", *steps, "#endif", end])
