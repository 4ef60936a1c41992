// A GPU's memory and kernels, through TVM's runtime. A model for a CPU never loads that.
#pragma once

#include "abi.h"
#include "loader.h"

// Loads TVM's libraries, unless the process has them, from the bundle's runtime/lib.
// It returns the kind of device that `api` names.
int gpu_start(Loader* loader, const char* api);

// Lets TVM load the GPU's kernels from a library that is open, until the model is unloaded.
void gpu_adopt(Loader* loader, const char* path);

// NULL if there is no memory. `handle` is for `gpu_free`.
void* gpu_allocate(int gpu, size_t size, void** handle);
void gpu_free(void* handle);

// To the host, it waits for the kernels before it.
bool gpu_copy(const Tensor* from, const Tensor* to);
bool gpu_wait(int gpu);

// Makes the error that TVM has raised this thread's last, and returns false.
bool gpu_failure(void);
