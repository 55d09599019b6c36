// blur, for avx2, scheduled by
//   Schedule().tile(y=12, x=256).per_thread(y=3, x=32).vectorize("x").reorder("kx", "ky")
//     .slide("y", "ky", into="row").stage("image", "shared")

#include <stdbool.h>
typedef long long idx;
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANES ((idx)(VECTOR_BYTES / 4))
typedef float f32v __attribute__((vector_size(4 * LANES), aligned(4)));
static inline idx nearest(idx i, idx n) {  // a a a | a b c d | d d d, with no branch to keep it inside a loop
  const idx last = n - 1, capped = i < last ? i : last;
  return capped > 0 ? capped : 0;
}
static inline f32v splat_f32v(float a) { return a - (f32v){0}; }
static inline f32v held_f32v(f32v a) {  // in a register: GCC would load it again for each use
#if defined(__x86_64__) && !defined(__clang__)
  __asm__("" : "+v"(a));
#endif
  return a;
}

// The tasks are numbered from 0 up to (H + 11) // 12 * ((W + 255) // 256), and may run in any order. Each
// core needs 17408 bytes of scratch memory.
static void blur_task(const float* restrict image, const float* restrict weights, float* restrict blur,
    idx H, idx W, idx task, char* restrict scratch) {
  float (* const image_tile)[272] = (void*)scratch;
  const idx y_block = task / ((W + 255) / 256);
  const idx x_block = task % ((W + 255) / 256);

  // Copy 16x272 elements of image to scratch memory.
  const idx top = y_block * 12 - 2;
  const idx left = x_block * 256 - 2;
  if (top >= 0 && left >= 0 && top + 16 <= H && left + 272 <= W) {
    for (idx row = 0; row < 16; ++row)
      for (idx column = 0; column < 272; column += LANES)
        *(f32v*)&image_tile[row][column] = *(f32v*)&image[(top + row) * W + left + column];
  } else {
    for (idx row = 0; row < 16; ++row)
      if (top + row < H + 2) {
        const idx column_end = nearest(W - left + 2, 273);
        const idx column_start =
            nearest((nearest(2 - x_block * 256, 273) + LANES - 1) / LANES * LANES, column_end + 1);
        const idx column_stop =
            column_start + nearest(W - x_block * 256 - column_start + 2,
            column_end - column_start + 1) / LANES * LANES;
        for (idx column = 0; column < column_start; ++column) {
          const idx source_row = top + row;
          const idx source_column = left + column;
          if (source_column < W + 2)
            image_tile[row][column] = source_row >= 0 && source_row < H && source_column >= 0
                && source_column < W ? image[source_row * W + source_column] : 0.0f;
        }
        for (idx column = column_start; column < column_stop; column += LANES) {
          const idx source_row = top + row;
          *(f32v*)&image_tile[row][column] = source_row >= 0 && source_row < H
              ? *(f32v*)&image[source_row * W + left + column] : splat_f32v(0.0f);
        }
        for (idx column = column_stop; column < column_end; ++column) {
          const idx source_row = top + row;
          const idx source_column = left + column;
          if (source_column < W + 2)
            image_tile[row][column] = source_row >= 0 && source_row < H && source_column >= 0
                && source_column < W ? image[source_row * W + source_column] : 0.0f;
        }
      }
  }

  // Compute blur.
  const idx next_image = (task + 1) / ((W + 255) / 256) * W * 12 - W * 2
      + (task + 1) % ((W + 255) / 256) * 256 - 2;
  for (idx y_thread = 0; y_thread < 4; ++y_thread) {
    for (idx x_thread = 0; x_thread < 8; ++x_thread) {
      const idx first_y = y_block * 12 + y_thread * 3;
      const idx first_x = x_block * 256 + x_thread * 32;
      if (first_y < H && first_x < W) {
        #pragma GCC unroll 4
        for (idx row = 0; row < 4; ++row)
          #pragma GCC unroll 3
          for (idx line = 0; line < 3; ++line) {
            __builtin_prefetch(&image[y_thread * W * 4 + row * W + x_thread * 34 + line * 16 + next_image]);
          }
        const idx shift = nearest(first_x - W + 32, x_thread * 32 + 1);
        f32v blur_sum[3][32 / LANES] = {0};
        for (idx kx = 0; kx < 5; ++kx)
          #pragma GCC unroll 7
          for (idx row = 0; row < 7; ++row)
            #pragma GCC unroll 3
            for (idx y = 0; y < 3; ++y)
              if (row - y >= 0 && row - y < 5) {
                #pragma GCC unroll 32
                for (idx x = 0; x < 32; x += LANES)
                  blur_sum[y][x / LANES] +=
                      held_f32v(*(f32v*)&image_tile[y_thread * 3 + row][x_thread * 32 - shift + x + kx])
                      * weights[(row - y) * 5 + kx];
              }
        // Store the thread's 3x32 results.
        if (first_y + 2 < H && first_x - shift + 31 < W) {
          #pragma GCC unroll 3
          for (idx y = 0; y < 3; ++y)
            #pragma GCC unroll 32
            for (idx x = 0; x < 32; x += LANES)
              *(f32v*)&blur[(first_y + y) * W + first_x - shift + x] = blur_sum[y][x / LANES];
        } else {
          float blur_sum_copy[3][32];
          #pragma GCC unroll 3
          for (idx row = 0; row < 3; ++row)
            #pragma GCC unroll 32
            for (idx column = 0; column < 32; column += LANES)
              *(f32v*)&blur_sum_copy[row][column] = blur_sum[row][column / LANES];
          for (idx y = 0; y < 3; ++y) {
            if (first_y + y < H) {
              for (idx x = 0; x < 32; x += LANES) {
                if (first_x - shift + LANES + x - 1 < W) {
                  *(f32v*)&blur[(first_y + y) * W + first_x - shift + x] = *(f32v*)&blur_sum_copy[y][x];
                } else {
                  for (idx lane = 0; lane < LANES; ++lane)
                    if (first_x - shift + x + lane < W)
                      blur[(first_y + y) * W + first_x - shift + x + lane] = blur_sum_copy[y][x + lane];
                }
              }
            }
          }
        }
      }
    }
  }
}

void blur_kernel(void* const* arrays, const idx* sizes, char* scratch, idx first, idx last) {
  for (idx task = first; task < last; ++task)
    blur_task(arrays[0], arrays[1], arrays[2], sizes[0], sizes[1], task, scratch);
}
