// blur, for sm_90, scheduled by
//   Schedule().tile(y=32, x=32).place("weights", "constant").stage("image", "shared")

__constant__ float weights_constant[5][5];

// Launch on a grid of ((W + 31) // 32, (H + 31) // 32) blocks of 1024 threads.
extern "C" __global__ void __launch_bounds__(1024)
blur_kernel(const float* __restrict__ image, float* __restrict__ blur, int H, int W) {
  alignas(16) __shared__ float image_tile[36][40];
  const int y_block = blockIdx.y;
  const int x_block = blockIdx.x;
  const int thread = threadIdx.x;

  // Copy 36x40 elements of image to shared memory.
  const int top = y_block * 32 - 2;
  const int left = x_block * 32 - 4;
  if (top >= 0 && left >= 0 && top + 36 <= H && left + 40 <= W) {
    if (thread < 360) {
      const int row = thread / 10;
      const int column = thread % 10 * 4;
      *(float4*)&image_tile[row][column] = *(const float4*)&image[(top + row) * W + left + column];
    }
  } else if (thread < 1000) {
    const int column = thread % 40;
    for (int row = thread / 40; row < 36; row += 25) {
      const int source_row = top + row;
      const int source_column = left + column;
      image_tile[row][column] = source_row >= 0 && source_row < H && source_column >= 0
          && source_column < W ? image[source_row * W + source_column] : 0.0f;
    }
  }
  __syncthreads();

  // Compute blur.
  const int y = thread / 32;
  const int x = thread % 32;
  const int blur_y = y_block * 32 + y;
  const int blur_x = x_block * 32 + x;
  if (blur_y < H && blur_x < W) {
    float blur_sum = 0.0f;
    for (int ky = 0; ky < 5; ++ky)
      for (int kx = 0; kx < 5; ++kx)
        blur_sum += image_tile[y + ky][x + kx + 2] * weights_constant[ky][kx];
    blur[blur_y * W + blur_x] = blur_sum;
  }
}
