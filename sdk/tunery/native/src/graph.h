// Reads graph.json: each set of shapes, with the function that computes it.
#pragma once

#include "json.h"
#include "program.h"
#include "weights.h"

typedef struct {
  size_t input;
  int axis;
} Axis;

typedef struct {
  DataType dtype;
  tunery_tensor fallback;  // An optional one's value.
  Axis* first_of_name;     // For each open size: where its name first appears.
} Input;

typedef struct {
  const tunery_spec* specs;
  Input* inputs;
  bool is_open;
  size_t alignment;     // What the kernels assume of an input's address, beyond that of its type.
  size_t random_state;  // Its register, or SIZE_MAX.
  Function function;
} Variant;

typedef struct {
  tunery_description description;
  Variant* variants;  // One for each of its signatures.
} Graph;

Graph read_graph(Loader* loader, const Json* labels, const Program* program,
                 const Weights* weights);
