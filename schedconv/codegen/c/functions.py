"""Templates of the mathematical functions: an argument is brought near zero, where a short Taylor series is exact.

Numbers and lanes take the same steps, so a value does not depend on where in a row it lies.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np

from ...ir.expr import DType
from ..expressions import float_literal

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")


class _Precision:
    def __init__(self, dtype: DType) -> None:
        self.dtype, self.single = dtype, dtype.itemsize == 4
        self.fraction, self.bias = (23, 127) if self.single else (52, 1023)
        # A sum with this is rounded to a whole number, which then stands in its lowest bits.
        self.shift = self(1.5 * 2**self.fraction)

    def __call__(self, value: float | Fraction) -> str:
        return float_literal(float(value), self.dtype)

    def series(self, variable: str, coefficients: Iterable[float], name: str = "series") -> str:
        """Horner's rule, a step to a line."""
        last, *others = reversed(list(map(self, coefficients)))
        steps = (f"{name} = {name} * {variable} + {each};".replace("+ -", "- ") for each in others)
        return "\n          ".join([f"$T {name} = $splat({last});", *steps])

    def pieces(self, value: Fraction, count: int) -> list[str]:
        """Parts of the value, of which all but the last have so few bits that small multiples of them are exact."""
        found, bits = [], 11 if self.single else 32
        for _ in range(count - 1):
            unit = Fraction(2) ** (math.frexp(value)[1] - bits)
            found.append(value // unit * unit)
            value -= found[-1]
        return [self(each) for each in (*found, value)]

    def near_power_of_two(self) -> str:
        """Writes e^x as 2^n * (1 + rest)."""
        high, low = self.pieces(_LN2, 2)
        return f"""const $T shifted = x * {self(1 / _LN2)} + {self.shift}, whole = shifted - {self.shift};
          const $U n = $bits(shifted) - $bits($splat({self.shift}));
          const $T r = x - whole * {high} - whole * {low};
          {self.series("r", (1 / math.factorial(n) for n in range(2, 8 if self.single else 14)))}
          const $T rest = r + r * r * series;"""


def in_library(name: str, dtype: DType, vector: bool) -> str:
    """The C library's function, a lane at a time."""
    operands = "ab" if name in ("pow", "fmod") else "a"
    call = f"__builtin_{name}{'f' * (dtype.itemsize == 4)}({', '.join(f'{each}$lane' for each in operands)})"
    parameters = ", ".join(f"$T {each}" for each in operands)
    return f"$T $NAME({parameters}) {{ return {f'$EACH_LANE($T, {call})' if vector else call}; }}"


def _exp(dtype: DType, vector: bool) -> str:
    k = _Precision(dtype)
    low, high = map(k, (-104, 89) if k.single else (-746, 710))
    return f"""
        $T $NAME($T x) {{
          x = $pick(x < {low}, $splat({low}), $pick(x > {high}, $splat({high}), x));
          {k.near_power_of_two()}
          const $U part = ($U)(($I)n >> 1);  // two factors reach the subnormal numbers
          const $T partly = (rest + 1) * $of_bits((part + {k.bias}) << {k.fraction});
          return partly * $of_bits((n - part + {k.bias}) << {k.fraction});
        }}"""


def _tanh(dtype: DType, vector: bool) -> str:
    k = _Precision(dtype)
    return f"""
        $T $NAME($T a) {{
          const $T size = $abs(a), x = $pick(size > 20, $splat(40), size + size);
          {k.near_power_of_two()}
          const $T power = $of_bits((n + {k.bias}) << {k.fraction}), less_one = power * rest + (power - 1);
          return $of_bits($bits(less_one / (less_one + 2)) | ($bits(a) ^ $bits(size)));
        }}"""


def _expm1(dtype: DType, vector: bool) -> str:
    k = _Precision(dtype)
    low, high = map(k, (-20, 89) if k.single else (-40, 710))
    return f"""
        $T $NAME($T a) {{
          const $T x = $pick(a < {low}, $splat({low}), $pick(a > {high}, $splat({high}), a));
          {k.near_power_of_two()}
          const $T half = $of_bits((n + {k.bias - 1}) << {k.fraction});  // of a power that may itself overflow
          return $pick(whole == 0, $pick(a == 0, a, rest), (half * rest + (half - {k(0.5)})) * 2);
        }}"""


def _log1p(dtype: DType, vector: bool) -> str:
    return """
        $T $NAME($T x) {
          const $T sum = x + 1, lost = x - (sum - 1);
          return $pick(sum == 1, x, $log(sum) + $pick((sum > 0) & (sum < 0x1p60f), lost / sum, $splat(0)));
        }"""


def _erf(dtype: DType, vector: bool) -> str:
    if dtype.itemsize == 8:
        return in_library("erf", dtype, vector)
    k, terms = _Precision(dtype), range(10)
    # From 1 to 4, where it rounds to 1, the logarithm of erfc is nearly a parabola.
    curve = np.polynomial.Chebyshev.interpolate(np.vectorize(lambda t: math.log(math.erfc(t + 1))), 9, (0, 3))
    return f"""
        $T $NAME($T a) {{
          const $T size = $abs(a), z = a * a, t = $pick(size > 4, $splat(4), size) - 1;
          {k.series("z", ((-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in terms))}
          {k.series("t", curve.convert(kind=np.polynomial.Polynomial).coef, "power")}
          const $T far = $of_bits($bits(1 - $exp(power)) | ($bits(a) ^ $bits(size)));
          return $pick(size < 1, a * series, far);
        }}"""


def _log(dtype: DType, vector: bool) -> str:
    k = _Precision(dtype)
    (high, low), least = k.pieces(_LN2, 2), k(float(np.finfo(dtype).tiny))
    return f"""
        $T $NAME($T x) {{
          const $U bits = $bits($pick(x < {least}, x * {k(2**k.fraction)}, x));
          const $U n = ($U)(($I)(bits - $bits($splat({k(0.5**0.5)}))) >> {k.fraction});
          const $T scaled = $of_bits(n + $bits($splat({k.shift}))) - {k.shift};
          const $T whole = $pick(x < {least}, scaled - {k.fraction}, scaled);
          const $T f = $of_bits(bits - (n << {k.fraction})) - 1, s = f / (f + 2), z = s * s;
          {k.series("z", (2 / n for n in range(3, 11 if k.single else 23, 2)))}
          const $T usual = whole * {high} + (f - (s * (f - z * series) - whole * {low}));
          const $T others = $pick(x == 0, $splat(-__builtin_inff()), $pick(x < 0, $splat(__builtin_nanf("")), x));
          return $pick((x > 0) & (x < $splat(__builtin_inff())), usual, others);
        }}"""


def _wave(name: str) -> Callable[[DType, bool], str]:
    def text(dtype: DType, vector: bool) -> str:
        k = _Precision(dtype)
        reduced = "".join(f" - whole * {piece}" for piece in k.pieces(_HALF_PI, 4))
        powers, most = range(2, 12 if k.single else 20, 2), 8000 if k.single else 1000000
        return f"""
        $T $NAME($T x) {{
          const $T shifted = x * {k(1 / _HALF_PI)} + {k.shift}, whole = shifted - {k.shift};
          const $U quarter = $bits(shifted){" + 1" * (name == "cos")};
          const $T r = x{reduced};
          const $T z = r * r;
          {k.series("z", ((-1) ** (n // 2) / math.factorial(n + 1) for n in powers[:-1]), "odd")}
          {k.series("z", ((-1) ** (n // 2) / math.factorial(n) for n in powers), "even")}
          const $T size = $pick((quarter & 1) == 0, $pick(z == 0, r, r + r * z * odd), z * even + 1);
          const $T usual = $of_bits($bits(size) ^ (quarter >> 1 << {8 * dtype.itemsize - 1}));
          return $any($abs(x) > {most}) ? $pick($abs(x) > {most}, $library_{name}(x), usual) : usual;
        }}"""

    return text


def _atan2(dtype: DType, vector: bool) -> str:
    k = _Precision(dtype)
    return f"""
        $T $NAME($T y, $T x) {{
          const $T up = $abs(y), across = $abs(x);
          const $T ratio = $pick(up > across, across, up) / $pick(up > across, up, across);
          const $T slope = $pick(up == across, $pick(up == 0, up, $splat(1)), ratio);
          const $T t = $pick(slope > {k(2**0.5 - 1)}, (slope - 1) / (slope + 1), slope), z = t * t;
          {k.series("z", ((-1) ** (n // 2) / n for n in range(3, 19 if k.single else 43, 2)))}
          $T angle = t + t * z * series + $pick(slope > {k(2**0.5 - 1)}, $splat({k(_HALF_PI / 2)}), $splat(0));
          angle = $pick(up > across, {k(_HALF_PI)} - angle, angle);
          angle = $pick(($I)$bits(x) < 0, {k(_HALF_PI * 2)} - angle, angle);
          return $of_bits($bits(angle) | ($bits(y) ^ $bits(up)));
        }}"""


def _pow(dtype: DType, vector: bool) -> str:
    if dtype.itemsize == 8:
        return in_library("pow", dtype, vector)
    k = _Precision(dtype)
    return f"""
        $T $NAME($T a, $T b) {{  // with a = m * 2^n, the whole part of b * n is taken out exactly
          const $I n = ($I)($bits(a) - $bits($splat({k(0.5**0.5)}))) >> 23;
          const $T m = $of_bits($bits(a) - (($U)n << 23)), high = $of_bits($bits(b) & 0xfffff000);
          const $T most = high * $plain_int32(n), shifted = most + {k.shift};
          const $T part = most - (shifted - {k.shift}) + (b - high) * $plain_int32(n);
          const $T scale = $of_bits(($bits(shifted) + 127) << 23);
          const $T usual = $pick((a == 0) & (b > 0), a, $exp(part * {k(_LN2)} + b * $log(m)) * scale);
          const $I normal = (a >= 0x1p-126f) & (a < 0x1p127f) & ($abs(most) < 120) & ($abs(b) <= 8);
          const $I odd = (normal | (($bits(a) == 0) & (b > 0))) == 0;
          return $any(odd) ? $pick(odd, $library_pow(a, b), usual) : usual;
        }}"""


def _rsqrt(dtype: DType, vector: bool) -> str:
    return "$T $NAME($T a) { return 1 / $sqrt(a); }"


MATHS = {"exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "sin": _wave("sin"), "cos": _wave("cos")}
MATHS |= {"tanh": _tanh, "erf": _erf, "rsqrt": _rsqrt, "atan2": _atan2, "pow": _pow}
