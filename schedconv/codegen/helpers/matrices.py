"""What feeds and orders the tensor cores."""

from .helper import Helper, gpu_only, helper

_LOADS = {"load_first": (16, (0, 2, 1, 3)), "load_second": (16, (0, 1, 2, 3)), "load_last": (8, (0, 1))}


def _load_matrices(name: str, rows: int, words: tuple[int, ...], transposed: bool) -> Helper:
    """A helper round `ldmatrix`.

    `words` are the fragment's, in the order that the instruction wants its registers.
    """
    count = len(words)
    targets = ", ".join(f"%{n}" for n in range(count))
    run, how = ("run", "8 rows of a term") if transposed else ("half_row", "half a row")
    shape = f"x{count}" + ".trans" * transposed
    gets = f"{count} words" if transposed else f"a word from {count} of those"
    return gpu_only(f"""
        // A warp loads {rows} rows of an operand. Each lane names {how}, and gets {gets}.
        __device__ inline void {name}(void* fragment, void* {run}) {{
          unsigned* x = (unsigned*)fragment;
          asm volatile("ldmatrix.sync.aligned.m8n8.{shape}.shared.b16 {{{targets}}}, [%{count}];"
                       : {", ".join(f'"=r"(x[{word}])' for word in words)}
                       : "r"(shared_address({run})) : "memory");
        }}""")


HELPERS = {
    "thread_index": helper("""
        __device__ inline int thread_index() {  // the mask tells the compiler that no division need mind its sign
          return threadIdx.x & 1023;
        }"""),
    "same_in_warp": gpu_only(
        "__device__ inline int same_in_warp(int value) { return __shfl_sync(~0u, value, 0) & 1023; }"
    ),
    "swizzled": helper("""
        // Where a tile's element really lies: each row trades its 16-byte runs, to spread a column over the banks.
        template <int ROW_BYTES, class T>
        __device__ inline T& swizzled(void* tile, T& element) {
          const unsigned place = (char*)&element - (char*)tile;
          return *(T*)((char*)tile + (place ^ (place >> 3 & (ROW_BYTES - 16))));
        }"""),
    **{
        name + suffix: _load_matrices(name + suffix, *shape, bool(suffix))
        for suffix in ("", "_transposed")
        for name, shape in _LOADS.items()
    },
    "Descriptor": gpu_only("template <class T> struct Descriptor { unsigned long long bits; };"),
    "descriptor": helper("""
        // Of a swizzled matrix, whose rows come in groups of 8. The tile's own part of it is worked out only once.
        template <int ROW_BYTES, int GROUP_BYTES, class T>
        __device__ inline Descriptor<T> descriptor(void* tile, T& first) {
          constexpr unsigned long long swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
          const unsigned start = shared_address(tile) / 16 + (1 << 16) + unsigned((char*)&first - (char*)tile) / 16;
          return {start | GROUP_BYTES / 16ull << 32 | swizzle << 62};
        }"""),
    "TransposedDescriptor": gpu_only("template <class T> struct TransposedDescriptor { unsigned long long bits; };"),
    "transposed_descriptor": helper("""
        // The descriptor of a matrix whose rows lie side by side, in panels as wide as the swizzle.
        template <int ROW_BYTES, int GROUP_BYTES, int PANEL_BYTES, class T>
        __device__ inline TransposedDescriptor<T> transposed_descriptor(void* tile, T& first) {
          return {descriptor<ROW_BYTES, GROUP_BYTES>(tile, first).bits + (PANEL_BYTES / 16 - 1) * (1ll << 16)};
        }"""),
    "pin": gpu_only("""
        // Keeps the compiler from moving a use of these registers across this point.
        [[maybe_unused]] __device__ inline void pin(float& element) { asm volatile("" : "+f"(element)::"memory"); }
        [[maybe_unused]] __device__ inline void pin(int& element) { asm volatile("" : "+r"(element)::"memory"); }
        template <class T, int N>
        __device__ inline void pin(T (&elements)[N]) {
          #pragma unroll
          for (int n = 0; n < N; ++n) pin(elements[n]);
        }"""),
    "wgmma_fence": gpu_only("""
        template <class... T>  // hands these registers to the wgmma after it
        __device__ inline void wgmma_fence(T&... registers) {
          (pin(registers), ...);
          asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        }"""),
    "wgmma_commit": gpu_only(
        '__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }'
    ),
    "wgmma_wait": gpu_only("""
        template <int LATEST, class... T>  // for all the committed groups of wgmma but the latest few
        __device__ inline void wgmma_wait(T&... accumulators) {
          asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
          // ptxas 13.0 may read the accumulators ahead of that wait, but moves nothing across a profiler's event.
          if (sizeof...(accumulators)) asm volatile("pmevent 0;" ::: "memory");
          (pin(accumulators), ...);
        }"""),
    "transpose_blocks": gpu_only("""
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
        }"""),
    "proxy_fence": gpu_only("""
        // Lets descriptors see this thread's writes to shared memory, after the next barrier.
        __device__ inline void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }"""),
}
