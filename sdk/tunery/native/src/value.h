// What a register of a program holds, and what its constants and weights are.
#pragma once

#include "memory.h"

typedef struct {
  // A shape is its rank and its sizes, a type is its dtype, and a storage is its data and device.
  Tensor tensor;
  int64_t number;
  Block* block;  // It has a reference to the memory of a tensor or a storage, unless that is lent.
  bool is_number;
} Value;
