#include "outputs.h"

#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "gpu.h"
#include "tensors.h"

typedef struct {
  Block* block;
  int64_t shape[];
} Owner;

// The others are inputs, weights, working memory, another output's, or mostly unused.
static bool can_be_given(const Block* block, size_t bytes) {
  return block && !block->home && !block->is_given && block->size / 4 <= bytes + ALIGNMENT;
}

static Block* copy_of(const Tensor* tensor) {
  Block* block = take_result(bytes_of(tensor));
  if (!block) return NULL;
  if (tensor->device.kind == DEVICE_CPU) {
    memcpy(block->data, tensor->data, bytes_of(tensor));
    return block;
  }
  Tensor copy = *tensor;
  copy.data = block->data;
  copy.device.kind = DEVICE_CPU;
  if (gpu_copy(tensor, &copy)) return block;
  drop_block(block);
  return NULL;
}

bool make_output(const Value* value, tunery_tensor* output) {
  const Tensor* tensor = &value->tensor;
  const char* dtype = dtype_name(tensor->dtype);
  if (!dtype) return fail(TUNERY_FAILED, "The model failed: an output has an unknown type.");
  Owner* owner = malloc(sizeof(Owner) + tensor->rank * sizeof(int64_t));
  if (!owner) return fail(TUNERY_OUT_OF_MEMORY, "There is not enough memory for an output.");
  if (can_be_given(value->block, bytes_of(tensor))) {
    owner->block = value->block;
    owner->block->references++;
  } else if (!(owner->block = copy_of(tensor))) {
    free(owner);
    return false;
  }
  owner->block->is_given = true;
  for (int axis = 0; axis < tensor->rank; axis++) owner->shape[axis] = tensor->shape[axis];
  *output = (tunery_tensor){dtype, tensor->rank, owner->shape, owner->block->data, .owner = owner};
  return true;
}

void tunery_release(tunery_tensor* output) {
  Owner* owner = output->owner;
  if (!owner) return;
  owner->block->is_given = false;
  drop_block(owner->block);
  free(owner);
  *output = (tunery_tensor){0};
}
