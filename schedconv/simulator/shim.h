// Enough of CUDA to run generated kernels on the host, one block at a time. Each thread is a fiber that
// yields at barriers. Standard C++ headers are left out, since they take most of the time of a build.
#include <ucontext.h>

#define __global__
#define __device__
#define __constant__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(threads)

extern "C" {
#define SHIM_MATH(name) float name##f(float); double name(double);
SHIM_MATH(sqrt) SHIM_MATH(exp) SHIM_MATH(log) SHIM_MATH(sin) SHIM_MATH(cos) SHIM_MATH(tanh)
SHIM_MATH(floor) SHIM_MATH(ceil) SHIM_MATH(rint) SHIM_MATH(fabs)
float powf(float, float), atan2f(float, float);
double pow(double, double), atan2(double, double), fmod(double, double);
}

#define SHIM_VECTORS(name, T) \
  struct alignas(2 * sizeof(T)) name##2 { T at[2]; }; struct alignas(4 * sizeof(T)) name##4 { T at[4]; };
SHIM_VECTORS(float, float) SHIM_VECTORS(double, double) SHIM_VECTORS(int, int) SHIM_VECTORS(uint, unsigned)
SHIM_VECTORS(short, short) SHIM_VECTORS(ushort, unsigned short)
SHIM_VECTORS(char, signed char) SHIM_VECTORS(uchar, unsigned char)

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float2int_rz(float v) {
  return v != v ? 0 : v <= -2147483648.f ? -2147483647 - 1 : v >= 2147483648.f ? 2147483647 : int(v);
}
inline int __float2int_rn(float v) { return __float2int_rz(rintf(v)); }

// Stand-ins for the helpers that hold PTX.
#ifdef __FLT16_MAX__
struct half { _Float16 value; };
inline float to_float(half h) { return h.value; }
inline half to_half(float f) { return {(_Float16)f}; }
inline half double_to_half(double f) { return {(_Float16)f}; }
#endif

template <int BYTES> void async_copy(void* to, const void* from) { __builtin_memcpy(to, from, BYTES); }
inline void async_wait() {}

struct TensorMap { const char* cells; long long size, shape[5], box[5]; };
template <class... Corner>
void bulk_copy(void* tile, int bytes, const TensorMap& map, unsigned long long&, Corner... at) {
  const long long corner[] = {at...};
  for (long long cell = 0; cell * map.size < bytes; ++cell) {
    long long rest = cell, address = 0, stride = map.size;
    bool exists = true;
    for (int d = sizeof...(at) - 1; d >= 0; rest /= map.box[d], stride *= map.shape[d--]) {
      const long long position = corner[d] + rest % map.box[d];
      exists &= position >= 0 && position < map.shape[d];
      address += position * stride;
    }
    for (int b = 0; b < map.size; ++b) ((char*)tile)[cell * map.size + b] = exists ? map.cells[address + b] : 0;
  }
}
inline void bulk_wait(unsigned long long&) {}

static struct { unsigned x, y, z; } threadIdx, blockIdx;
alignas(128) static char arena[256 << 10];

namespace __shim {
constexpr int STACK_BYTES = 128 << 10;
static ucontext_t scheduler, fibers[1024];
static char stacks[1024][STACK_BYTES];
static int finished;
static void (*thread_body)(void**);
static void** arguments;

// Returns false if some threads of a block end while others wait at a barrier.
inline bool launch(void (*body)(void**), void** values, const unsigned* grid, int threads, bool barriers) {
  thread_body = body, arguments = values;
  for (blockIdx.z = 0; blockIdx.z < grid[2]; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid[1]; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid[0]; ++blockIdx.x) {
        for (int t = 0; t < threads; ++t) {
          if (!barriers) {
            threadIdx.x = t, body(values);
            continue;
          }
          getcontext(&fibers[t]);
          fibers[t].uc_stack.ss_sp = stacks[t], fibers[t].uc_stack.ss_size = STACK_BYTES;
          fibers[t].uc_link = &scheduler;
          makecontext(&fibers[t], [] { thread_body(arguments), ++finished; }, 0);
        }
        for (finished = 0; barriers && !finished;)
          for (int t = 0; t < threads; ++t) threadIdx.x = t, swapcontext(&scheduler, &fibers[t]);
        if (barriers && finished != threads) return false;
      }
  return true;
}

// Calls a kernel as the driver would: `values` points at each of its parameters.
template <class... T>
void call(void (*kernel)(T...), void** values) {
  struct InOrder { InOrder(void (*kernel)(T...), T... arguments) { kernel(arguments...); } };
  InOrder{kernel, *(T*)*values++...};
}
}  // namespace __shim

inline void __syncthreads() { swapcontext(&__shim::fibers[threadIdx.x], &__shim::scheduler); }
