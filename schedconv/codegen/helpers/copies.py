"""Asynchronous copies, barriers and shuffles."""

from ...ir.hardware import BULK_RANK
from .helper import Helper, gpu_only, helper


def _bulk_copy(rank: int, ring: bool, panels: bool = False) -> Helper:
    corner = [f"at{d}" for d in range(rank)]
    places = ", ".join(f"%{3 + d}" for d in range(rank))
    arrived = "unsigned long long (&arrived)[2]" if ring else "unsigned long long& arrived"
    set_up = '"mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"\n' + " " * 15
    expect = set_up * (not ring) + '"mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"'
    target, starts = "shared_address(tile)" + " + panel * (bytes / PANELS)" * panels, corner[::-1]
    starts[0] += " + panel * COLUMNS" * panels
    copy = [
        f'asm volatile("cp.async.bulk.tensor.{rank}d.shared::cta.global.mbarrier::complete_tx::bytes"',
        f'             " [%0], [%1, {{{places}}}], [%2];"',
        f'             ::"r"({target}), "l"(&map), "r"(mbarrier),',
        "             " + ", ".join(f'"r"({start})' for start in starts) + ' : "memory");',
    ]
    if panels:
        copy = ["#pragma unroll", "for (int panel = 0; panel < PANELS; ++panel)", *(f"  {line}" for line in copy)]
    lines = [
        "// Asks the copy engine for the box at this corner; it reports to `arrived`.",
        *["template <int PANELS, int COLUMNS>  // that its rows are cut into"] * panels,
        f"__device__ inline void bulk_copy(void* tile, int bytes, const TensorMap& map, {arrived},",
        f"                                 {', '.join(f'int {name}' for name in corner)}) {{",
        "  const unsigned mbarrier = shared_address(&arrived);",
        f'  asm volatile({expect} ::"r"(mbarrier), "r"(bytes) : "memory");',
        *(f"  {line}" for line in copy),
        "}",
    ]
    return gpu_only("\n".join(lines))


def _bulk_store(rank: int) -> Helper:
    corner, places = [f"at{d}" for d in range(rank)], ", ".join(f"%{2 + d}" for d in range(rank))
    starts = ", ".join(f'"r"({start})' for start in (f"{corner[-1]} + panel * COLUMNS", *corner[-2::-1]))
    return gpu_only(f"""
        // Asks the copy engine to store the box at this corner, as far as that lies inside the array.
        template <int PANELS, int COLUMNS>  // that its rows are cut into
        __device__ inline void bulk_store(void* tile, int bytes, const TensorMap& map,
                                          {", ".join(f"int {name}" for name in corner)}) {{
          #pragma unroll
          for (int panel = 0; panel < PANELS; ++panel)
            asm volatile("cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {{{places}}}], [%1];"
                         ::"l"(&map), "r"(shared_address(tile) + panel * (bytes / PANELS)),
                         {starts} : "memory");
          asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        }}""")


def _bulk_copies(name: str, ring: bool) -> dict[str, Helper]:
    kinds = ((rank, panels) for panels in (False, True) for rank in range(1, BULK_RANK + 1))
    return {f"{name}{rank}{'_panels' * panels}": _bulk_copy(rank, ring, panels) for rank, panels in kinds}


HELPERS = {
    "shared_address": gpu_only(
        "__device__ inline unsigned shared_address(void* element) { return __cvta_generic_to_shared(element); }"
    ),
    "Copies": helper("""
        template <class T, int BYTES_APART>  // of a buffer in shared memory, for a ring's steps or a block's teams
        struct Copies {
          char* first;
          __device__ T& operator[](int copy) const { return *(T*)(first + copy * BYTES_APART); }
        };"""),
    "async_copy": gpu_only("""
        template <int BYTES>  // lands by the next async_wait
        __device__ inline void async_copy(void* to, const void* from) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES));
        }"""),
    "async_wait": gpu_only('__device__ inline void async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }'),
    "async_commit": gpu_only(
        '__device__ inline void async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }'
    ),
    "async_wait_but": gpu_only("""
        template <int LATEST>  // for all the committed groups but the latest few
        __device__ inline void async_wait_but() {
          asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
        }"""),
    "wait_for_last_kernel": gpu_only("""
        // This kernel may have started before the last one has ended. From here on the next may do the same,
        // unless there are many blocks, since each that says so costs some nanoseconds.
        template <class... Maps>
        __device__ inline void wait_for_last_kernel(const Maps&... maps) {
          [[maybe_unused]] auto fetch = [](const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); };
          if (threadIdx.x == 0) (fetch(&maps), ...);
          asm volatile("griddepcontrol.wait;" ::: "memory");
          if (gridDim.x * gridDim.y * gridDim.z <= 400) asm volatile("griddepcontrol.launch_dependents;");
        }"""),
    "sync_warps": gpu_only("""
        template <int THREADS>  // a barrier for each run of this many threads
        __device__ inline void sync_warps(int first) {
          asm volatile("bar.sync %0, %1;" ::"r"(first + threadIdx.x / THREADS), "n"(THREADS) : "memory");
        }"""),
    "sync_warps_sparingly": gpu_only(
        """
        // A barrier for each team. Their numbers are constants, or ptxas would reserve all 16 for the block.
        template <int THREADS, int TEAMS>
        __device__ inline void sync_warps(int first) {
          #pragma unroll
          for (int team = 0; team < TEAMS; ++team)
            asm volatile("{ .reg .pred mine; setp.eq.u32 mine, %0, %1; @mine bar.sync %2, %3; }"
                         ::"r"(threadIdx.x / THREADS), "r"(team), "r"(first + team), "n"(THREADS) : "memory");
        }""",
        needs=(),
    ),
    "sync_lanes": gpu_only("""
        template <int THREADS>  // a barrier for each run of this many lanes of a warp
        __device__ inline void sync_lanes() { __syncwarp(~0u >> (32 - THREADS) << (threadIdx.x & (32 - THREADS))); }
        """),
    "shuffle": gpu_only("""
        template <class T>  // the value of the thread whose index differs in this bit
        __device__ inline T shuffle(T value, int bit) {
          unsigned words[(sizeof(T) + 3) / 4] = {};
          memcpy(words, &value, sizeof value);
          for (unsigned& word : words) word = __shfl_xor_sync(~0u, word, bit);
          memcpy(&value, words, sizeof value);
          return value;
        }"""),
    **_bulk_copies("bulk_copy", ring=False),
    **{f"bulk_store{rank}": _bulk_store(rank) for rank in range(2, BULK_RANK + 1)},
    "store_wait": gpu_only("""
        // Until this thread's bulk stores have read their tiles.
        __device__ inline void store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }"""),
    "init_mbarrier": gpu_only("""
        __device__ inline void init_mbarrier(unsigned long long (&arrived)[2]) {  // a barrier, and its next phase
          arrived[1] = 0;
          asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"
                       ::"r"(shared_address(&arrived)) : "memory");
        }"""),
    **_bulk_copies("ring_copy", ring=True),
    "refill_fence": gpu_only("""
        // Keeps this thread's bulk copies behind the plain loads and stores that came before the last barrier.
        __device__ inline void refill_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }"""),
    "ring_wait": gpu_only("""
        __device__ inline void ring_wait(unsigned long long (&arrived)[2]) {
          const unsigned phase = arrived[1];
          arrived[1] = !phase;
          asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                       "@!done bra AGAIN; }" ::"r"(shared_address(&arrived)), "r"(phase) : "memory");
        }"""),
    "bulk_wait": gpu_only("""
        __device__ inline void bulk_wait(unsigned long long& arrived) {
          asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
                       "@!done bra AGAIN; mbarrier.inval.shared.b64 [%0]; }"
                       ::"r"(shared_address(&arrived)) : "memory");
        }"""),
}
