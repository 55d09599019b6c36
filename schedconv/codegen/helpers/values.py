"""Types, conversions, borders, and the arithmetic that C lacks."""

from .helper import Helper, gpu_only, helper


def _wrapping(name: str, sign: str) -> Helper:
    return helper(f"""
        template <class T>  // signed overflow is undefined in C
        __device__ inline T {name}(T a, T b) {{ return (unsigned long long)a {sign} (unsigned long long)b; }}""")


def _choosing(name: str, sign: str) -> Helper:
    return helper(f"""
        template <class T>  // NaN if either is
        __device__ inline T {name}(T a, T b) {{ return a {sign} b || a != a ? a : b; }}""")


def _choosing_floats(name: str, sign: str) -> Helper:
    text = f"""
        __device__ inline float {name}(float a, float b) {{  // NaN if either is
        #if __CUDA_ARCH__ >= 800
          asm("{name[:3]}.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
          return a;
        #else
          return a {sign} b || a != a ? a : b;
        #endif
        }}"""
    return helper(text, needs=())


def _to_half(name: str, ctype: str, ptx: str) -> Helper:
    return gpu_only(f"""
        __device__ inline half {name}({ctype} f) {{
          half h;
          asm("cvt.rn.f16.{ptx} %0, %1;" : "=h"(h.bits) : "{ctype[0]}"(f));
          return h;
        }}""")


def _through_float(name: str, ctype: str, widen: str) -> Helper:
    text = f"""
        __device__ inline {ctype} {name}({ctype} a, {ctype} b) {{
          return to_{ctype}({name}(to_float(a), to_float(b)));
        }}"""
    return helper(text, needs=(f"float_{name}", widen, f"to_{ctype}"))


HELPERS = {
    "half": gpu_only("struct half { unsigned short bits; };"),
    "to_float": gpu_only("""
        __device__ inline float to_float(half h) {
          float f;
          asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h.bits));
          return f;
        }"""),
    "to_half": _to_half("to_half", "float", "f32"),
    "double_to_half": _to_half("double_to_half", "double", "f64"),
    "bfloat16": gpu_only("struct bfloat16 { unsigned short bits; };"),
    "bfloat16_to_float": gpu_only(
        "__device__ inline float to_float(bfloat16 b) { return __uint_as_float((unsigned)b.bits << 16); }",
        needs=("bfloat16",),
    ),
    "to_bfloat16": helper("""
        __device__ inline bfloat16 to_bfloat16(float f) {  // to nearest even
          bfloat16 b;
        #if __CUDA_ARCH__ >= 800
          asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(b.bits) : "f"(f));
        #else
          const unsigned bits = __float_as_uint(f);
          b.bits = f != f ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        #endif
          return b;
        }"""),
    "double_to_bfloat16": helper("""
        // An inexact float on the way is made odd, so that it cannot pass for a tie.
        __device__ inline bfloat16 double_to_bfloat16(double d) {
          const float f = d;
          const unsigned toward_zero = __float_as_uint(f) - (fabs((double)f) > fabs(d));
          return to_bfloat16(__uint_as_float(toward_zero | (f != d)));
        }"""),
    "long_to_bfloat16": helper("""
        template <class T>  // the low bits, which a double may drop, are gathered into one that it keeps
        __device__ inline bfloat16 long_to_bfloat16(T n) {
          return double_to_bfloat16(fabs((double)n) > 1e15 && (n & 2047) ? (n & ~T(2047)) | 2048 : n);
        }"""),
    "to_tf32": helper(
        "__device__ inline float to_tf32(float f) { return __uint_as_float(__float_as_uint(f) & 0xffffe000); }"
    ),
    "complex64": helper("struct alignas(8) complex64 { float real, imag; };"),
    "complex128": helper("struct alignas(16) complex128 { double real, imag; };"),
    "Vector": helper("template <class T, int N> struct alignas(N * sizeof(T)) Vector { T at[N]; };"),
    "TensorMap": gpu_only("struct alignas(64) TensorMap { unsigned long long opaque[16]; };"),
    "infinity": helper("__device__ inline float infinity() { return __int_as_float(0x7f800000); }"),
    "not_a_number": helper("__device__ inline float not_a_number() { return __int_as_float(0x7fc00000); }"),
    "floor_div": helper("__device__ inline INDEX floor_div(INDEX i, INDEX n) { return i / n - (i % n < 0); }"),
    "floor_mod": helper("__device__ inline INDEX floor_mod(INDEX i, INDEX n) { return i % n + (i % n < 0) * n; }"),
    "nearest": helper("""
        __device__ inline INDEX nearest(INDEX i, INDEX n) {  // a a a | a b c d | d d d
          return i < 0 ? 0 : i < n ? i : n - 1;
        }"""),
    "reflect": helper("""
        __device__ inline INDEX reflect(INDEX i, INDEX n) {  // c b a | a b c d | d c b
          if (i < 0) i = -1 - i;
          if (i >= 2 * n) i %= 2 * n;
          return i < n ? i : 2 * n - 1 - i;
        }"""),
    "mirror": helper("""
        __device__ inline INDEX mirror(INDEX i, INDEX n) {  // d c b | a b c d | c b a
          if (i < 0) i = -i;
          if (i > 2 * n - 2) i = n > 1 ? i % (2 * n - 2) : 0;
          return i < n ? i : 2 * n - 2 - i;
        }"""),
    "wrap": helper("""
        __device__ inline INDEX wrap(INDEX i, INDEX n) {  // b c d | a b c d | a b c
          if (i < -n || i >= 2 * n) i %= n;
          return i < 0 ? i + n : i < n ? i : i - n;
        }"""),
    "maximum": _choosing("maximum", ">"),
    "minimum": _choosing("minimum", "<"),
    "float_maximum": _choosing_floats("maximum", ">"),
    "float_minimum": _choosing_floats("minimum", "<"),
    "half_maximum": _through_float("maximum", "half", "to_float"),
    "half_minimum": _through_float("minimum", "half", "to_float"),
    "bfloat16_maximum": _through_float("maximum", "bfloat16", "bfloat16_to_float"),
    "bfloat16_minimum": _through_float("minimum", "bfloat16", "bfloat16_to_float"),
    "wrap_add": _wrapping("wrap_add", "+"),
    "wrap_subtract": _wrapping("wrap_subtract", "-"),
    "wrap_multiply": _wrapping("wrap_multiply", "*"),
    "wrap_negative": helper("template <class T> __device__ inline T wrap_negative(T a) { return 0ull - a; }"),
    "wrap_abs": helper("template <class T> __device__ inline T wrap_abs(T a) { return a < 0 ? 0ull - a : a; }"),
    "quotient": helper("""
        template <class T>  // rounds down; 0 where b is
        __device__ inline T quotient(T a, T b) {
          if (b == 0) return 0;
          if (b < 1 && b == T(-1)) return 0ull - a;
          return a / b - (a % b != 0 && (a < 1) != (b < 1));
        }"""),
    "modulo": helper("""
        template <class T>  // has the sign of b; 0 where b is
        __device__ inline T modulo(T a, T b) { return b ? a - (unsigned long long)quotient(a, b) * b : 0; }"""),
    "float_modulo": helper("""
        template <class T>  // has the sign of b
        __device__ inline T float_modulo(T a, T b) {
          const T rest = fmod(a, b);
          if (rest == 0) return b < 0 ? -T(0) : T(0);
          return (rest < 0) != (b < 0) ? rest + b : rest;
        }"""),
    "left_shift": helper("""
        template <class T>
        __device__ inline T left_shift(T a, T n) {
          return (unsigned long long)n < 8 * sizeof(T) ? (unsigned long long)a << n : 0;
        }"""),
    "right_shift": helper("""
        template <class T>
        __device__ inline T right_shift(T a, T n) {
          return (unsigned long long)n < 8 * sizeof(T) ? a >> n : a >> (8 * sizeof(T) - 1) >> 1;
        }"""),
    "atomic_add": helper(
        """
        template <class T> __device__ inline void atomic_add(T* total, T term) { atomicAdd(total, term); }
        __device__ inline void atomic_add(long long* total, long long term) {
          atomicAdd((unsigned long long*)total, (unsigned long long)term);
        }""",
        needs=(),
    ),
    "to_integer": helper("""
        template <class T, class F>  // truncates and clamps; NaN gives 0
        __device__ inline T to_integer(F v, T low, T high) {
          return v != v ? 0 : v <= low ? low : v >= high ? high : T(v);
        }"""),
}
