// Reads model.params, which is in TVM's format for parameters.
#pragma once

#include "loader.h"
#include "value.h"

typedef struct {
  const char* name;
  Value on_host, for_kernels;  // The same, unless the model is for a GPU.
} Weight;

typedef struct {
  size_t count;
  Weight* sorted;
} Weights;

Weights read_weights(Loader* loader, Reader* file, int gpu);
const Weight* weight_named(Loader* loader, const Weights* weights, const char* name);
