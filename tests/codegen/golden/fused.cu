// blur, for sm_90, scheduled by
//   Schedule().tile(y=64, x=64).per_thread(y=4, x=4).place("taps", "parameter").slide("y", "k", into="row")
//     .stage("rows", "registers", at="row").vectorize("x").on("rows").compute_at("shared")
//     .per_thread(y=2, x=8).unroll("k").reorder("y", "k", "x").stage("image", "shared", copy="async")
//     .stage("image", "registers", at="y")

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
struct taps_values { float at[5]; };

// Launch on a grid of ((W + 63) // 64, (H + 63) // 64) blocks of 272 threads.
extern "C" __global__ void __launch_bounds__(272)
blur_kernel(const float* __restrict__ image, const __grid_constant__ taps_values taps,
    float* __restrict__ blur, int H, int W) {
  alignas(16) __shared__ float image_tile[68][72];
  alignas(16) __shared__ float rows_tile[68][64];
  const int y_block = blockIdx.y;
  const int x_block = blockIdx.x;
  const int thread = threadIdx.x;

  // Copy 68x72 elements of image to shared memory.
  const int top = y_block * 64 - 2;
  const int left = x_block * 64 - 4;
  if (top >= 0 && left >= 0 && top + 68 <= H && left + 72 <= W) {
    if (thread < 270) {
      #pragma unroll
      for (int first_row = 0; first_row < 68; first_row += 15)
        if (first_row + thread / 18 < 68) {
          const int row = first_row + thread / 18;
          const int column = thread % 18 * 4;
          async_copy<16>(&image_tile[row][column], &image[(top + row) * W + left + column]);
        }
    }
  } else {
    if (thread < 270) {
      const int column = thread % 18 * 4;
      #pragma unroll 1
      for (int row = thread / 18; row < 68; row += 15)
        if (left + column >= 0 && left + column + 4 <= W)
          async_copy<16>(&image_tile[row][column], &image[reflect(top + row, H) * W + left + column]);
    }
    // The elements past a row's last whole vector go one by one, and on round to those before its first.
    if (thread < 68) {
      const int before = nearest(-left, 73);
      #pragma unroll 1
      for (int step = nearest(W / 4 * 4 - left, 73) - before; step < 72; ++step) {
        const int column = (before + step) % 72;
        async_copy<4>(&image_tile[thread][column],
            &image[reflect(top + thread, H) * W + reflect(left + column, W)]);
      }
    }
  }
  async_wait();
  __syncthreads();

  // Compute 68x64 elements of rows in shared memory.
  const int y_thread = thread / 8;
  const int x_thread = thread % 8;
  #pragma unroll
  for (int y = 0; y < 2; ++y) {
    float rows_sum[8] = {};
    // Copy 16 elements of image to registers.
    alignas(16) float image_window[16];
    #pragma unroll
    for (int column = 0; column < 16; column += 4)
      *(float4*)&image_window[column] = *(const float4*)&image_tile[y_thread * 2 + y][x_thread * 8 + column];
    #pragma unroll
    for (int k = 0; k < 5; ++k)
      #pragma unroll
      for (int x = 0; x < 8; ++x)
        rows_sum[x] += image_window[x + k + 2] * taps.at[k];
    // Store the thread's 8 results.
    #pragma unroll
    for (int x = 0; x < 8; ++x)
      rows_tile[y_thread * 2 + y][x_thread * 8 + x] = rows_sum[x];
  }
  __syncthreads();

  // Compute blur.
  if (thread < 256) {
    const int y_thread_2 = thread / 16;
    const int x_thread_2 = thread % 16;
    const int first_y = y_block * 64 + y_thread_2 * 4;
    const int first_x = x_block * 64 + x_thread_2 * 4;
    alignas(16) float blur_sum[4][4] = {};
    #pragma unroll
    for (int row = 0; row < 8; ++row) {
      // Copy 4 elements of rows to registers.
      alignas(16) float rows_window[4];
      *(float4*)&rows_window[0] = *(const float4*)&rows_tile[y_thread_2 * 4 + row][x_thread_2 * 4];
      #pragma unroll
      for (int y = 0; y < 4; ++y)
        if (row - y >= 0 && row - y < 5) {
          #pragma unroll
          for (int x = 0; x < 4; ++x)
            blur_sum[y][x] += rows_window[x] * taps.at[row - y];
        }
    }
    // Store the thread's 4x4 results.
    #pragma unroll
    for (int y = 0; y < 4; ++y)
      if (first_y + y < H && first_x < W)
        *(float4*)&blur[(first_y + y) * W + first_x] = *(const float4*)&blur_sum[y][0];
  }
}
