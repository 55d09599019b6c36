// act, for sm_90, scheduled by
//   Schedule().tile(y=8, x=32).slice(c=1).stage("image", "shared", vector=1)

__device__ inline float maximum(float a, float b) {  // NaN if either is
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// Launch on a grid of ((W + 31) // 32, (H + 7) // 8, 4) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
act_kernel(const float* __restrict__ image, const float* __restrict__ weights, float* __restrict__ act,
    int H, int W) {
  __shared__ float image_tile[10][34];
  const int f = blockIdx.z;
  const int y_block = blockIdx.y;
  const int x_block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute act.
  const int y = thread / 32;
  const int x = thread % 32;
  const int act_y = y_block * 8 + y;
  const int act_x = x_block * 32 + x;
  float act_sum = 0.0f;
  for (int c_slice = 0; c_slice < 5; ++c_slice) {
    __syncthreads();
    // Copy 10x34 elements of image to shared memory.
    const int start_y = y_block * 8 - 1;
    const int start_x = x_block * 32 - 1;
    if (start_y >= 0 && start_x >= 0 && start_y + 10 <= H && start_x + 34 <= W) {
      if (thread < 238) {
        #pragma unroll
        for (int first_element_y = 0; first_element_y < 10; first_element_y += 7)
          if (first_element_y + thread / 34 < 10) {
            const int element_y = first_element_y + thread / 34;
            const int element_x = thread % 34;
            image_tile[element_y][element_x] =
                image[(c_slice * H + start_y + element_y) * W + start_x + element_x];
          }
      }
    } else if (thread < 238) {
      const int element_x = thread % 34;
      for (int element_y = thread / 34; element_y < 10; element_y += 7) {
        const int source_y = start_y + element_y;
        const int source_x = start_x + element_x;
        image_tile[element_y][element_x] = source_y >= 0 && source_y < H && source_x >= 0 && source_x < W
            ? image[(c_slice * H + source_y) * W + source_x] : 0.0f;
      }
    }
    __syncthreads();
    if (act_y < H && act_x < W) {
      for (int ky = 0; ky < 3; ++ky)
        for (int kx = 0; kx < 3; ++kx)
          act_sum += image_tile[y + ky][x + kx] * weights[((f * 5 + c_slice) * 3 + ky) * 3 + kx];
    }
  }
  if (act_y < H && act_x < W)
    act[(f * H + act_y) * W + act_x] = maximum(act_sum, 0.0f);
}
