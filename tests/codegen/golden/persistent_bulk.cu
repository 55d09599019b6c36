// blur, for sm_90, scheduled by
//   Schedule().tile(y=32, x=192).per_thread(y=4, x=12).place("weights", "parameter")
//     .stage("image", "shared", copy="bulk").reorder("ky", "y", "kx", "x").unroll("kx").unroll("ky", by=1)
//     .stage("image", "registers", at="y", vector=4).vectorize("x").persist()

struct half { unsigned short bits; };
__device__ inline float to_float(half h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h.bits));
  return f;
}
template <class T, int N> struct alignas(N * sizeof(T)) Vector { T at[N]; };
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
__device__ inline int floor_div(int i, int n) { return i / n - (i % n < 0); }
__device__ inline int nearest(int i, int n) {  // a a a | a b c d | d d d
  return i < 0 ? 0 : i < n ? i : n - 1;
}
__device__ inline unsigned shared_address(void* element) { return __cvta_generic_to_shared(element); }
template <int BYTES>  // lands by the next async_wait
__device__ inline void async_copy(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES));
}
__device__ inline void async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Asks the copy engine for the box at this corner; it reports to `arrived`.
__device__ inline void bulk_copy(void* tile, int bytes, const TensorMap& map, unsigned long long& arrived,
                                 int at0, int at1) {
  const unsigned mbarrier = shared_address(&arrived);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"
               "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4}], [%2];"
               ::"r"(shared_address(tile)), "l"(&map), "r"(mbarrier),
               "r"(at1), "r"(at0) : "memory");
}
__device__ inline void bulk_wait(unsigned long long& arrived) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
               "@!done bra AGAIN; mbarrier.inval.shared.b64 [%0]; }"
               ::"r"(shared_address(&arrived)) : "memory");
}
struct weights_values { float at[5][5]; };

// Launch as many blocks of 128 threads as fit the chip, up to (H + 31) // 32 * ((W + 191) // 192).
extern "C" __global__ void __launch_bounds__(128)
blur_kernel(const __grid_constant__ TensorMap image_map, const half* __restrict__ image,
    const __grid_constant__ weights_values weights, float* __restrict__ blur, int H, int W) {
  alignas(128) __shared__ half image_tile[36][208];
  __shared__ unsigned long long image_arrived;
  const int blocks = gridDim.x;
  const int block = blockIdx.x;
  const int turns = floor_div((H + 31) / 32 * ((W + 191) / 192) - block - 1, blocks) + 1;
  const int thread = threadIdx.x;

  // Compute blur.
  const int y_thread = thread / 16;
  const int x_thread = thread % 16;
  for (int turn = 0; turn < turns; ++turn) {
    const int tile = turn * blocks + block;
    const int y_block = tile / ((W + 191) / 192) % ((H + 31) / 32);
    const int x_block = tile % ((W + 191) / 192);
    const int first_y = y_block * 32 + y_thread * 4;
    const int first_x = x_block * 192 + x_thread * 12;
    __syncthreads();
    // Copy 36x208 elements of image to shared memory.
    if (y_block * 32 - 2 >= 0 && x_block * 192 - 8 >= 0 && y_block * 32 + 34 <= H
        && x_block * 192 + 200 <= W) {
      if (thread == 0)
        bulk_copy(image_tile, sizeof image_tile, image_map, image_arrived, y_block * 32 - 2,
            x_block * 192 - 8);
    } else {
      if (thread < 104) {
        const int column = thread % 26 * 8;
        #pragma unroll 1
        for (int row = thread / 26; row < 36; row += 4)
          if (x_block * 192 + column - 8 >= 0 && x_block * 192 + column <= W)
            async_copy<16>(&image_tile[row][column],
                &image[nearest(y_block * 32 + row - 2, H) * W + x_block * 192 + column - 8]);
      }
      // The elements past a row's last whole vector go one by one, and on round to those before its first.
      if (thread < 108) {
        const int row = thread / 3;
        const int lane = thread % 3;
        const int before = nearest(8 - x_block * 192, 209);
        #pragma unroll 1
        for (int step = nearest(W / 8 * 8 - x_block * 192 + 8, 209) - before + lane; step < 208; step += 3) {
          const int column = (before + step) % 208;
          image_tile[row][column] =
              image[nearest(y_block * 32 + row - 2, H) * W + nearest(x_block * 192 + column - 8, W)];
        }
      }
    }
    alignas(16) float blur_sum[4][12] = {};
    if (y_block * 32 - 2 >= 0 && x_block * 192 - 8 >= 0 && y_block * 32 + 34 <= H
        && x_block * 192 + 200 <= W && thread == 0)
      bulk_wait(image_arrived);
    async_wait();
    __syncthreads();
    #pragma unroll 1
    for (int ky = 0; ky < 5; ++ky)
      #pragma unroll
      for (int y = 0; y < 4; ++y) {
        // Copy 20 elements of image to registers.
        alignas(8) half image_window[20];
        #pragma unroll
        for (int column = 0; column < 20; column += 4)
          *(Vector<half, 4>*)&image_window[column] =
              *(const Vector<half, 4>*)&image_tile[y_thread * 4 + y + ky][x_thread * 12 + column + 4];
        #pragma unroll
        for (int kx = 0; kx < 5; ++kx)
          #pragma unroll
          for (int x = 0; x < 12; ++x)
            blur_sum[y][x] += to_float(image_window[x + kx + 2]) * weights.at[ky][kx];
      }
    // Store the thread's 4x12 results.
    #pragma unroll
    for (int y = 0; y < 4; ++y)
      if (first_y + y < H) {
        #pragma unroll
        for (int x = 0; x < 12; x += 4)
          if (first_x + x < W)
            *(float4*)&blur[(first_y + y) * W + first_x + x] = *(const float4*)&blur_sum[y][x];
      }
  }
}
