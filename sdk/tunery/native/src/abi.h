// How TVM's kernels take their arguments: DLPack's tensors, within TVM FFI's tagged values.
#pragma once

#include <stdint.h>

enum { DEVICE_CPU = 1, DEVICE_CUDA = 2, DEVICE_OPENCL = 4, DEVICE_METAL = 8 };
enum { CODE_INT = 0, CODE_UINT = 1, CODE_FLOAT = 2, CODE_BOOL = 6 };

typedef struct {
  int32_t kind, number;
} Device;

typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DataType;

typedef struct {
  void* data;
  Device device;
  int32_t rank;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;  // NULL, since all of ours are compact.
  uint64_t byte_offset;
} Tensor;

enum {
  TAG_NONE = 0,
  TAG_INT = 1,
  TAG_DTYPE = 5,
  TAG_DEVICE = 6,
  TAG_TENSOR_POINTER = 7,
  TAG_C_STRING = 8,
  TAG_STRING = 65,
  TAG_SHAPE = 69,
};

typedef struct {
  int32_t tag;
  uint32_t padding;
  union {
    int64_t number;
    const void* pointer;
    DataType dtype;
    Device device;
  };
} Argument;

// Both return 0, or else have raised an error.
typedef int (*Kernel)(void* unused, const Argument* arguments, int32_t count, Argument* result);

// The body of a parallel loop runs one of `count` equal parts. The last ones may be empty.
typedef struct {
  void* unused;
  int32_t count;
} Tasks;
typedef int (*LoopBody)(int task, const Tasks* tasks, void* closure);
