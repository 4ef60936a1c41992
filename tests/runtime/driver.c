// Drives the runtime's own source under the sanitizers. Each mode prints "ok" if all has held.

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "threads.h"

enum { CALLERS = 3, MOST_TASKS = 8192 };

// More threads than this machine may have, so that they lose their cores at any point.
static Parallelism wide = {.threads = 4, .cores = 6};

typedef struct {
  int runs[MOST_TASKS], failing;
  atomic_int count, done, stalled;
  pthread_t caller;
} Work;

static bool always(void*) { return true; }

// With `stops`, the hook is due at once.
static int run_loop(LoopBody body, Work* work, bool stops) {
  const tunery_hooks hooks = {.should_stop = stops ? always : NULL};
  Call call = {&wide, {&hooks, .due_ms = 1}, .size = 1};
  wide.brief_size = 0;
  begin_call(&call);
  int result = tunery_parallel_loop(body, work, 0);
  end_call(&call);
  return result;
}

static int count_runs(int task, const Tasks* tasks, void* closure) {
  Work* work = closure;
  work->count = tasks->count;
  work->runs[task]++;
  if (rand() % 200 == 0) usleep(150);
  return task == work->failing ? fail(TUNERY_FAILED, "task %d", task) - 1 : 0;
}

static void* run_loops(void* unused) {
  for (int round = 0; round < 1500; round++) {
    Work work = {.failing = rand() % 512};
    const bool has_failed = run_loop(count_runs, &work, false);
    for (int task = 0; task < work.count; task++) {
      assert(work.runs[task] == 1 || (has_failed && !work.runs[task]));
    }
    assert(has_failed == (work.failing < work.count));
    if (has_failed) assert(atoi(tunery_last_error() + strlen("task ")) == work.failing);
  }
  return unused;
}

// A worker's first task ends only after all others, also after those of its own share.
static int stall_a_worker(int, const Tasks* tasks, void* closure) {
  Work* work = closure;
  if (pthread_equal(pthread_self(), work->caller)) {
    while (!work->stalled) usleep(100);
  } else if (!work->stalled++) {
    while (work->done < tasks->count - 1) usleep(100);
  }
  work->done++;
  return 0;
}

static int take_long(int, const Tasks*, void* closure) {
  ((Work*)closure)->done++;
  return usleep(200000);
}

static tunery_model* model;

static tunery_status call(int64_t rounds, const tunery_hooks* hooks, float* first) {
  static float x[96 * 128] = {1};
  tunery_tensor output = {0};
  tunery_tensor inputs[] = {{"float32", 2, (int64_t[]){96, 128}, .data = x},
                            {"int64", .data = &rounds}};
  tunery_status status = tunery_run(model, inputs, &output, hooks);
  if (status == TUNERY_OK) *first = *(float*)output.data;
  tunery_release(&output);
  return status;
}

static void* make_calls(void* expected) {
  float first;
  for (int round = 0; round < 50; round++) {
    assert(!call(3, NULL, &first) && first == *(float*)expected);
  }
  assert(call(INT64_MAX, &(tunery_hooks){.should_stop = always}, &first) == TUNERY_INTERRUPTED);
  return NULL;
}

static void on_threads(void* (*function)(void*), void* argument) {
  pthread_t threads[CALLERS];
  for (int n = 0; n < CALLERS; n++) pthread_create(&threads[n], NULL, function, argument);
  for (int n = 0; n < CALLERS; n++) pthread_join(threads[n], NULL);
}

int main(int count, char** arguments) {
  if (strcmp(arguments[1], "loops") == 0) {
    on_threads(run_loops, NULL);
    assert(run_loop(stall_a_worker, &(Work){.caller = pthread_self()}, false) == 0);
    for (wide.threads = 1; wide.threads < 4; wide.threads++) {
      Work work = {0};
      assert(run_loop(take_long, &work, true) && last_error()->status == TUNERY_INTERRUPTED);
      assert(work.done < 32);
    }
  } else if (strcmp(arguments[1], "calls") == 0) {
    float expected;
    assert(!tunery_load(arguments[2], 0, &model) && !call(3, NULL, &expected));
    on_threads(make_calls, &expected);
    tunery_unload(model);
  } else {
    for (int n = 2; n < count; n++) {
      printf("%d ", tunery_load(arguments[n], 0, &model));
      tunery_unload(model);
    }
  }
  puts("ok");
}
