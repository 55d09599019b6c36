// result, for sm_90, scheduled by
//   Schedule()

struct half { unsigned short bits; };
__device__ inline float to_float(half h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h.bits));
  return f;
}
__device__ inline half to_half(float f) {
  half h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f));
  return h;
}
__device__ inline float maximum(float a, float b) {  // NaN if either is
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
__device__ inline float minimum(float a, float b) {  // NaN if either is
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}
__device__ inline half maximum(half a, half b) {
  return to_half(maximum(to_float(a), to_float(b)));
}
__device__ inline half minimum(half a, half b) {
  return to_half(minimum(to_float(a), to_float(b)));
}

// Launch on a grid of ((N + 255) // 256) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
result_kernel(const half* __restrict__ a, const half* __restrict__ b, half* __restrict__ result, int N) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute result.
  const int result_i = block * 256 + thread;
  if (result_i < N) {
    const half b_value = b[result_i];
    result[result_i] = minimum(maximum(a[result_i], b_value), b_value);
  }
}
