// conv, for sm_90, scheduled by
//   Schedule().split("y", 3, outer="yb").split("x", 13, outer="xb").fuse("y", "x", into="pixel", pitch=15)
//     .split("f", 64, outer="group").split("group", 1, outer="fb").split("f", 2, inner="e")
//     .split("f", 2, inner="half").split("f", 4, inner="quad").fuse("f", "half", "quad", "e", into="row")
//     .split("c", 32, outer="chunk").split("c", 16, outer="c16").blocks("n", "yb", "xb", "fb")
//     .threads("group").reorder("chunk", "ky", "kx", "c16").unroll("ky", "kx", "c16")
//     .mma("row", "pixel", "c").stage("image", "shared", at="chunk", copy="bulk").pipeline("chunk", 2)
//     .stage("weights", "global", gather=("ky", "kx", "fb", "group", "row", "chunk", "c16", "c"))
//     .stage("weights", "shared", at="kx", per="group", copy="bulk").pipeline("kx", 4)

struct half { unsigned short bits; };
__device__ inline half to_half(float f) {
  half h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f));
  return h;
}
template <class T, int N> struct alignas(N * sizeof(T)) Vector { T at[N]; };
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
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
// Asks the copy engine for the box at this corner; it reports to `arrived`.
__device__ inline void bulk_copy(void* tile, int bytes, const TensorMap& map, unsigned long long (&arrived)[2],
                                 int at0, int at1, int at2, int at3, int at4) {
  const unsigned mbarrier = shared_address(&arrived);
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
               ::"r"(shared_address(tile)), "l"(&map), "r"(mbarrier),
               "r"(at4), "r"(at3), "r"(at2), "r"(at1), "r"(at0) : "memory");
}
__device__ inline void ring_wait(unsigned long long (&arrived)[2]) {
  const unsigned phase = arrived[1];
  arrived[1] = !phase;
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
               "@!done bra AGAIN; }" ::"r"(shared_address(&arrived)), "r"(phase) : "memory");
}
__device__ inline int thread_index() {  // the mask tells the compiler that no division need mind its sign
  return threadIdx.x & 1023;
}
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
// Transposes each 8 x 8 block of a warp's accumulators. The instruction moves 16 bits, so the halves go apart.
template <class T>
__device__ inline void transpose_blocks(T& accumulators) {
  unsigned* words = (unsigned*)&accumulators;
  #pragma unroll
  for (int n = 0; n < sizeof accumulators / 4; n += 2) {
    unsigned low = __byte_perm(words[n], words[n + 1], 0x5410);
    unsigned high = __byte_perm(words[n], words[n + 1], 0x7632);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(low));
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(high));
    words[n] = __byte_perm(low, high, 0x5410), words[n + 1] = __byte_perm(low, high, 0x7632);
  }
}
// d += a times the transpose of b, for 64 x 48 accumulators.
__device__ inline void wgmma(float (&d)[2][12], Descriptor<half> a, Descriptor<half> b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, "
      "%11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, %24, %25, 1, 1, 1, 0, 0; "
      : "+f"(d[0][0]), "+f"(d[0][1]), "+f"(d[1][0]), "+f"(d[1][1]), "+f"(d[0][2]), "+f"(d[0][3]),
        "+f"(d[1][2]), "+f"(d[1][3]), "+f"(d[0][4]), "+f"(d[0][5]), "+f"(d[1][4]), "+f"(d[1][5]),
        "+f"(d[0][6]), "+f"(d[0][7]), "+f"(d[1][6]), "+f"(d[1][7]), "+f"(d[0][8]), "+f"(d[0][9]),
        "+f"(d[1][8]), "+f"(d[1][9]), "+f"(d[0][10]), "+f"(d[0][11]), "+f"(d[1][10]), "+f"(d[1][11])
      : "l"(a.bits), "l"(b.bits));
}

// Launch on a grid of (27) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
weights_packed_kernel(const half* __restrict__ weights, half* __restrict__ weights_packed) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute weights_packed.
  const int out_ky = block / 9;
  const int out_kx = block / 3 % 3;
  const int out_chunk = block % 3;
  const int out_row = thread / 4;
  const int first_c = thread % 4 * 8;
  alignas(16) half weights_packed_vector[8];
  #pragma unroll
  for (int element = 0; element < 8; ++element)
    weights_packed_vector[element] =
        weights[(((thread / 64 * 16 + thread / 8 % 4 * 4 + thread / 32 % 2 * 2 + out_row % 2) * 3
        + out_ky) * 3 + out_kx) * 96 + out_chunk * 32 + first_c + element];
  *(Vector<half, 8>*)&weights_packed[(((out_ky * 3 + out_kx) * 3 + out_chunk) * 64 + out_row) * 32
      + first_c] = *(const Vector<half, 8>*)&weights_packed_vector[0];
}

// Launch on a grid of (5) blocks of 128 threads.
// A block needs 26720 bytes of dynamic shared memory.
extern "C" __global__ void __launch_bounds__(128)
conv_kernel(const __grid_constant__ TensorMap image_map,
    const __grid_constant__ TensorMap weights_packed_map, const float* __restrict__ bias,
    half* __restrict__ conv) {
  extern __shared__ __align__(1024) char arena[];
  const Copies<half[5][15][32], 5120> image_tile_copies{arena};
  const Copies<half[64][32], 4096> weights_tile_copies{arena + 10240};
  const Copies<unsigned long long[2], 16> image_arrived_copies{arena + 26624};
  const Copies<unsigned long long[2], 16> weights_packed_arrived_copies{arena + 26656};
  const int yb = blockIdx.x;
  const int thread = thread_index();

  // Set up the mbarriers of the rings' bulk copies.
  if (thread < 2) {
    auto& image_arrived = image_arrived_copies[thread];
    init_mbarrier(image_arrived);
  }
  if (thread < 4) {
    auto& weights_packed_arrived = weights_packed_arrived_copies[thread];
    init_mbarrier(weights_packed_arrived);
  }
  __syncthreads();

  // Compute conv.
  const int warp = thread / 32;
  const int lane = thread % 32;
  const int first_y = yb * 3;
  float conv_sum[2][12] = {};

  auto fill_image_tile = [&](int chunk, int copy) {
    auto& image_tile = image_tile_copies[copy];
    auto& image_arrived = image_arrived_copies[copy];
    // Copy 5x15x32 elements of image to shared memory.
    if (thread == 0)
      bulk_copy(image_tile, sizeof image_tile, image_map, image_arrived, 0, first_y - 1, -1, chunk * 32);
  };

  // Start to fill the first of 2 buffers.
  fill_image_tile(0, 0);

  auto fill_weights_tile = [&](int chunk, int ky, int kx, int copy) {
    auto& weights_tile = weights_tile_copies[copy];
    auto& weights_packed_arrived = weights_packed_arrived_copies[copy];
    // Copy 64x32 elements of weights to shared memory.
    if (thread == 32)
      bulk_copy(weights_tile, sizeof weights_tile, weights_packed_map, weights_packed_arrived, ky, kx, 0,
          chunk * 64, 0);
  };

  // Start to fill 2 buffers.
  for (int step = 0; step < 2; ++step)
    fill_weights_tile(0, 0, step, step);
  for (int chunk = 0; chunk < 3; ++chunk) {
    // Wait for this step's buffers.
    auto& image_arrived = image_arrived_copies[chunk % 2];
    if (thread == 0)
      ring_wait(image_arrived);
    __syncthreads();
    // Start to fill those of the next step.
    if (chunk + 1 < 3) {
      const int next_chunk = chunk + 1;
      fill_image_tile(next_chunk, next_chunk % 2);
    }
    auto& image_tile = image_tile_copies[chunk % 2];
    #pragma unroll
    for (int ky = 0; ky < 3; ++ky)
      #pragma unroll
      for (int kx = 0; kx < 3; ++kx) {
        // Wait for this step's buffers.
        auto& weights_packed_arrived = weights_packed_arrived_copies[(chunk * 9 + ky * 3 + kx) % 4];
        if (thread == 32)
          ring_wait(weights_packed_arrived);
        __syncthreads();
        // Start to fill those of the step 2 ahead.
        if (chunk * 9 + ky * 3 + kx + 2 < 27)
          fill_weights_tile(chunk + (ky + (kx + 2) / 3) / 3, (ky + (kx + 2) / 3) % 3, (kx + 2) % 3,
              (chunk * 9 + ky * 3 + kx + 2) % 4);
        auto& weights_tile = weights_tile_copies[(chunk * 9 + ky * 3 + kx) % 4];
        wgmma_fence(conv_sum);
        #pragma unroll
        for (int c16 = 0; c16 < 2; ++c16)
          wgmma(conv_sum, descriptor<64, 512>(weights_tile, weights_tile[0][c16 * 16]),
              descriptor<64, 512>(image_tile, image_tile[ky][kx][c16 * 16]));
        wgmma_commit();
        wgmma_wait<1>();
      }
    wgmma_wait<0>();
  }
  wgmma_wait<0>(conv_sum);
  transpose_blocks(conv_sum);

  // Store the thread's 4x6 results.
  #pragma unroll
  for (int pixel = 0; pixel < 6; ++pixel)
    if (first_y + (pixel * 8 + lane / 4) / 15 < 13 && (pixel * 8 + lane / 4) % 15 < 13
        && pixel * 8 + lane / 4 < 43) {
      alignas(8) half conv_vector[4];
      #pragma unroll
      for (int element = 0; element < 4; ++element)
        conv_vector[element] = to_half(maximum(conv_sum[element / 2][pixel * 2 + element % 2]
            + bias[warp * 16 + lane % 4 * 4 + element], 0.0f));
      *(Vector<half, 4>*)&conv[((first_y + (pixel * 8 + lane / 4) / 15) * 13
          + (pixel * 8 + lane / 4) % 15) * 64 + warp * 16 + lane % 4 * 4] =
          *(const Vector<half, 4>*)&conv_vector[0];
    }
}
