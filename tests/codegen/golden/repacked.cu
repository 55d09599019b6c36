// act, for sm_90, scheduled by
//   Schedule().tile(x=64).stage("weights", "global", order=(1, 2, 3, 0))

__device__ inline float maximum(float a, float b) {  // NaN if either is
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// Launch on a grid of (3) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
weights_packed_kernel(const float* __restrict__ weights, float* __restrict__ weights_packed) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute weights_packed.
  const int out_c = block * 2 + thread / 128;
  const int out_ky = thread / 2 % 64 / 3;
  const int out_kx = thread / 2 % 64 % 3;
  if (thread / 2 % 64 < 9 && thread % 2 < 1 && block * 256 + thread < 640) {
    alignas(16) float weights_packed_vector[4];
    #pragma unroll
    for (int element = 0; element < 4; ++element)
      weights_packed_vector[element] = weights[((element * 5 + out_c) * 3 + out_ky) * 3 + out_kx];
    *(float4*)&weights_packed[((out_c * 3 + out_ky) * 3 + out_kx) * 4] =
        *(const float4*)&weights_packed_vector[0];
  }
}

// Launch on a grid of ((W + 63) // 64, H, 4) blocks of 64 threads.
extern "C" __global__ void __launch_bounds__(64)
act_kernel(const float* __restrict__ image, const float* __restrict__ weights_packed,
    float* __restrict__ act, int H, int W) {
  const int f = blockIdx.z;
  const int y = blockIdx.y;
  const int x_block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute act.
  const int act_x = x_block * 64 + thread;
  if (act_x < W) {
    float act_sum = 0.0f;
    for (int c = 0; c < 5; ++c)
      for (int ky = 0; ky < 3; ++ky)
        for (int kx = 0; kx < 3; ++kx) {
          const int image_y = y + ky - 1;
          const int image_x = act_x + kx - 1;
          const float image_value = image_y >= 0 && image_y < H && image_x >= 0 && image_x < W
              ? image[(c * H + image_y) * W + image_x] : 0.0f;
          act_sum += image_value * weights_packed[((c * 3 + ky) * 3 + kx) * 4 + f];
        }
    act[(f * H + y) * W + act_x] = maximum(act_sum, 0.0f);
  }
}
