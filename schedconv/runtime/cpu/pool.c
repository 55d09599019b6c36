// The threads that share a kernel's tasks. They sleep on Python's locks, which every platform has and need no GIL.
typedef long long idx;
typedef void Kernel(void* const* arrays, const idx* sizes, char* scratch, idx first, idx last);

// A kernel takes `count` arrays, which have these `places` among the call's. So equal layers can share one.
typedef struct { Kernel* kernel; idx tasks, threads, count; const idx *places, *sizes; } Step;
typedef struct {
  const Step* step;
  void* const* arrays;
  char* scratch;
  idx scratch_bytes, threads;
  _Alignas(64) idx next;
} Job;

enum { IDLE, ASLEEP, POSTED, WORKING };
typedef struct Pool Pool;
typedef struct { int state, number; void* lock; const Pool* pool; Job* job; char own_line[96]; } Worker;
struct Pool {
  int (*acquire)(void* lock, long long microseconds, int interruptible);
  void (*release)(void* lock);
  void* never;  // a lock that stays held, to nap on
  int busy, calls;
  Worker* workers[];
};

// About as long as it takes to wake a thread. While a call is under way, a worker waits longer for its next kernel.
enum { SPINS = 1500, SPINS_IN_A_CALL = 16 * SPINS, NAP_MICROSECONDS = 20 };

static void relax(void) {
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int state_of(const Worker* worker) { return __atomic_load_n(&worker->state, __ATOMIC_ACQUIRE); }

static int turn(int* state, int from, int to) {
  return __atomic_compare_exchange_n(state, &from, to, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

// Takes ever shorter runs of tasks: long ones keep the prefetchers going, and short ones even out the end.
static void work(Job* job, idx number) {
  const idx tasks = job->step->tasks;
  for (idx first = __atomic_load_n(&job->next, __ATOMIC_RELAXED); first < tasks;) {
    const idx last = first + (tasks - first - 1) / (3 * job->threads) + 1;
    if (__atomic_compare_exchange_n(&job->next, &first, last, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      job->step->kernel(job->arrays, job->step->sizes, job->scratch + number * job->scratch_bytes, first, last);
      first = last;
    }
  }
}

static int spins(const Pool* pool) { return __atomic_load_n(&pool->calls, __ATOMIC_RELAXED) ? SPINS_IN_A_CALL : SPINS; }

void serve(Worker* worker) {
  for (;;) {
    for (int spin = 0; spin < spins(worker->pool) && state_of(worker) != POSTED; ++spin) relax();
    if (turn(&worker->state, POSTED, WORKING)) {
      work(worker->job, worker->number);
      __atomic_store_n(&worker->state, IDLE, __ATOMIC_RELEASE);
    } else if (turn(&worker->state, IDLE, ASLEEP)) {
      worker->pool->acquire(worker->lock, -1, 0);
    }
  }
}

static void share(Pool* pool, Job* job) {
  for (idx n = 0; n < job->threads - 1; ++n) {
    Worker* worker = pool->workers[n];
    worker->job = job;
    if (__atomic_exchange_n(&worker->state, POSTED, __ATOMIC_ACQ_REL) == ASLEEP) pool->release(worker->lock);
  }
  work(job, 0);
  // A worker that has not woken yet is not waited for.
  for (idx n = 0; n < job->threads - 1; ++n)
    if (!turn(&pool->workers[n]->state, POSTED, IDLE))
      for (idx spin = 0; state_of(pool->workers[n]) == WORKING; ++spin) {
        if (spin < 8 * SPINS) relax();
        else pool->acquire(pool->never, NAP_MICROSECONDS, 0);
      }
}

// Runs the steps in order, on at most so many threads. While another call has the pool, a step runs on this one alone.
void run(Pool* pool, const Step* steps, idx count, void* const* all, char* scratch, idx scratch_bytes, idx threads) {
  if (threads > 1) __atomic_add_fetch(&pool->calls, 1, __ATOMIC_RELAXED);
  for (const Step* step = steps; step < steps + count; ++step) {
    void* arrays[step->count + 1];
    for (idx n = 0; n < step->count; ++n) arrays[n] = all[step->places[n]];
    Job job = {step, arrays, scratch, scratch_bytes, step->threads < threads ? step->threads : threads, 0};
    if (job.threads > 1 && turn(&pool->busy, 0, 1)) {
      share(pool, &job);
      __atomic_store_n(&pool->busy, 0, __ATOMIC_RELEASE);
    } else {
      step->kernel(arrays, step->sizes, scratch, 0, step->tasks);
    }
  }
  if (threads > 1) __atomic_sub_fetch(&pool->calls, 1, __ATOMIC_RELAXED);
}
