// conv, for sm_80, scheduled by
//   Schedule().tile(y=8, x=16, f=32).persist(teams=1).tensorize(("y", "x"), "f", "c")
//     .stage("weights", "global").stage("weights", "shared").stage("image", "shared", per="team")

struct half { unsigned short bits; };
__device__ inline half to_half(float f) {
  half h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f));
  return h;
}
template <class T, int N> struct alignas(N * sizeof(T)) Vector { T at[N]; };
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
__device__ inline int thread_index() {  // the mask tells the compiler that no division need mind its sign
  return threadIdx.x & 1023;
}
// A warp loads 16 rows of an operand. Each lane names half a row, and gets a word from 4 of those.
__device__ inline void load_first(void* fragment, void* half_row) {
  unsigned* x = (unsigned*)fragment;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[2]), "=r"(x[1]), "=r"(x[3])
               : "r"(shared_address(half_row)) : "memory");
}
// A warp loads 16 rows of an operand. Each lane names half a row, and gets a word from 4 of those.
__device__ inline void load_second(void* fragment, void* half_row) {
  unsigned* x = (unsigned*)fragment;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared_address(half_row)) : "memory");
}
// d += a times the transpose of b, for 64 x 32 accumulators.
__device__ inline void mma(float (&d)[2][8], const half (&a)[2][4], const half (&b)[4][4]) {
  const auto& x = (const unsigned (&)[2][2])a;
  const auto& y = (const unsigned (&)[4][2])b;
  #pragma unroll
  for (int n = 0; n < 4; ++n)
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3}; "
        : "+f"(d[0][2 * n]), "+f"(d[0][2 * n + 1]), "+f"(d[1][2 * n]), "+f"(d[1][2 * n + 1])
        : "r"(x[0][0]), "r"(x[1][0]), "r"(x[0][1]), "r"(x[1][1]), "r"(y[n][0]), "r"(y[n][1]));
}

// Launch on a grid of (5) blocks of 256 threads.
extern "C" __global__ void __launch_bounds__(256)
weights_packed_kernel(const half* __restrict__ weights, half* __restrict__ weights_packed) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute weights_packed.
  const int out_ky = (block * 2 + thread / 128) / 3;
  const int out_kx = (block * 2 + thread / 128) % 3;
  const int out_f = thread / 4 % 32;
  const int first_c = thread % 4 * 8;
  if (block * 256 + thread < 1152) {
    alignas(16) half weights_packed_vector[8];
    #pragma unroll
    for (int element = 0; element < 8; ++element)
      weights_packed_vector[element] =
          weights[(((out_f / 2 % 4 * 8 + out_f / 8 * 2 + thread / 4 % 2) * 3 + out_ky) * 3 + out_kx) * 32
          + first_c + element];
    *(Vector<half, 8>*)&weights_packed[((out_ky * 3 + out_kx) * 32 + out_f) * 32 + first_c] =
        *(const Vector<half, 8>*)&weights_packed_vector[0];
  }
}

// Launch as many blocks of 128 threads as fit the chip, up to 15.
// A block needs 37440 bytes of dynamic shared memory.
extern "C" __global__ void __launch_bounds__(128)
conv_kernel(const half* __restrict__ image, const float* __restrict__ bias,
    const half* __restrict__ weights_packed, half* __restrict__ conv) {
  extern __shared__ __align__(1024) char arena[];
  auto& weights_tile = *(half (*)[3][3][32][40])arena;
  auto& image_tile = *(half (*)[10][18][40])(arena + 23040);
  const int blocks = gridDim.x;
  const int block = blockIdx.x;
  const int turns = floor_div(14 - block, blocks) + 1;
  const int thread = thread_index();

  // Copy 3x3x32x32 elements of weights to shared memory.
  #pragma unroll
  for (int element_ky = 0; element_ky < 3; ++element_ky)
    #pragma unroll
    for (int element_kx = 0; element_kx < 3; ++element_kx) {
      const int element_f = thread / 4;
      const int element_c = thread % 4 * 8;
      *(Vector<half, 8>*)&weights_tile[element_ky][element_kx][element_f][element_c] =
          *(const Vector<half, 8>*)&weights_packed[((element_ky * 3 + element_kx) * 32 + element_f) * 32
          + element_c];
    }

  // Compute conv.
  const int warp = thread / 32;
  const int lane = thread % 32;
  __syncthreads();
  for (int turn = 0; turn < turns; ++turn) {
    const int tile = turn * blocks + block;
    const int y_block = tile / 3 % 5;
    const int x_block = tile % 3;
    __syncthreads();
    // Copy 10x18x32 elements of image to shared memory.
    if (y_block * 8 - 1 >= 0 && x_block * 16 - 1 >= 0 && y_block * 8 + 9 <= 36 && x_block * 16 + 17 <= 48) {
      if (thread < 120) {
        #pragma unroll
        for (int first_element_y = 0; first_element_y < 10; first_element_y += 5) {
          const int element_y = first_element_y + thread / 24;
          #pragma unroll
          for (int first_element_x = 0; first_element_x < 18; first_element_x += 6) {
            const int element_x = first_element_x + thread / 4 % 6;
            const int element_c = thread % 4 * 8;
            *(Vector<half, 8>*)&image_tile[element_y][element_x][element_c] =
                *(const Vector<half, 8>*)&image[((y_block * 8 + element_y - 1) * 48 + x_block * 16
                + element_x - 1) * 32 + element_c];
          }
        }
      }
    } else {
      const int element_c = thread % 32;
      for (int element_y = thread / 64; element_y < 10; element_y += 2)
        #pragma unroll 4
        for (int element_x = thread / 32 % 2; element_x < 18; element_x += 2) {
          const int source_y = y_block * 8 + element_y - 1;
          const int source_x = x_block * 16 + element_x - 1;
          image_tile[element_y][element_x][element_c] = source_y >= 0 && source_y < 36 && source_x >= 0
              && source_x < 48 ? image[(source_y * 48 + source_x) * 32 + element_c] : to_half(0.0f);
        }
    }
    float conv_sum[2][2][8] = {};
    __syncthreads();
    #pragma unroll
    for (int ky = 0; ky < 3; ++ky)
      #pragma unroll
      for (int kx = 0; kx < 3; ++kx)
        #pragma unroll
        for (int c_step = 0; c_step < 2; ++c_step) {
          alignas(16) half image_fragments[2][2][4];
          #pragma unroll
          for (int x_part = 0; x_part < 2; ++x_part)
            load_first(image_fragments[x_part][0],
                &image_tile[warp * 2 + lane % 16 / 8 + ky][x_part * 8 + lane % 8 + kx][c_step * 16
                + lane / 16 * 8]);
          alignas(16) half weights_fragments[4][4];
          #pragma unroll
          for (int group = 0; group < 4; group += 2)
            load_second(weights_fragments[group],
                &weights_tile[ky][kx][group * 8 + lane / 16 * 8 + lane % 8][c_step * 16 + lane / 8 % 2 * 8]);
          #pragma unroll
          for (int x_part = 0; x_part < 2; ++x_part)
            mma(conv_sum[x_part], image_fragments[x_part], weights_fragments);
        }
    // Store the thread's 2x2x8 results.
    #pragma unroll
    for (int x_part = 0; x_part < 2; ++x_part)
      #pragma unroll
      for (int y_x = 0; y_x < 2; ++y_x)
        if (y_block * 8 + warp * 2 + y_x < 36) {
          alignas(16) half conv_vector[8];
          #pragma unroll
          for (int element = 0; element < 8; ++element)
            conv_vector[element] = to_half(maximum(conv_sum[x_part][y_x][element]
                + bias[lane % 4 * 8 + element], 0.0f));
          *(Vector<half, 8>*)&conv[(y_block * 8 + warp * 2 + y_x) * 1536 + x_block * 512 + x_part * 256
              + lane * 8] = *(const Vector<half, 8>*)&conv_vector[0];
        }
  }
}
