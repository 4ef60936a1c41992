// Opens model.so, and connects its kernels to this runtime in place of TVM's.
#pragma once

#include "loader.h"

// A handle for `dlsym`, until the model is unloaded. `gpu` is its kind of device, or 0.
void* open_library(Loader* loader, Reader* file, int gpu);
