// diagonal, for sm_90, scheduled by
//   Schedule().tile(i=4, j=4).stage("cube", "global", order=(2, 0, 1)).stage("cube", "shared")

// Launch on a grid of (1) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
cube_packed_kernel(const float* __restrict__ cube, float* __restrict__ cube_packed) {
  const int thread = threadIdx.x;

  // Compute cube_packed.
  const int out_k = thread / 16;
  const int out_i = thread / 4 % 4;
  const int out_i2 = thread % 4;
  if (thread < 64)
    cube_packed[(out_k * 4 + out_i) * 4 + out_i2] = cube[(out_i * 4 + out_i2) * 4 + out_k];
}

// Launch on a grid of (1) blocks of 16 threads.
extern "C" __global__ void __launch_bounds__(16)
diagonal_kernel(const float* __restrict__ cube_packed, float* __restrict__ diagonal) {
  alignas(16) __shared__ float cube_tile[4][4][4];
  const int thread = threadIdx.x;

  // Copy 4x4x4 elements of cube to shared memory.
  const int column = thread * 4;
  *(float4*)&((float*)cube_tile)[column] = *(const float4*)&cube_packed[column];
  __syncthreads();

  // Compute diagonal.
  const int i = thread / 4;
  const int j = thread % 4;
  float diagonal_sum = 0.0f;
  for (int k = 0; k < 4; ++k)
    diagonal_sum += cube_tile[k][i][i];
  diagonal[i * 4 + j] = diagonal_sum;
}
