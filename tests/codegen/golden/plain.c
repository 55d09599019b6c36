// blur, for avx2, scheduled by
//   Schedule()

#include <stdbool.h>
typedef long long idx;
static inline idx nearest(idx i, idx n) {  // a a a | a b c d | d d d, with no branch to keep it inside a loop
  const idx last = n - 1, capped = i < last ? i : last;
  return capped > 0 ? capped : 0;
}
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANES ((idx)(VECTOR_BYTES / 4))
typedef float f32v __attribute__((vector_size(4 * LANES), aligned(4)));
static inline f32v splat_f32v(float a) { return a - (f32v){0}; }

// The tasks are numbered from 0 up to H * ((W + 255) // 256), and may run in any order.
static void blur_task(const float* restrict image, const float* restrict weights, float* restrict blur,
    idx H, idx W, idx task) {
  const idx y = task / ((W + 255) / 256);
  const idx block = task % ((W + 255) / 256);

  // Compute blur.
  const idx x_end = nearest(W - block * 256, 257);
  const idx x_start = nearest((nearest(1 - block * 256, 257) + LANES - 1) / LANES * LANES, x_end + 1);
  const idx x_stop = x_start + nearest(W - block * 256 - x_start - 1, x_end - x_start + 1) / LANES * LANES;
  for (idx x = 0; x < x_start; ++x) {
    const idx blur_x = block * 256 + x;
    if (blur_x < W) {
      float blur_sum = 0.0f;
      for (idx ky = 0; ky < 3; ++ky)
        for (idx kx = 0; kx < 3; ++kx) {
          const idx image_row = y + ky - 1;
          const idx image_column = blur_x + kx - 1;
          const float image_value = image_row >= 0 && image_row < H && image_column >= 0
              && image_column < W ? image[image_row * W + image_column] : 0.0f;
          blur_sum += image_value * weights[ky * 3 + kx];
        }
      blur[y * W + blur_x] = blur_sum;
    }
  }
  for (idx x = x_start; x < x_stop; x += LANES) {
    const idx blur_x = block * 256 + x;
    f32v blur_sum = {0};
    for (idx ky = 0; ky < 3; ++ky)
      for (idx kx = 0; kx < 3; ++kx) {
        const idx image_row = y + ky - 1;
        const f32v image_value = image_row >= 0 && image_row < H
            ? *(f32v*)&image[image_row * W + blur_x + kx - 1] : splat_f32v(0.0f);
        blur_sum += image_value * weights[ky * 3 + kx];
      }
    *(f32v*)&blur[y * W + blur_x] = blur_sum;
  }
  for (idx x = x_stop; x < x_end; ++x) {
    const idx blur_x = block * 256 + x;
    if (blur_x < W) {
      float blur_sum = 0.0f;
      for (idx ky = 0; ky < 3; ++ky)
        for (idx kx = 0; kx < 3; ++kx) {
          const idx image_row = y + ky - 1;
          const idx image_column = blur_x + kx - 1;
          const float image_value = image_row >= 0 && image_row < H && image_column >= 0
              && image_column < W ? image[image_row * W + image_column] : 0.0f;
          blur_sum += image_value * weights[ky * 3 + kx];
        }
      blur[y * W + blur_x] = blur_sum;
    }
  }
}

void blur_kernel(void* const* arrays, const idx* sizes, char* scratch, idx first, idx last) {
  for (idx task = first; task < last; ++task)
    blur_task(arrays[0], arrays[1], arrays[2], sizes[0], sizes[1], task);
}
