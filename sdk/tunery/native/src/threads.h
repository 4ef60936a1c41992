// Shares the tasks of kernels' parallel loops between the calling thread and the process's workers.
#pragma once

#include <stdatomic.h>

#include "abi.h"
#include "errors.h"
#include "interrupts.h"

// A model's use of the workers.
typedef struct {
  int threads;  // The most for one loop, with the caller.
  int cores;    // All callers and workers together use no more.
  // Its last call with inputs of this size was too brief to pay for workers. It is 0 if it was not.
  atomic_size_t brief_size;
} Parallelism;

// It gets `threads`, or the cores that this thread may use if those are fewer.
void join_pool(Parallelism* parallelism, int threads);
// The workers end when the last has left.
void leave_pool(Parallelism* parallelism);

typedef struct Call {
  Parallelism* parallelism;
  Interrupts interrupts;
  size_t size;  // Of its inputs, and never 0.
  // `begin_call` sets the rest.
  int64_t start;
  bool is_alone;
  struct Call* outer;
} Call;

// This thread's loops between the two belong to the call.
void begin_call(Call* call);
void end_call(Call* call);

// It stands in for TVMBackendParallelLaunch.
EXPORTED int tunery_parallel_loop(LoopBody body, void* closure, int unused);

// The threads for loops outside any call, which are those of kernels that TVM runs. So a kernel is
// tuned with the workers that will run it. It returns the count that they get.
EXPORTED int tunery_use_threads(int threads);
