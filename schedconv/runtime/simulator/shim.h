// Enough of CUDA to run generated kernels on the host, one block at a time. Each thread is a fiber that
// yields at barriers. Standard C++ headers are left out, since they take most of the time of a build.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __constant__
#ifndef __forceinline__
#define __forceinline__ inline
#endif
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(threads)

extern "C" {
#define SHIM_MATH(name) float name##f(float); double name(double);
SHIM_MATH(sqrt) SHIM_MATH(exp) SHIM_MATH(exp2) SHIM_MATH(log) SHIM_MATH(sin) SHIM_MATH(cos) SHIM_MATH(tanh)
SHIM_MATH(floor) SHIM_MATH(ceil) SHIM_MATH(rint) SHIM_MATH(fabs) SHIM_MATH(expm1) SHIM_MATH(log1p) SHIM_MATH(erf)
float powf(float, float), atan2f(float, float);
double pow(double, double), atan2(double, double), fmod(double, double);
}
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
inline double rsqrt(double a) { return 1 / sqrt(a); }

#define SHIM_VECTORS(name, T) \
  struct alignas(2 * sizeof(T)) name##2 { T at[2]; }; struct alignas(4 * sizeof(T)) name##4 { T at[4]; };
SHIM_VECTORS(float, float) SHIM_VECTORS(double, double) SHIM_VECTORS(int, int) SHIM_VECTORS(uint, unsigned)
SHIM_VECTORS(short, short) SHIM_VECTORS(ushort, unsigned short)
SHIM_VECTORS(char, signed char) SHIM_VECTORS(uchar, unsigned char)

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float v) { return __builtin_bit_cast(unsigned, v); }
inline int __float_as_int(float v) { return __builtin_bit_cast(int, v); }
inline long long __double_as_longlong(double v) { return __builtin_bit_cast(long long, v); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
template <class T> void atomicAdd(T* total, T term) { *total += term; }
inline void atomicAdd(int* total, int term) { *total += unsigned(term); }
template <class T> void atomicMax(T* most, T term) { *most = term > *most ? term : *most; }
template <class T> void atomicMin(T* least, T term) { *least = term < *least ? term : *least; }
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
struct bfloat16 { unsigned short bits; };
inline float to_float(bfloat16 b) { return __uint_as_float((unsigned)b.bits << 16); }

template <int BYTES> void async_copy(void* to, const void* from) { __builtin_memcpy(to, from, BYTES); }
inline void async_wait() {}
inline void async_commit() {}
template <int LATEST> void async_wait_but() {}

alignas(1024) static char arena[256 << 10];
inline unsigned shared_address(void* element) { return (char*)element - arena; }
inline char* __swizzle(char* element, long long row_bytes) {
  return row_bytes ? arena + ((element - arena) ^ (element - arena) / 128 % (row_bytes / 16) * 16) : element;
}

struct TensorMap { char* elements; long long size, swizzle, pitch, shape[5], box[5], steps[5]; };
// Calls `move` with each element of the tile and its place in the array, which is null outside.
template <int PANELS, int COLUMNS, class Move, class... Corner>
void __each_in_box(void* tile, int bytes, const TensorMap& map, Move move, Corner... at) {
  const long long corner[] = {at...};
  for (long long element = 0; element * map.size < bytes; ++element) {
    long long rest = element, address = 0, stride = map.size;
    bool exists = true;
    for (int d = sizeof...(at) - 1; d >= 0; rest /= map.box[d--]) {
      const long long panel = d == sizeof...(at) - 1 ? element * map.size / (bytes / PANELS) : 0;
      const long long position = corner[d] + panel * COLUMNS + rest % map.box[d] * map.steps[d];
      exists &= position >= 0 && position < map.shape[d];
      address += position * stride;
      stride *= d == sizeof...(at) - 1 ? map.pitch : map.shape[d];
    }
    char* held = __swizzle((char*)tile + element * map.size, map.swizzle);
    for (int b = 0; b < map.size; ++b) move(held[b], exists ? map.elements + address + b : nullptr);
  }
}
template <int PANELS = 1, int COLUMNS = 0, class Mbarrier, class... Corner>
void bulk_copy(void* tile, int bytes, const TensorMap& map, Mbarrier&, Corner... at) {
  __each_in_box<PANELS, COLUMNS>(tile, bytes, map, [](char& held, char* far) { held = far ? *far : 0; }, at...);
}
template <int PANELS, int COLUMNS, class... Corner>
void bulk_store(void* tile, int bytes, const TensorMap& map, Corner... at) {
  __each_in_box<PANELS, COLUMNS>(tile, bytes, map, [](char& held, char* far) { if (far) *far = held; }, at...);
}
inline void store_wait() {}
inline void bulk_wait(unsigned long long&) {}
inline void init_mbarrier(unsigned long long (&)[2]) {}
inline void refill_fence() {}
template <class... Maps> void wait_for_last_kernel(const Maps&...) {}
inline void ring_wait(unsigned long long (&)[2]) {}

static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

namespace __shim {
static jmp_buf scheduler, fibers[1024];
static int finished, arrivals;
static int waiting[2048];  // the size of the barrier that each thread is at, or 0
static bool ended[1024];
static void (*thread_body)(void**);
static void** arguments;

// Unlike `swapcontext`, this makes no system call.
__attribute__((noinline)) inline void pass(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}
inline void yield() { pass(fibers[threadIdx.x], scheduler); }

// Starts a thread's fiber, which then runs the kernel for one block after another.
__attribute__((noinline)) inline void start(char* stack, int stack_bytes) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = stack_bytes, context.uc_link = nullptr;
  makecontext(&context, [] { for (;;) yield(), thread_body(arguments), ++finished, ended[threadIdx.x] = true; }, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns false if some threads of a block wait at a barrier that the others never reach.
// With no barriers, threads run one after another, and need no stacks of their own.
inline bool launch(void (*body)(void**), void** values, const unsigned* grid, int threads, bool barriers,
                   char* stacks, int stack_bytes) {
  thread_body = body, arguments = values, blockDim.x = threads, gridDim.x = grid[0];
  for (int t = 0; barriers && t < threads; ++t) threadIdx.x = t, start(stacks + t * stack_bytes, stack_bytes);
  for (blockIdx.z = 0; blockIdx.z < grid[2]; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid[1]; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid[0]; ++blockIdx.x) {
        for (int t = 0; t < threads; ++t) {
          if (barriers) ended[t] = false;
          else threadIdx.x = t, body(values);
        }
        for (finished = arrivals = 0; barriers && finished < threads;) {
          const int before = finished + arrivals;
          for (int t = 0; t < threads; ++t)
            if (!ended[t]) threadIdx.x = t, pass(scheduler, fibers[t]);
          if (finished + arrivals == before) return __builtin_memset(waiting, 0, sizeof waiting), false;
        }
      }
  return true;
}

// Calls a kernel as the driver would: `values` points at each of its parameters.
template <class... T>
void call(void (*kernel)(T...), void** values) {
  struct InOrder { InOrder(void (*kernel)(T...), T... arguments) { kernel(arguments...); } };
  InOrder{kernel, *(T*)*values++...};
}

inline void barrier(int size) {
  int *team = waiting + threadIdx.x / size * size, missing = size;
  ++arrivals, waiting[threadIdx.x] = size;
  while (missing && team[missing - 1] == size) --missing;  // from the end, since threads run in order
  if (!missing) __builtin_memset(team, 0, size * sizeof *team);
  while (waiting[threadIdx.x]) yield();
}
}  // namespace __shim

inline void __syncthreads() { __shim::barrier(blockDim.x); }
template <int THREADS, int TEAMS = 0> void sync_warps(int) { __shim::barrier(THREADS); }
template <int THREADS> void sync_lanes() { __shim::barrier(THREADS); }

template <class T> T shuffle(T value, int bit) {
  static T values[1024];
  values[threadIdx.x] = value, __syncthreads();
  value = values[threadIdx.x ^ bit], __syncthreads();
  return value;
}

// Tensor cores, written from PTX's description and not from the compiler's table, so that each checks the other.
template <class T> struct Descriptor { unsigned long long bits; };
template <class T> struct TransposedDescriptor { unsigned long long bits; };
inline int same_in_warp(int value) { return value; }
inline void proxy_fence() {}
inline void wgmma_commit() {}
template <class... T> void wgmma_fence(T&...) {}
template <int LATEST, class... T> void wgmma_wait(T&...) {}

namespace __shim {
template <class T> double number(T element) {
  if constexpr (__is_class(T)) return to_float(element);
  else if constexpr (sizeof(T) == 4) return __uint_as_float(__float_as_uint(element) & 0xffffe000);
  else return element;
}

inline void load_matrices(void* fragment, void* run, int count, const int (&words)[4], bool transposed) {
  static unsigned short* runs[1024];
  const int lane = threadIdx.x % 32;
  runs[threadIdx.x] = (unsigned short*)run, barrier(32);
  for (int m = 0; m < count; ++m)
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4, column = lane % 4 * 2 + half;
      unsigned short** matrix = runs + threadIdx.x - lane + 8 * m;
      __builtin_memcpy((char*)fragment + 4 * words[m] + 2 * half, transposed ? matrix[column] + row : matrix[row] + column, 2);
    }
  barrier(32);
}

// An element of an operand: in shared memory, or in the fragment of some lane of this warp.
template <class T> double element(const Descriptor<T>& matrix, const void**, int row, int k) {
  const int row_bytes = 256 >> (matrix.bits >> 62), group_bytes = (matrix.bits >> 32 & 0x3fff) * 16;
  char* first = arena + (matrix.bits & 0x3fff) * 16;
  return number(*(T*)__swizzle(first + row / 8 * group_bytes + row % 8 * row_bytes + k * sizeof(T), row_bytes));
}
template <class T> double element(const TransposedDescriptor<T>& matrix, const void**, int row, int k) {
  const int line = 256 >> (matrix.bits >> 62), panel = (matrix.bits >> 16 & 0x3fff) * 16, group = (matrix.bits >> 32 & 0x3fff) * 16;
  char* first = arena + (matrix.bits & 0x3fff) * 16;
  return number(*(T*)__swizzle(first + row * 2 / line * panel + row * 2 % line + k / 8 * group + k % 8 * line, line));
}
template <class T, int GROUPS, int K> double element(const T (&)[GROUPS][K], const void** lanes, int row, int k) {
  const int word = k / (K / 2);
  return number(((const T*)lanes[row % 8 * 4 + word % 4])[row / 8 % GROUPS * K + word / 4 * (K / 2) + k % (K / 2)]);
}
template <class T> int depth(const Descriptor<T>&) { return 32 / sizeof(T); }
template <class T> int depth(const TransposedDescriptor<T>&) { return 16; }
template <class T, int GROUPS, int K> int depth(const T (&)[GROUPS][K]) { return 4 * K; }
static double lines[32][16 + 256][32];  // of each warp
inline double dot(const double* row, const double* column, int depth) {
  double sum = 0;
  for (int k = 0; k < depth; k += 4)
    sum += row[k] * column[k] + row[k + 1] * column[k + 1] + row[k + 2] * column[k + 2] + row[k + 3] * column[k + 3];
  return sum;
}
inline void add(float& accumulator, double sum) { accumulator += sum; }
inline void add(int& accumulator, double sum) { accumulator = (unsigned)accumulator + (unsigned)(int)sum; }
}  // namespace __shim

#define SHIM_LOAD(name, count, ...) \
  inline void name(void* fragment, void* run) { __shim::load_matrices(fragment, run, count, {__VA_ARGS__}, false); } \
  inline void name##_transposed(void* fragment, void* run) { __shim::load_matrices(fragment, run, count, {__VA_ARGS__}, true); }
SHIM_LOAD(load_first, 4, 0, 2, 1, 3) SHIM_LOAD(load_second, 4, 0, 1, 2, 3) SHIM_LOAD(load_last, 2, 0, 1)

template <class D, int N, class A, class B> void mma(D (&d)[2][N], const A& a, const B& b) {
  static const void *firsts[1024], *seconds[1024];
  const int thread = threadIdx.x, lane = thread % 32;
  firsts[thread] = &a, seconds[thread] = &b, __shim::barrier(32);
  // The lanes of a warp share out the decoding of its rows and of the columns.
  double (*rows)[32] = __shim::lines[thread / 32], (*columns)[32] = rows + 16;
  const int depth = __shim::depth(a);
  for (int line = lane; line < 16 + 4 * N; line += 32)
    for (int k = 0; k < depth; ++k)
      rows[line][k] = line < 16 ? __shim::element(a, firsts + thread - lane, thread / 32 % 4 * 16 + line, k)
                                : __shim::element(b, seconds + thread - lane, line - 16, k);
  __shim::barrier(32);
  for (int n = 0; n < 2 * N; ++n)
    __shim::add(d[n / N][n % N], __shim::dot(rows[n / N * 8 + lane / 4], columns[n % N / 2 * 8 + lane % 4 * 2 + n % 2], depth));
}
#define wgmma mma

template <class T> void transpose_blocks(T& accumulators) {
  static unsigned pairs[1024][2];
  const int thread = threadIdx.x, lane = thread % 32;
  for (unsigned* pair = (unsigned*)&accumulators; pair < (unsigned*)(&accumulators + 1); pair += 2) {
    pairs[thread][0] = pair[0], pairs[thread][1] = pair[1], __shim::barrier(32);
    for (int e = 0; e < 2; ++e) pair[e] = pairs[thread - lane + (lane % 4 * 2 + e) * 4 + lane / 8][lane / 4 % 2];
    __shim::barrier(32);
  }
}
