// conv, for sm_90, scheduled by
//   Schedule().split("y", 8, outer="yb").split("x", 8, outer="xb").blocks("n", "yb", "xb").persist()
//     .split("turn", 2, inner="group").threads("group").split("y", 8, outer="py").split("x", 8, outer="px")
//     .fuse("y", "x", into="pixel").split("f", 2, inner="e").split("f", 4, inner="run")
//     .split("f", 4, inner="quad").fuse("f", "run", "quad", "e", into="column").split("c", 16, outer="c16")
//     .reorder("turn", "ky", "kx", "c16", "py", "px").unroll("ky", "kx", "c16").mma("pixel", "column", "c")
//     .stage("weights", "global", gather=("ky", "kx", "column", "c16", "c"))
//     .stage("weights", "shared", copy="bulk").stage("bias", "registers", gather=("column",))
//     .stage("image", "shared", at="turn", per="group", copy="bulk").pipeline("turn", 2)

struct half { unsigned short bits; };
__device__ inline half to_half(float f) {
  half h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f));
  return h;
}
template <class T, int N> struct alignas(N * sizeof(T)) Vector { T at[N]; };
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
__device__ inline int floor_div(int i, int n) { return i / n - (i % n < 0); }
__device__ inline float maximum(float a, float b) {  // NaN if either is
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
__device__ inline unsigned shared_address(void* element) { return __cvta_generic_to_shared(element); }
template <class T, int BYTES_APART>  // of a buffer in shared memory, for a ring's steps or a block's teams
struct Copies {
  char* first;
  __device__ T& operator[](int copy) const { return *(T*)(first + copy * BYTES_APART); }
};
template <int THREADS>  // a barrier for each run of this many threads
__device__ inline void sync_warps(int first) {
  asm volatile("bar.sync %0, %1;" ::"r"(first + threadIdx.x / THREADS), "n"(THREADS) : "memory");
}
// Asks the copy engine for the box at this corner; it reports to `arrived`.
__device__ inline void bulk_copy(void* tile, int bytes, const TensorMap& map, unsigned long long& arrived,
                                 int at0, int at1, int at2, int at3) {
  const unsigned mbarrier = shared_address(&arrived);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"
               "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(shared_address(tile)), "l"(&map), "r"(mbarrier),
               "r"(at3), "r"(at2), "r"(at1), "r"(at0) : "memory");
}
__device__ inline void init_mbarrier(unsigned long long (&arrived)[2]) {  // a barrier, and its next phase
  arrived[1] = 0;
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"
               ::"r"(shared_address(&arrived)) : "memory");
}
// Asks the copy engine for the box at this corner; it reports to `arrived`.
__device__ inline void bulk_copy(void* tile, int bytes, const TensorMap& map, unsigned long long (&arrived)[2],
                                 int at0, int at1, int at2, int at3) {
  const unsigned mbarrier = shared_address(&arrived);
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(shared_address(tile)), "l"(&map), "r"(mbarrier),
               "r"(at3), "r"(at2), "r"(at1), "r"(at0) : "memory");
}
__device__ inline void ring_wait(unsigned long long (&arrived)[2]) {
  const unsigned phase = arrived[1];
  arrived[1] = !phase;
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
               "@!done bra AGAIN; }" ::"r"(shared_address(&arrived)), "r"(phase) : "memory");
}
__device__ inline void bulk_wait(unsigned long long& arrived) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
               "@!done bra AGAIN; mbarrier.inval.shared.b64 [%0]; }"
               ::"r"(shared_address(&arrived)) : "memory");
}
__device__ inline int thread_index() {  // the mask tells the compiler that no division need mind its sign
  return threadIdx.x & 1023;
}
__device__ inline int same_in_warp(int value) { return __shfl_sync(~0u, value, 0) & 1023; }
template <class T> struct Descriptor { unsigned long long bits; };
// Of a swizzled matrix, whose rows come in groups of 8. The tile's own part of it is worked out only once.
template <int ROW_BYTES, int GROUP_BYTES, class T>
__device__ inline Descriptor<T> descriptor(void* tile, T& first) {
  constexpr unsigned long long swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  const unsigned start = shared_address(tile) / 16 + (1 << 16) + unsigned((char*)&first - (char*)tile) / 16;
  return {start | GROUP_BYTES / 16ull << 32 | swizzle << 62};
}
// Keeps the compiler from moving a use of these registers across this point.
[[maybe_unused]] __device__ inline void pin(float& element) { asm volatile("" : "+f"(element)::"memory"); }
[[maybe_unused]] __device__ inline void pin(int& element) { asm volatile("" : "+r"(element)::"memory"); }
template <class T, int N>
__device__ inline void pin(T (&elements)[N]) {
  #pragma unroll
  for (int n = 0; n < N; ++n) pin(elements[n]);
}
template <class... T>  // hands these registers to the wgmma after it
__device__ inline void wgmma_fence(T&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LATEST, class... T>  // for all the committed groups of wgmma but the latest few
__device__ inline void wgmma_wait(T&... accumulators) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
  // ptxas 13.0 may read the accumulators ahead of that wait, but moves nothing across a profiler's event.
  if (sizeof...(accumulators)) asm volatile("pmevent 0;" ::: "memory");
  (pin(accumulators), ...);
}
// d += a times the transpose of b, for 64 x 64 accumulators.
__device__ inline void wgmma(float (&d)[2][16], Descriptor<half> a, Descriptor<half> b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, "
      "%11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, "
      "%31}, %32, %33, 1, 1, 1, 0, 0; "
      : "+f"(d[0][0]), "+f"(d[0][1]), "+f"(d[1][0]), "+f"(d[1][1]), "+f"(d[0][2]), "+f"(d[0][3]),
        "+f"(d[1][2]), "+f"(d[1][3]), "+f"(d[0][4]), "+f"(d[0][5]), "+f"(d[1][4]), "+f"(d[1][5]),
        "+f"(d[0][6]), "+f"(d[0][7]), "+f"(d[1][6]), "+f"(d[1][7]), "+f"(d[0][8]), "+f"(d[0][9]),
        "+f"(d[1][8]), "+f"(d[1][9]), "+f"(d[0][10]), "+f"(d[0][11]), "+f"(d[1][10]), "+f"(d[1][11]),
        "+f"(d[0][12]), "+f"(d[0][13]), "+f"(d[1][12]), "+f"(d[1][13]), "+f"(d[0][14]), "+f"(d[0][15]),
        "+f"(d[1][14]), "+f"(d[1][15])
      : "l"(a.bits), "l"(b.bits));
}

// Launch on a grid of (9) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
weights_packed_kernel(const half* __restrict__ weights, half* __restrict__ weights_packed) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute weights_packed.
  const int out_ky = block / 3;
  const int out_kx = block % 3;
  const int out_column = thread / 4;
  const int first_c = thread % 4 * 8;
  alignas(16) half weights_packed_vector[8];
  #pragma unroll
  for (int element = 0; element < 8; ++element)
    weights_packed_vector[element] =
        weights[(((thread / 128 * 32 + thread / 8 % 4 * 8 + thread / 32 % 4 * 2 + out_column % 2) * 3
        + out_ky) * 3 + out_kx) * 32 + first_c + element];
  *(Vector<half, 8>*)&weights_packed[((out_ky * 3 + out_kx) * 64 + out_column) * 32 + first_c] =
      *(const Vector<half, 8>*)&weights_packed_vector[0];
}

// Launch as many blocks of 256 threads as fit the chip, up to 4.
// A block needs 63304 bytes of dynamic shared memory.
extern "C" __global__ void __launch_bounds__(256)
conv_kernel(const __grid_constant__ TensorMap weights_packed_map,
    const __grid_constant__ TensorMap image_map, const float* __restrict__ bias, half* __restrict__ conv) {
  extern __shared__ __align__(1024) char arena[];
  auto& weights_tile = *(half (*)[3][3][64][32])arena;
  const Copies<half[10][10][32], 6656> image_tile_copies{arena + 36864};
  auto& weights_packed_arrived = *(unsigned long long *)(arena + 63232);
  const Copies<unsigned long long[2], 16> image_arrived_copies{arena + 63240};
  const int blocks = gridDim.x;
  const int block = blockIdx.x;
  const int turns = floor_div(3 - block, blocks) + 1;
  const int thread = thread_index();

  // Copy 3x3x64x32 elements of weights to shared memory.
  if (thread == 0)
    bulk_copy(weights_tile, sizeof weights_tile, weights_packed_map, weights_packed_arrived, 0, 0, 0, 0);

  // Set up the mbarriers of the rings' bulk copies.
  if (thread < 4) {
    auto& image_arrived = image_arrived_copies[thread];
    init_mbarrier(image_arrived);
  }
  __syncthreads();

  // Compute conv.
  const int group = same_in_warp(thread / 128);
  const int warp = thread / 32 % 4;
  const int lane = thread % 32;

  // Gather 16 elements of bias in registers.
  alignas(16) float bias_window[16];
  #pragma unroll
  for (int column = 0; column < 16; column += 4)
    *(float4*)&bias_window[column] =
        *(const float4*)&bias[lane % 4 * 8 + column / 4 / 2 * 32 + column / 4 % 2 * 4];

  auto fill_image_tile = [&](int turn, int copy) {
    const int yb = (turn * blocks + (group * blocks + block) / 2) % 2;
    const int xb = (group * blocks + block) % 2;
    auto& image_tile = image_tile_copies[group * 2 + copy];
    auto& image_arrived = image_arrived_copies[group * 2 + copy];
    // Copy 10x10x32 elements of image to shared memory, for each group.
    if (thread % 128 == 32)
      bulk_copy(image_tile, sizeof image_tile, image_map, image_arrived, 0, yb * 8 - 1, xb * 8 - 1, 0);
  };

  // Start to fill the first of 2 buffers.
  fill_image_tile(0, 0);
  if (thread == 0)
    bulk_wait(weights_packed_arrived);
  __syncthreads();
  for (int turn = 0; turn < (turns + 1) / 2; ++turn) {
    const int yb = (turn * blocks + (group * blocks + block) / 2) % 2;
    const int xb = (group * blocks + block) % 2;
    // Wait for this step's buffers.
    auto& image_arrived = image_arrived_copies[group * 2 + turn % 2];
    if (thread % 128 == 32)
      ring_wait(image_arrived);
    sync_warps<128>(1);
    // Start to fill those of the next step.
    if (turn + 1 < (turns + 1) / 2) {
      const int next_turn = turn + 1;
      fill_image_tile(next_turn, next_turn % 2);
    }
    auto& image_tile = image_tile_copies[group * 2 + turn % 2];
    if (turn * 2 + group < turns) {
      float conv_sum[2][16] = {};
      wgmma_fence(conv_sum);
      #pragma unroll
      for (int ky = 0; ky < 3; ++ky)
        #pragma unroll
        for (int kx = 0; kx < 3; ++kx)
          #pragma unroll
          for (int c16 = 0; c16 < 2; ++c16)
            wgmma(conv_sum, descriptor<64, 640>(image_tile, image_tile[ky][kx][c16 * 16]),
                descriptor<64, 512>(weights_tile, weights_tile[ky][kx][0][c16 * 16]));
      wgmma_commit();
      wgmma_wait<0>(conv_sum);
      // Store the thread's 2x16 results.
      #pragma unroll
      for (int pixel = 0; pixel < 2; ++pixel)
        if (yb * 8 + warp * 2 + pixel < 13) {
          #pragma unroll
          for (int column = 0; column < 16; column += 8) {
            alignas(16) half conv_vector[8];
            #pragma unroll
            for (int element = 0; element < 8; ++element)
              conv_vector[element] = to_half(maximum(conv_sum[pixel][column + element]
                  + bias_window[column + element], 0.0f));
            if (xb * 8 + lane / 4 < 13)
              *(Vector<half, 8>*)&conv[((yb * 8 + warp * 2 + pixel) * 13 + xb * 8 + lane / 4) * 64
                  + lane % 4 * 8 + column * 4] = *(const Vector<half, 8>*)&conv_vector[0];
          }
        }
    }
  }
}
