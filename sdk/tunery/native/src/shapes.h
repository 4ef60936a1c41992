// Finds the set of shapes that takes a call's inputs, or says why none does.
#pragma once

#include "graph.h"

// The fixed one that takes them, or else the first open one that does. NULL comes with an error.
const Variant* variant_for(const Graph* graph, const tunery_tensor* inputs);

// The one that was given, or else its default.
const tunery_tensor* input_of(const Variant* variant, const tunery_tensor* inputs, size_t number);

// Adds their names, types and shapes to the error's message.
void explain_inputs(const Graph* graph, const tunery_tensor* inputs);
