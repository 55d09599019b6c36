// blur, for sm_90, scheduled by
//   Schedule().tile(y=32, x=128).per_thread(y=4, x=4).place("weights", "parameter")
//     .stage("image", "shared", vector=4, copy="async").slide("y", "ky", into="row")
//     .reorder("row", "y", "kx", "x").unroll("kx").stage("image", "registers", at="row", vector=4)
//     .vectorize("x")

__device__ inline int nearest(int i, int n) {  // a a a | a b c d | d d d
  return i < 0 ? 0 : i < n ? i : n - 1;
}
__device__ inline int reflect(int i, int n) {  // c b a | a b c d | d c b
  if (i < 0) i = -1 - i;
  if (i >= 2 * n) i %= 2 * n;
  return i < n ? i : 2 * n - 1 - i;
}
__device__ inline unsigned shared_address(void* element) { return __cvta_generic_to_shared(element); }
template <int BYTES>  // lands by the next async_wait
__device__ inline void async_copy(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES));
}
__device__ inline void async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }
struct weights_values { float at[5][5]; };

// Launch on a grid of ((W + 127) // 128, (H + 31) // 32) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
blur_kernel(const float* __restrict__ image, const __grid_constant__ weights_values weights,
    float* __restrict__ blur, int H, int W) {
  alignas(16) __shared__ float image_tile[36][136];
  const int y_block = blockIdx.y;
  const int x_block = blockIdx.x;
  const int thread = threadIdx.x;

  // Copy 36x136 elements of image to shared memory.
  const int top = y_block * 32 - 2;
  const int left = x_block * 128 - 4;
  if (top >= 0 && left >= 0 && top + 36 <= H && left + 136 <= W) {
    if (thread < 238) {
      #pragma unroll
      for (int first_row = 0; first_row < 36; first_row += 7)
        if (first_row + thread / 34 < 36) {
          const int row = first_row + thread / 34;
          const int column = thread % 34 * 4;
          async_copy<16>(&image_tile[row][column], &image[(top + row) * W + left + column]);
        }
    }
  } else {
    if (thread < 238) {
      const int column = thread % 34 * 4;
      #pragma unroll 1
      for (int row = thread / 34; row < 36; row += 7)
        if (left + column >= 0 && left + column + 4 <= W)
          async_copy<16>(&image_tile[row][column], &image[reflect(top + row, H) * W + left + column]);
    }
    // The elements past a row's last whole vector go one by one, and on round to those before its first.
    if (thread < 108) {
      const int row = thread / 3;
      const int lane = thread % 3;
      const int before = nearest(-left, 137);
      #pragma unroll 1
      for (int step = nearest(W / 4 * 4 - left, 137) - before + lane; step < 136; step += 3) {
        const int column = (before + step) % 136;
        async_copy<4>(&image_tile[row][column],
            &image[reflect(top + row, H) * W + reflect(left + column, W)]);
      }
    }
  }
  async_wait();
  __syncthreads();

  // Compute blur.
  const int y_thread = thread / 32;
  const int x_thread = thread % 32;
  const int first_y = y_block * 32 + y_thread * 4;
  const int first_x = x_block * 128 + x_thread * 4;
  alignas(16) float blur_sum[4][4] = {};
  #pragma unroll
  for (int row = 0; row < 8; ++row) {
    // Copy 12 elements of image to registers.
    alignas(16) float image_window[12];
    #pragma unroll
    for (int column = 0; column < 12; column += 4)
      *(float4*)&image_window[column] =
          *(const float4*)&image_tile[y_thread * 4 + row][x_thread * 4 + column];
    #pragma unroll
    for (int y = 0; y < 4; ++y)
      if (row - y >= 0 && row - y < 5) {
        #pragma unroll
        for (int kx = 0; kx < 5; ++kx)
          #pragma unroll
          for (int x = 0; x < 4; ++x)
            blur_sum[y][x] += image_window[x + kx + 2] * weights.at[row - y][kx];
      }
  }

  // Store the thread's 4x4 results.
  #pragma unroll
  for (int y = 0; y < 4; ++y)
    if (first_y + y < H && first_x < W)
      *(float4*)&blur[(first_y + y) * W + first_x] = *(const float4*)&blur_sum[y][0];
}
