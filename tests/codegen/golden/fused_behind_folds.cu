// energy, for sm_90, scheduled by
//   Schedule().tile(y=8, x=32).on("slope").compute_at("shared")

__device__ inline int reflect(int i, int n) {  // c b a | a b c d | d c b
  if (i < 0) i = -1 - i;
  if (i >= 2 * n) i %= 2 * n;
  return i < n ? i : 2 * n - 1 - i;
}

// Launch on a grid of ((W + 31) // 32, (H + 7) // 8) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
energy_kernel(const float* __restrict__ planes, float* __restrict__ energy, int H, int W) {
  __shared__ float slope_tile[10][32];
  const int y_block = blockIdx.y;
  const int x_block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute 10x32 elements of slope in shared memory.
  const int slope_top = y_block * 8 - 1;
  for (int element = thread; element < 320; element += 256) {
    const int y = element / 32;
    const int x = element % 32;
    const int slope_y = slope_top + y;
    const int slope_x = x_block * 32 + x;
    float slope_sum = 0.0f;
    for (int k = 0; k < 3; ++k)
      if (slope_x < W && slope_y >= 0 && slope_y < H) {
        const float grey = planes[reflect(slope_y + k - 1, H) * W + slope_x]
            + planes[H * W + reflect(slope_y + k - 1, H) * W + slope_x];
        slope_sum += grey;
      }
    slope_tile[y][x] = slope_sum;
  }

  // Repeat the elements of slope past its edge.
  if (!(slope_top >= 0 && slope_top + 10 <= H)) {
    __syncthreads();
    if (thread < 64) {
      const int side = thread / 32;
      const int column = thread % 32;
      const int row = side - slope_top + side * H - 1;
      const int source_row = reflect(side + side * H - 1, H) - slope_top;
      if (row >= 0 && row < 10 && source_row >= 0 && source_row < 10)
        slope_tile[row][column] = slope_tile[source_row][column];
    }
  }
  __syncthreads();

  // Compute energy.
  const int y = thread / 32;
  const int x = thread % 32;
  const int energy_y = y_block * 8 + y;
  const int energy_x = x_block * 32 + x;
  if (energy_y < H && energy_x < W) {
    float energy_sum = 0.0f;
    float energy_sum_2 = 0.0f;
    for (int k = 0; k < 3; ++k) {
      const float slope_value = slope_tile[y + k][x];
      energy_sum += slope_value * slope_value;
      energy_sum_2 += slope_value * 2.0f;
    }
    energy[energy_y * W + energy_x] = energy_sum + energy_sum_2;
  }
}
