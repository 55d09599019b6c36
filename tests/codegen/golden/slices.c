// act, for avx2, scheduled by
//   Schedule().tile(f=4, x=16).per_thread(f=4).slice(c=2).stage("image", "shared")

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
static inline f32v splat_f32v(float a) { return a - (f32v){0}; }
static inline f32v held_f32v(f32v a) {  // in a register: GCC would load it again for each use
#if defined(__x86_64__) && !defined(__clang__)
  __asm__("" : "+v"(a));
#endif
  return a;
}
typedef int i32v __attribute__((vector_size(4 * LANES), aligned(4)));
static inline f32v pick_f32v(i32v first, f32v a, f32v b) { return (f32v)((first & (i32v)a) | (~first & (i32v)b)); }
static inline f32v maximum_f32v(f32v a, f32v b) { return pick_f32v((a > b) | (a != a), a, b); }  // NaN if either is
static inline float pick_f32(bool first, float a, float b) { return first ? a : b; }
static inline float maximum_f32(float a, float b) { return pick_f32((a > b) | (a != a), a, b); }  // NaN if either is

// The tasks are numbered from 0 up to H * ((W + 15) // 16), and may run in any order. Each core needs 1024
// bytes of scratch memory.
static void act_task(const float* restrict image, const float* restrict weights, float* restrict act,
    idx H, idx W, idx task, char* restrict scratch) {
  float (* const act_sum_saved)[16] = (void*)(scratch + 768);
  float (* const image_tile)[3][32] = (void*)scratch;
  const idx y = task / ((W + 15) / 16);
  const idx x_block = task % ((W + 15) / 16);

  // Compute act.
  for (idx x = 0; x < 16; x += LANES) {
    float act_sum[4] = {0};
    #pragma GCC unroll 4
    for (idx column = 0; column < 4; ++column)
      *(f32v*)&act_sum_saved[column][x] = splat_f32v(act_sum[column]);
  }
  for (idx c_slice = 0; c_slice < 3; ++c_slice) {
    // Copy 2x3x32 elements of image to scratch memory.
    const idx start_c = c_slice * 2;
    const idx start_y = y - 1;
    const idx start_x = x_block * 16 - 1;
    if (start_y >= 0 && start_x >= 0 && start_c + 2 <= 5 && start_y + 3 <= H && start_x + 32 <= W) {
      for (idx element_c = 0; element_c < 2; ++element_c)
        for (idx element_y = 0; element_y < 3; ++element_y)
          for (idx element_x = 0; element_x < 32; element_x += LANES)
            *(f32v*)&image_tile[element_c][element_y][element_x] =
                *(f32v*)&image[((start_c + element_c) * H + start_y + element_y) * W + start_x + element_x];
    } else {
      for (idx element_c = 0; element_c < 2; ++element_c) {
        for (idx element_y = 0; element_y < 3; ++element_y) {
          if (start_c + element_c < 5) {
            for (idx element_x = 0; element_x < 32; element_x += LANES) {
              if (start_x + LANES + element_x - 1 < W && start_x + element_x >= 0) {
                const idx source_y = start_y + element_y;
                *(f32v*)&image_tile[element_c][element_y][element_x] = source_y >= 0 && source_y < H
                    ? *(f32v*)&image[((start_c + element_c) * H + source_y) * W + start_x + element_x]
                    : splat_f32v(0.0f);
              } else {
                for (idx lane = 0; lane < LANES; ++lane) {
                  const idx source_y = start_y + element_y;
                  const idx source_x = start_x + element_x + lane;
                  if (source_x < W + 1)
                    image_tile[element_c][element_y][element_x + lane] = source_y >= 0 && source_y < H
                        && source_x >= 0 && source_x < W
                        ? image[((start_c + element_c) * H + source_y) * W + source_x] : 0.0f;
                }
              }
            }
          }
        }
      }
    }
    for (idx x = 0; x < 16; x += LANES) {
      if (x_block * 16 + LANES + x - 1 < W) {
        f32v act_sum[4];
        #pragma GCC unroll 4
        for (idx column = 0; column < 4; ++column)
          act_sum[column] = *(f32v*)&act_sum_saved[column][x];
        for (idx c = 0; c < 2; ++c)
          if (c_slice * 2 + c < 5) {
            for (idx ky = 0; ky < 3; ++ky)
              for (idx kx = 0; kx < 3; ++kx)
                #pragma GCC unroll 4
                for (idx f = 0; f < 4; ++f)
                  act_sum[f] += held_f32v(*(f32v*)&image_tile[c][ky][x + kx])
                      * weights[((f * 5 + c_slice * 2 + c) * 3 + ky) * 3 + kx];
          }
        #pragma GCC unroll 4
        for (idx column = 0; column < 4; ++column)
          *(f32v*)&act_sum_saved[column][x] = act_sum[column];
      } else {
        for (idx lane = 0; lane < LANES; ++lane) {
          float act_sum[4];
          for (idx column = 0; column < 4; ++column)
            act_sum[column] = act_sum_saved[column][x + lane];
          if (x_block * 16 + x + lane < W) {
            for (idx c = 0; c < 2; ++c)
              if (c_slice * 2 + c < 5) {
                for (idx ky = 0; ky < 3; ++ky)
                  for (idx kx = 0; kx < 3; ++kx)
                    for (idx f = 0; f < 4; ++f)
                      act_sum[f] += image_tile[c][ky][x + lane + kx]
                          * weights[((f * 5 + c_slice * 2 + c) * 3 + ky) * 3 + kx];
              }
          }
          for (idx column = 0; column < 4; ++column)
            act_sum_saved[column][x + lane] = act_sum[column];
        }
      }
    }
  }
  for (idx x = 0; x < 16; x += LANES) {
    if (x_block * 16 + LANES + x - 1 < W) {
      f32v act_sum[4];
      #pragma GCC unroll 4
      for (idx column = 0; column < 4; ++column)
        act_sum[column] = *(f32v*)&act_sum_saved[column][x];
      // Store the thread's 4 results.
      #pragma GCC unroll 4
      for (idx f = 0; f < 4; ++f)
        *(f32v*)&act[(f * H + y) * W + x_block * 16 + x] = maximum_f32v(act_sum[f], splat_f32v(0.0f));
    } else {
      for (idx lane = 0; lane < LANES; ++lane) {
        float act_sum[4];
        for (idx column = 0; column < 4; ++column)
          act_sum[column] = act_sum_saved[column][x + lane];
        const idx act_x = x_block * 16 + x + lane;
        if (act_x < W) {
          // Store the thread's 4 results.
          for (idx f = 0; f < 4; ++f)
            act[(f * H + y) * W + act_x] = maximum_f32(act_sum[f], 0.0f);
        }
      }
    }
  }
}

void act_kernel(void* const* arrays, const idx* sizes, char* scratch, idx first, idx last) {
  for (idx task = first; task < last; ++task)
    act_task(arrays[0], arrays[1], arrays[2], sizes[0], sizes[1], task, scratch);
}
