// Each thread's last error.
#pragma once

#include <stdarg.h>

#include "tunery.h"

#define PRINTF_LIKE(position) __attribute__((format(printf, position, position + 1)))
#define EXPORTED __attribute__((visibility("default")))

typedef struct {
  tunery_status status;
  size_t length;
  char message[4096];
} Error;

Error* last_error(void);

// Starts a new error, and returns false.
PRINTF_LIKE(2) bool fail(tunery_status status, const char* format, ...);

// Adds to its message.
PRINTF_LIKE(1) void explain(const char* format, ...);
void explain_with(const char* format, va_list values);
