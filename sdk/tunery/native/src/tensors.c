#include "tensors.h"

#include <string.h>

static const struct {
  const char* name;
  uint8_t code, bits;
} TYPES[] = {
    {"float32", CODE_FLOAT, 32}, {"int64", CODE_INT, 64},     {"int32", CODE_INT, 32},
    {"int16", CODE_INT, 16},     {"int8", CODE_INT, 8},       {"uint64", CODE_UINT, 64},
    {"uint32", CODE_UINT, 32},   {"uint16", CODE_UINT, 16},   {"uint8", CODE_UINT, 8},
    {"float64", CODE_FLOAT, 64}, {"float16", CODE_FLOAT, 16}, {"bool", CODE_BOOL, 8},
};
enum { TYPE_COUNT = sizeof TYPES / sizeof *TYPES };

const char* dtype_name(DataType dtype) {
  for (int n = 0; n < TYPE_COUNT; n++) {
    if (TYPES[n].code == dtype.code && TYPES[n].bits == dtype.bits) return TYPES[n].name;
  }
  return NULL;
}

bool dtype_named(const char* name, DataType* dtype) {
  for (int n = 0; n < TYPE_COUNT; n++) {
    if (strcmp(TYPES[n].name, name) == 0) {
      *dtype = (DataType){TYPES[n].code, TYPES[n].bits, 1};
      return true;
    }
  }
  return false;
}

// The first axis from which on the elements lie side by side.
static int compact_from(const tunery_tensor* tensor, DataType dtype) {
  int axis = tensor->strides ? tensor->rank : 0;
  for (size_t step = item_size(dtype); axis > 0; step *= tensor->shape[--axis]) {
    if (tensor->shape[axis - 1] != 1 && (size_t)tensor->strides[axis - 1] != step) break;
  }
  return axis;
}

bool is_compact(const tunery_tensor* tensor, DataType dtype) {
  return compact_from(tensor, dtype) == 0;
}

// Copies the runs of `run` bytes that the axes from `axis` to `last` lead to.
static char* gather(char* to, const char* from, const tunery_tensor* tensor, int axis, int last,
                    size_t run) {
  const int64_t count = tensor->shape[axis], stride = tensor->strides[axis];
  if (axis < last) {
    for (int64_t n = 0; n < count; n++) {
      to = gather(to, from + n * stride, tensor, axis + 1, last, run);
    }
    return to;
  }
#define COPY_RUNS(size) \
  for (int64_t n = 0; n < count; n++) memcpy(to + n * size, from + n * stride, size)
  switch (run) {  // A known size makes `memcpy` one instruction.
    case 1: COPY_RUNS(1); break;
    case 2: COPY_RUNS(2); break;
    case 4: COPY_RUNS(4); break;
    case 8: COPY_RUNS(8); break;
    default: COPY_RUNS(run);
  }
  return to + count * run;
}

void copy_compactly(void* destination, const tunery_tensor* tensor, DataType dtype) {
  if (!byte_count(tensor->rank, tensor->shape, dtype)) return;
  int axis = compact_from(tensor, dtype);
  size_t run = byte_count(tensor->rank - axis, tensor->shape + axis, dtype);
  if (axis) {
    gather(destination, tensor->data, tensor, 0, axis - 1, run);
  } else {
    memcpy(destination, tensor->data, run);
  }
}

int64_t integer_at(const Tensor* tensor, size_t index) {
  switch (item_size(tensor->dtype)) {
    case 1: return ((const int8_t*)tensor->data)[index];
    case 2: return ((const int16_t*)tensor->data)[index];
    case 4: return ((const int32_t*)tensor->data)[index];
    default: return ((const int64_t*)tensor->data)[index];
  }
}
