// act, for sm_90, scheduled by
//   Schedule().tile(f=4, y=3, x=8).per_thread(f=2).slice(c=2).stage("image", "shared")
//     .stage("weights", "shared").pipeline("c_slice", 3)

__device__ inline int nearest(int i, int n) {  // a a a | a b c d | d d d
  return i < 0 ? 0 : i < n ? i : n - 1;
}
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
template <int BYTES>  // lands by the next async_wait
__device__ inline void async_copy(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES));
}
__device__ inline void async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATEST>  // for all the committed groups but the latest few
__device__ inline void async_wait_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// Launch on a grid of ((W + 7) // 8, (H + 2) // 3) blocks of 48 threads.
// A block needs 2784 bytes of dynamic shared memory.
extern "C" __global__ void __launch_bounds__(48)
act_kernel(const float* __restrict__ image, const float* __restrict__ weights, float* __restrict__ act,
    int H, int W) {
  extern __shared__ __align__(1024) char arena[];
  const Copies<float[2][5][16], 640> image_tile_copies{arena};
  const Copies<float[4][2][3][3], 288> weights_tile_copies{arena + 1920};
  const int y_block = blockIdx.y;
  const int x_block = blockIdx.x;
  const int thread = threadIdx.x;

  // Compute act.
  const int f_thread = thread / 24;
  const int y = thread / 8 % 3;
  const int x = thread % 8;
  const int first_f = f_thread * 2;
  const int act_y = y_block * 3 + y;
  const int act_x = x_block * 8 + x;
  float act_sum[2] = {};

  auto fill_weights_tile = [&](int c_slice, int copy) {
    auto& weights_tile = weights_tile_copies[copy];
    // Copy 4x2x3x3 elements of weights to shared memory.
    const int start_c = c_slice * 2;
    if (start_c + 2 <= 5) {
      if (thread < 36) {
        #pragma unroll
        for (int first_element_f = 0; first_element_f < 4; first_element_f += 2) {
          const int element_f = first_element_f + thread / 18;
          const int element_c = thread / 9 % 2;
          const int element_ky = thread / 3 % 3;
          const int element_kx = thread % 3;
          async_copy<4>(&weights_tile[element_f][element_c][element_ky][element_kx],
              &weights[((element_f * 5 + start_c + element_c) * 3 + element_ky) * 3 + element_kx]);
        }
      }
    } else if (thread < 36) {
      const int element_kx = thread % 3;
      const int element_ky = thread / 3 % 3;
      const int element_c = thread / 9 % 2;
      for (int element_f = thread / 18; element_f < 4; element_f += 2) {
        const int source_c = start_c + element_c;
        if (source_c < 5)
          async_copy<4>(&weights_tile[element_f][element_c][element_ky][element_kx],
              &weights[((element_f * 5 + source_c) * 3 + element_ky) * 3 + element_kx]);
      }
    }
  };

  auto fill_image_tile = [&](int c_slice, int copy) {
    auto& image_tile = image_tile_copies[copy];
    // Copy 2x5x16 elements of image to shared memory.
    const int start_c = c_slice * 2;
    const int start_y = y_block * 3 - 1;
    const int start_x = x_block * 8 - 4;
    if (start_y >= 0 && start_x >= 0 && start_c + 2 <= 5 && start_y + 5 <= H && start_x + 16 <= W) {
      if (thread < 40) {
        const int element_c = thread / 20;
        const int element_y = thread / 4 % 5;
        const int element_x = thread % 4 * 4;
        async_copy<16>(&image_tile[element_c][element_y][element_x],
            &image[((start_c + element_c) * H + start_y + element_y) * W + start_x + element_x]);
      }
    } else {
      if (thread < 40) {
        const int element_c = thread / 20;
        const int element_y = thread / 4 % 5;
        const int element_x = thread % 4 * 4;
        if (start_x + element_x >= 0 && start_x + element_x + 4 <= W) {
          if (start_y + element_y >= 0 && start_y + element_y < H && start_c + element_c < 5) {
            async_copy<16>(&image_tile[element_c][element_y][element_x],
                &image[((start_c + element_c) * H + start_y + element_y) * W + start_x + element_x]);
          } else {
            #pragma unroll
            for (int lane = 0; lane < 4; ++lane)
              image_tile[element_c][element_y][element_x + lane] = 0.0f;
          }
        }
      }
      // The elements past a row's last whole vector go one by one, and on round to those before its first.
      const int lane = thread % 12;
      const int element_c = thread / 24;
      #pragma unroll 1
      for (int element_y = thread / 12 % 2; element_y < 5; element_y += 2) {
        const int before = nearest(-start_x, 17);
        #pragma unroll 1
        for (int step = nearest(W / 4 * 4 - start_x, 17) - before + lane; step < 16; step += 12) {
          const int element_x = (before + step) % 16;
          const int source_c = start_c + element_c;
          const int source_y = start_y + element_y;
          const int source_x = start_x + element_x;
          if (source_c < 5) {
            if (source_y >= 0 && source_y < H && source_x >= 0 && source_x < W) {
              async_copy<4>(&image_tile[element_c][element_y][element_x],
                  &image[(source_c * H + source_y) * W + source_x]);
            } else {
              image_tile[element_c][element_y][element_x] = 0.0f;
            }
          }
        }
      }
    }
  };

  // Start to fill 2 buffers.
  for (int step = 0; step < 2; ++step) {
    fill_weights_tile(step, step);
    fill_image_tile(step, step);
    async_commit();
  }
  for (int c_slice = 0; c_slice < 3; ++c_slice) {
    // Wait for this step's buffers.
    async_wait_but<1>();
    __syncthreads();
    // Start to fill those of the step 2 ahead.
    if (c_slice + 2 < 3) {
      const int next_c_slice = c_slice + 2;
      fill_weights_tile(next_c_slice, next_c_slice % 3);
      fill_image_tile(next_c_slice, next_c_slice % 3);
    }
    async_commit();
    auto& weights_tile = weights_tile_copies[c_slice];
    auto& image_tile = image_tile_copies[c_slice];
    if (act_y < H && act_x < W) {
      for (int c = 0; c < 2; ++c)
        if (c_slice * 2 + c < 5) {
          for (int ky = 0; ky < 3; ++ky)
            for (int kx = 0; kx < 3; ++kx)
              #pragma unroll
              for (int f = 0; f < 2; ++f)
                act_sum[f] += image_tile[c][y + ky][x + kx + 3] * weights_tile[first_f + f][c][ky][kx];
        }
    }
  }
  if (act_y < H && act_x < W) {
    // Store the thread's 2 results.
    #pragma unroll
    for (int f = 0; f < 2; ++f)
      act[((first_f + f) * H + act_y) * W + act_x] = maximum(act_sum[f], 0.0f);
  }
}
