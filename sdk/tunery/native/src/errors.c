#include "errors.h"

#include <stdio.h>

static _Thread_local Error error;

Error* last_error(void) { return &error; }

const char* tunery_last_error(void) { return error.message; }

bool fail(tunery_status status, const char* format, ...) {
  error.status = status;
  error.length = 0;
  va_list values;
  va_start(values, format);
  explain_with(format, values);
  va_end(values);
  return false;
}

void explain(const char* format, ...) {
  va_list values;
  va_start(values, format);
  explain_with(format, values);
  va_end(values);
}

void explain_with(const char* format, va_list values) {
  size_t room = sizeof error.message - error.length;
  size_t wanted = vsnprintf(error.message + error.length, room, format, values);
  error.length += wanted < room ? wanted : room - 1;
}
