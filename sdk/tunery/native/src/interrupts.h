// Asks a call's hook whether to stop: between kernels, and between the tasks of a parallel loop.
#pragma once

#include "tunery.h"

typedef struct {
  const tunery_hooks* hooks;
  int64_t due_ms;
} Interrupts;

// False comes with an error.
bool may_go_on(Interrupts* interrupts);
