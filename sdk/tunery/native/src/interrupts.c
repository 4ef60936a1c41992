#include "interrupts.h"

#include <time.h>

#include "errors.h"

enum { ASKING_EVERY_MS = 100 };

bool may_go_on(Interrupts* interrupts) {
  const tunery_hooks* hooks = interrupts->hooks;
  if (!hooks->should_stop) return true;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1000000;
  if (now_ms < interrupts->due_ms) return true;
  const bool stops = interrupts->due_ms && hooks->should_stop(hooks->user);
  interrupts->due_ms = now_ms + ASKING_EVERY_MS;
  last_error()->status = TUNERY_OK;  // The hook may have made a call of its own.
  return !stops || fail(TUNERY_INTERRUPTED, "The call was interrupted.");
}
