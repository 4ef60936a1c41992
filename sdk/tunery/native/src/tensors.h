// Tensors' types, sizes and layouts.
#pragma once

#include "abi.h"
#include "tunery.h"

// NULL if it has none. The name lasts as long as the process.
const char* dtype_name(DataType dtype);
bool dtype_named(const char* name, DataType* dtype);

static inline size_t item_size(DataType dtype) { return (dtype.bits * dtype.lanes + 7) / 8; }

// SIZE_MAX if no memory could hold it.
static inline size_t byte_count(int rank, const int64_t* shape, DataType dtype) {
  size_t bytes = item_size(dtype);
  for (int axis = 0; axis < rank; axis++) {
    if (__builtin_mul_overflow(bytes, shape[axis], &bytes)) bytes = SIZE_MAX;
  }
  return bytes;
}

static inline size_t bytes_of(const Tensor* tensor) {
  return byte_count(tensor->rank, tensor->shape, tensor->dtype);
}

bool is_compact(const tunery_tensor* tensor, DataType dtype);
void copy_compactly(void* destination, const tunery_tensor* tensor, DataType dtype);

// One element of a tensor of signed integers or flags.
int64_t integer_at(const Tensor* tensor, size_t index);
