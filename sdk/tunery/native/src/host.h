// What this machine can run, and how many of its cores this process may use.
#pragma once

#include "json.h"

// Code for another CPU would end the process.
void check_host(Loader* loader, const Json* manifest);

// This thread's affinity, within the CPU limits of its control groups.
EXPORTED int tunery_allowed_cores(void);
// The lowest of those limits, or INT_MAX. `root` stands for "/".
EXPORTED int tunery_cpu_limit(const char* root);

int64_t nanoseconds(void);
