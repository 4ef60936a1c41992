// A loop is cut into many more tasks than it has threads. Each thread starts on a share of its own,
// and then takes what the others have left. So a worker that is late, or has lost its core, holds
// up no more than the task that it is in.

#include "threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "host.h"
#include "lock.h"
#include "memory.h"

enum {
  MOST_THREADS = 256,
  TASKS_PER_SHARE = 32,  // A bit for each.
  BRIEF_CALL_NS = 30000,
  // Waiting threads spin through the gap between two kernels, but not that between two calls.
  SPIN_NS = 100000,
  // A worker that spins on a core which others want uses up its turn, and then loses it in a task.
  CROWDED_SPIN_NS = 10000,
  CROWDED_FOR_NS = 100000000,
};
// It is in the word that a thread sleeps on, so that no change of the word can miss the sleeper.
static const unsigned IS_AWAITED = 1u << 31;

// A worker may come to one that has ended, or has been followed by another. It reads no more than
// the shares until it has taken a task, and that keeps the loop from ending.
typedef struct {
  LoopBody body;
  void* closure;
  Tasks tasks;
  atomic_int share_count;
  atomic_bool has_failed;
  _Alignas(64) atomic_uint unfinished;  // Tasks, with IS_AWAITED once the caller sleeps.
  struct {
    _Alignas(64) atomic_uint untaken;
  } shares[MOST_THREADS];
  Error error;
} Loop;

typedef struct {
  _Alignas(64) _Atomic(Loop*) hired_for;
  atomic_int share;
  atomic_uint summons;  // Their count, with IS_AWAITED while the worker sleeps.
  atomic_bool must_end;
  pthread_t thread;
  Loop loop;  // For the caller that has hired it before any other.
} Worker;

static struct {
  int members;  // The lock guards it, and the start and the end of workers.
  atomic_int worker_count;
  Worker* workers[MOST_THREADS];
  _Alignas(64) atomic_int callers;  // Those with a call that is not brief.
} pool;

static _Thread_local Call* current_call;
static Parallelism outside_calls = {.threads = 1};

static void sleep_while(atomic_uint* word, unsigned value) {
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL);
}

static void wake(atomic_uint* word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1); }

// It returns whether the word has changed in that time.
static bool spin_while(atomic_uint* word, unsigned value, int64_t duration_ns) {
  for (int64_t start = 0;;) {
    for (int round = 0; round < 16; round++) {
      if (*word != value) return true;
#ifdef __aarch64__
      __asm__ volatile("yield");
#else
      __builtin_ia32_pause();
#endif
    }
    const int64_t now = nanoseconds();
    if (!start) start = now;
    if (now - start > duration_ns) return false;
  }
}

static bool run_task(LoopBody body, void* closure, int task, const Tasks* tasks) {
  Call* call = current_call;  // A worker has none.
  return (!call || may_go_on(&call->interrupts)) && body(task, tasks, closure) == 0;
}

// Runs a share's tasks in their order from `first` on, until it meets one that is taken.
static unsigned run_from(Loop* loop, int share, int first) {
  unsigned count = 0;
  for (int task = first; task < TASKS_PER_SHARE; task++, count++) {
    if (!(atomic_fetch_and(&loop->shares[share].untaken, ~(1u << task)) & 1u << task)) break;
    if (loop->has_failed) continue;
    if (!run_task(loop->body, loop->closure, share * TASKS_PER_SHARE + task, &loop->tasks) &&
        !atomic_exchange(&loop->has_failed, true)) {
      loop->error = *last_error();
    }
  }
  return count;
}

// The middle of the first run of set bits. Whoever is at its start keeps the first half.
static int middle_of(unsigned untaken) {
  const int start = __builtin_ctz(untaken);
  return start + __builtin_ctzll(~((uint64_t)untaken >> start)) / 2;
}

static void work_on(Loop* loop, int own) {
  unsigned done = run_from(loop, own, 0);
  const int shares = loop->share_count;
  for (int step = 0; step < shares; step++) {
    const int share = (own + step) % shares;
    for (unsigned untaken; (untaken = loop->shares[share].untaken);) {
      done += run_from(loop, share, untaken & 1 ? 0 : middle_of(untaken));
    }
  }
  if (done && atomic_fetch_sub(&loop->unfinished, done) == (done | IS_AWAITED)) {
    wake(&loop->unfinished);
  }
}

// Whether this thread has lately been put off its core.
static bool is_crowded(void) {
  static _Thread_local int64_t switches, until;
  struct rusage usage;
  if (getrusage(RUSAGE_THREAD, &usage) == 0 && usage.ru_nivcsw != switches) {
    switches = usage.ru_nivcsw;
    until = nanoseconds() + CROWDED_FOR_NS;
  }
  return nanoseconds() < until;
}

static void await_summons(Worker* worker, unsigned seen) {
  if (spin_while(&worker->summons, seen, CROWDED_SPIN_NS)) return;
  if (!is_crowded() && spin_while(&worker->summons, seen, SPIN_NS)) return;
  const unsigned asleep = seen | IS_AWAITED;
  if (!atomic_compare_exchange_strong(&worker->summons, &seen, asleep)) return;
  while (worker->summons == asleep) sleep_while(&worker->summons, asleep);
}

static void* work(void* argument) {
  Worker* worker = argument;
  Pool scratch = {0};
  scratch_pool = &scratch;
  for (unsigned seen = 0; !worker->must_end;) {
    await_summons(worker, seen);
    seen = worker->summons;
    Loop* loop = worker->hired_for;
    if (loop) work_on(loop, worker->share);
    reclaim_scratch(&scratch);
  }
  clear_pool(&scratch);
  return NULL;
}

static void summon(Worker* worker) {
  const unsigned next = (worker->summons + 1) & ~IS_AWAITED;  // Only its hirer counts.
  if (atomic_exchange(&worker->summons, next) & IS_AWAITED) wake(&worker->summons);
}

static Worker* new_worker(void) {
  Worker* worker = aligned_alloc(_Alignof(Worker), sizeof(Worker));
  if (!worker) return NULL;
  memset(worker, 0, sizeof *worker);
  sigset_t all, before;  // Signals are for the program's own threads.
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int failure = pthread_create(&worker->thread, NULL, work, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!failure) {
    pthread_setname_np(worker->thread, "tunery");
    return worker;
  }
  free(worker);
  return NULL;
}

// NULL if the system grants no more threads.
static Worker* worker_at(int place) {
  if (place >= pool.worker_count) {
    lock();
    if (place == pool.worker_count && (pool.workers[place] = new_worker())) pool.worker_count++;
    unlock();
  }
  return place < pool.worker_count ? pool.workers[place] : NULL;
}

static int hire(const Parallelism* parallelism, Worker** hired) {
  const int spare_cores = parallelism->cores - (pool.callers ? pool.callers : 1);
  int count = 0;
  for (int place = 0; place < spare_cores && count < parallelism->threads - 1; place++) {
    Worker* worker = worker_at(place);
    if (!worker) break;
    Loop *none = NULL, *loop = count ? &hired[0]->loop : &worker->loop;
    if (atomic_compare_exchange_strong(&worker->hired_for, &none, loop)) hired[count++] = worker;
  }
  return count;
}

static void await_tasks(Loop* loop) {
  for (unsigned left; (left = loop->unfinished) & ~IS_AWAITED;) {
    if (left & IS_AWAITED) {
      sleep_while(&loop->unfinished, left);
    } else if (!spin_while(&loop->unfinished, left, SPIN_NS)) {
      loop->unfinished |= IS_AWAITED;
    }
  }
}

static bool run_alone(LoopBody body, void* closure, int count) {
  for (int task = 0; task < count; task++) {
    if (!run_task(body, closure, task, &(Tasks){.count = count})) return false;
  }
  return true;
}

static bool run_together(LoopBody body, void* closure, Worker** hired, int count) {
  Loop* loop = &hired[0]->loop;
  const int shares = count + 1;
  loop->body = body;
  loop->closure = closure;
  loop->tasks.count = shares * TASKS_PER_SHARE;
  atomic_store_explicit(&loop->share_count, shares, memory_order_relaxed);
  atomic_store_explicit(&loop->has_failed, false, memory_order_relaxed);
  atomic_store_explicit(&loop->unfinished, loop->tasks.count, memory_order_relaxed);
  for (int share = 0; share < shares; share++) {
    atomic_store_explicit(&loop->shares[share].untaken, UINT_MAX, memory_order_release);
  }
  for (int n = 0; n < count; n++) {
    atomic_store_explicit(&hired[n]->share, n + 1, memory_order_relaxed);
    summon(hired[n]);
  }
  work_on(loop, 0);
  await_tasks(loop);
  const bool has_failed = loop->has_failed;
  if (has_failed) *last_error() = loop->error;
  // The first last, since the loop is its own.
  while (count--) atomic_store_explicit(&hired[count]->hired_for, NULL, memory_order_release);
  return !has_failed;
}

int tunery_parallel_loop(LoopBody body, void* closure, int) {
  Call* call = current_call;
  const Parallelism* parallelism = call ? call->parallelism : &outside_calls;
  if (call && call->is_alone && parallelism->threads > 1) {
    if (nanoseconds() - call->start <= BRIEF_CALL_NS) return run_alone(body, closure, 1) ? 0 : -1;
    call->is_alone = false;
    pool.callers++;
  }
  Worker* hired[MOST_THREADS];
  const int count = hire(parallelism, hired);
  // Alone it is cut up too, so that it can be interrupted.
  const bool is_done =
      count ? run_together(body, closure, hired, count) : run_alone(body, closure, TASKS_PER_SHARE);
  return is_done ? 0 : -1;
}

void begin_call(Call* call) {
  const Parallelism* parallelism = call->parallelism;
  call->is_alone = true;
  call->outer = current_call;
  current_call = call;
  if (parallelism->threads == 1) return;
  call->start = nanoseconds();
  call->is_alone = call->size <= parallelism->brief_size;
  if (!call->is_alone) pool.callers++;
}

void end_call(Call* call) {
  Parallelism* parallelism = call->parallelism;
  current_call = call->outer;
  if (parallelism->threads == 1) return;
  if (!call->is_alone) pool.callers--;
  const bool was_brief = nanoseconds() - call->start <= BRIEF_CALL_NS;
  if (was_brief != (call->size <= parallelism->brief_size)) {
    parallelism->brief_size = was_brief ? call->size : 0;
  }
}

void join_pool(Parallelism* parallelism, int threads) {
  const int cores = threads > 1 ? tunery_allowed_cores() : 1;
  parallelism->cores = cores < MOST_THREADS ? cores : MOST_THREADS;
  parallelism->threads = threads > 1 && threads < parallelism->cores ? threads : parallelism->cores;
  lock();
  pool.members += parallelism->threads > 1;
  unlock();
}

static void end_workers(void) {
  for (int n = 0; n < pool.worker_count; n++) {
    pool.workers[n]->must_end = true;
    summon(pool.workers[n]);
  }
  for (int n = 0; n < pool.worker_count; n++) pthread_join(pool.workers[n]->thread, NULL);
  while (pool.worker_count) free(pool.workers[--pool.worker_count]);
}

void leave_pool(Parallelism* parallelism) {
  lock();
  if (parallelism->threads > 1 && --pool.members == 0) end_workers();
  unlock();
}

int tunery_use_threads(int threads) {
  Parallelism before = {.threads = outside_calls.threads};
  join_pool(&outside_calls, threads);
  leave_pool(&before);
  return outside_calls.threads;
}

// A child has none of its parent's other threads. Its first loop starts workers of its own.
static void forget_threads(void) {
  pool.worker_count = pool.callers = 0;
  for (const Call* call = current_call; call; call = call->outer) pool.callers += !call->is_alone;
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_threads);
}
