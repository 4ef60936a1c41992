#include "machine.h"

#include <stdlib.h>
#include <string.h>

#include "gpu.h"
#include "host.h"
#include "outputs.h"
#include "tensors.h"

// Of a size's two operands, the first says whether the second is a number or a slot of the heap.
enum { SIZE_IS_NUMBER, SIZE_IS_SLOT };

static const Device HOST = {DEVICE_CPU, 0};

Machine* new_machine(const Function* largest, int gpu) {
  const size_t count = largest->registers, rank = largest->most_rank;
  Machine* machine = calloc(1, sizeof(Machine) + count * (sizeof(Value) + rank * sizeof(int64_t)) +
                                   largest->most_operands * sizeof(Argument));
  if (!machine) {
    fail(TUNERY_OUT_OF_MEMORY, "There is not enough memory for a call.");
    return NULL;
  }
  machine->gpu = machine->device.gpu = gpu;
  machine->most_rank = rank;
  machine->registers = (Value*)(machine + 1);
  machine->arguments = (Argument*)(machine->registers + count);
  int64_t* sizes = (int64_t*)(machine->arguments + largest->most_operands);
  for (size_t n = 0; n < count; n++) machine->registers[n].tensor.shape = sizes + n * rank;
  return machine;
}

void free_machine(Machine* machine) {
  clear_pool(&machine->host);
  clear_pool(&machine->device);
  free(machine);
}

// It takes over one reference to `block`. The shape is copied.
static bool hold(Value* value, Block* block, Tensor tensor) {
  drop_block(value->block);
  value->block = block;
  value->is_number = false;
  for (int axis = 0; axis < tensor.rank; axis++) value->tensor.shape[axis] = tensor.shape[axis];
  tensor.shape = value->tensor.shape;
  value->tensor = tensor;
  return true;
}

static bool hold_number(Value* value, int64_t number) {
  value->is_number = true;
  value->number = number;
  return true;
}

static bool hold_new(Value* value, Block* block, Tensor tensor) {
  if (!block) return false;
  tensor.data = block->data;
  return hold(value, block, tensor);
}

static bool is_on_gpu(const Tensor* tensor) { return tensor->device.kind != DEVICE_CPU; }

static bool allocate_on(Machine* machine, int device, Value* value, Tensor tensor) {
  tensor.device = (Device){device, 0};
  Pool* pool = is_on_gpu(&tensor) ? &machine->device : &machine->host;
  return hold_new(value, take_block(pool, bytes_of(&tensor)), tensor);
}

// `value` may be the register of `source`.
static bool move_to(Machine* machine, int device, Value* value, const Value* source) {
  const Value old = *source;
  if (old.block) old.block->references++;
  bool is_done =
      allocate_on(machine, device, value, old.tensor) && gpu_copy(&old.tensor, &value->tensor);
  drop_block(old.block);
  return is_done;
}

// A tensor in the memory of `source`, from `offset` on.
static bool view(Value* value, const Value* source, size_t offset, const Tensor* shape,
                 DataType dtype) {
  const Tensor tensor = {
      .data = (char*)source->tensor.data + offset,
      .device = source->tensor.device,
      .rank = shape->rank,
      .dtype = dtype,
      .shape = shape->shape,
  };
  if (offset > bytes_of(&source->tensor) ||
      bytes_of(&tensor) > bytes_of(&source->tensor) - offset) {
    return fail(TUNERY_FAILED, "The model failed: a tensor is larger than its memory.");
  }
  if (source->block) source->block->references++;
  return hold(value, source->block, tensor);
}

bool give_input(Machine* machine, size_t place, const tunery_tensor* input, DataType dtype,
                size_t alignment) {
  Value* value = &machine->registers[place];
  const Tensor tensor = {input->data, HOST, input->rank, dtype, .shape = (int64_t*)input->shape};
  const uintptr_t address = (uintptr_t)input->data;
  // Indices are copied, since another thread could change them after they have been checked.
  bool holds_indices = dtype.code == CODE_INT && dtype.bits >= 32;
  bool is_aligned = address && address % alignment == 0 && address % item_size(dtype) == 0;
  if (is_compact(input, dtype) && (machine->gpu || (is_aligned && !holds_indices))) {
    hold(value, NULL, tensor);
  } else {
    if (!allocate_on(machine, DEVICE_CPU, value, tensor)) return false;
    copy_compactly(value->tensor.data, input, dtype);
  }
  return !machine->gpu || move_to(machine, machine->gpu, value, value);
}

static const Value* operand(const Machine* machine, const Instruction* instruction, int number) {
  const Operand* operand = &instruction->operands[number];
  return operand->constant ? operand->constant : &machine->registers[operand->place];
}

#define NUMBER(n) (operand(machine, instruction, n)->number)
#define TENSOR(n) (&operand(machine, instruction, n)->tensor)

static bool call_kernel(Machine* machine, const Instruction* instruction) {
  for (int n = 0; n < instruction->count; n++) {
    const Value* value = operand(machine, instruction, n);
    machine->arguments[n] = value->is_number
                                ? (Argument){TAG_INT, .number = value->number}
                                : (Argument){TAG_TENSOR_POINTER, .pointer = &value->tensor};
  }
  Argument nothing = {.tag = TAG_NONE};
  if (instruction->kernel(NULL, machine->arguments, instruction->count, &nothing) == 0) return true;
  if (last_error()->status != TUNERY_OK) return false;
  return machine->gpu ? gpu_failure()
                      : fail(TUNERY_FAILED, "The kernel %s failed.", instruction->name);
}

static bool time_kernel(Machine* machine, const Instruction* instruction,
                        const tunery_hooks* hooks) {
  const int64_t start = nanoseconds();
  if (!call_kernel(machine, instruction) || (machine->gpu && !gpu_wait(machine->gpu))) return false;
  hooks->on_kernel(hooks->user, instruction->name, (nanoseconds() - start) * 1e-9);
  return true;
}

static int64_t size_from(const Machine* machine, const Instruction* instruction, int first) {
  const int64_t* heap = TENSOR(0)->data;
  return NUMBER(first) == SIZE_IS_SLOT ? heap[NUMBER(first + 1)] : NUMBER(first + 1);
}

static bool make_shape(Machine* machine, const Instruction* instruction, Value* result) {
  result->tensor.rank = NUMBER(1);
  for (int axis = 0; axis < result->tensor.rank; axis++) {
    result->tensor.shape[axis] = size_from(machine, instruction, 2 + 2 * axis);
  }
  return true;
}

// Writes the sizes that only a run shows into their slots.
static bool match_shape(Machine* machine, const Instruction* instruction) {
  const Tensor* tensor = TENSOR(0);
  int64_t* heap = TENSOR(1)->data;
  bool matches = tensor->rank == NUMBER(2);
  for (int axis = 0; matches && axis < tensor->rank; axis++) {
    if (NUMBER(3 + 2 * axis) == SIZE_IS_SLOT) {
      heap[NUMBER(4 + 2 * axis)] = tensor->shape[axis];
    } else {
      matches = NUMBER(4 + 2 * axis) == tensor->shape[axis];
    }
  }
  return matches || fail(TUNERY_FAILED, "The model failed: a tensor has an unforeseen shape.");
}

// A GPU's tensor is read from a copy, which `result` holds meanwhile.
static const Tensor* readable(Machine* machine, const Value* source, Value* result) {
  if (!is_on_gpu(&source->tensor)) return &source->tensor;
  return move_to(machine, DEVICE_CPU, result, source) ? &result->tensor : NULL;
}

static bool tensor_to_shape(Machine* machine, const Value* source, Value* result) {
  const Tensor* sizes = readable(machine, source, result);
  if (!sizes) return false;
  if (sizes->rank != 1 || sizes->shape[0] > machine->most_rank) {
    return fail(TUNERY_FAILED, "The model failed: a shape has an unforeseen rank.");
  }
  const int rank = sizes->shape[0];
  for (int axis = 0; axis < rank; axis++) result->tensor.shape[axis] = integer_at(sizes, axis);
  result->tensor.rank = rank;
  return true;
}

static bool run_built_in(Machine* machine, const Instruction* instruction) {
  Value* result = &machine->registers[instruction->result];
  const Value* first = instruction->count ? operand(machine, instruction, 0) : NULL;
  Tensor tensor;
  switch (instruction->operation) {
    case OP_ALLOCATE_STORAGE:
      tensor = *TENSOR(1);
      tensor.dtype = TENSOR(3)->dtype;
      return allocate_on(machine, machine->gpu ? machine->gpu : DEVICE_CPU, result, tensor);
    case OP_ALLOCATE_TENSOR: return view(result, first, NUMBER(1), TENSOR(2), TENSOR(3)->dtype);
    case OP_ALLOCATE_RESULT:
      tensor = (Tensor){NULL, HOST, TENSOR(2)->rank, TENSOR(3)->dtype, .shape = TENSOR(2)->shape};
      return hold_new(result, take_result(bytes_of(&tensor)), tensor);
    case OP_ALLOCATE_HEAP:
      tensor = (Tensor){.rank = 1, .dtype = {CODE_INT, 64, 1}, .shape = (int64_t*)&NUMBER(1)};
      return allocate_on(machine, DEVICE_CPU, result, tensor);
    case OP_RESHAPE: return view(result, first, 0, TENSOR(1), first->tensor.dtype);
    case OP_ASSIGN: return view(result, first, 0, &first->tensor, first->tensor.dtype);
    case OP_CLEAR: return hold(result, NULL, (Tensor){0});
    case OP_MAKE_SHAPE: return make_shape(machine, instruction, result);
    case OP_MAKE_NUMBER: return hold_number(result, size_from(machine, instruction, 1));
    case OP_MATCH_SHAPE: return match_shape(machine, instruction);
    case OP_TENSOR_TO_SHAPE: return tensor_to_shape(machine, first, result);
    case OP_READ_CONDITION: {
      const Tensor* flag = readable(machine, first, result);
      return flag && hold_number(result, integer_at(flag, 0));
    }
    case OP_TO_DEVICE: return move_to(machine, NUMBER(1), result, first);
    case OP_COPY_INTO: return gpu_copy(TENSOR(0), TENSOR(1));
    default: return true;
  }
}

static bool give_outputs(Machine* machine, const Instruction* instruction, tunery_tensor* outputs) {
  for (int n = 0; n < instruction->count; n++) {
    if (!make_output(operand(machine, instruction, n), &outputs[n])) {
      while (n--) tunery_release(&outputs[n]);
      return false;
    }
  }
  return true;
}

bool execute(Machine* machine, const Function* function, Interrupts* interrupts,
             tunery_tensor* outputs) {
  const tunery_hooks* hooks = interrupts->hooks;
  last_error()->status = TUNERY_OK;
  for (const Instruction* instruction = function->code;; instruction++) {
    switch (instruction->operation) {
      case OP_KERNEL:
        if (!may_go_on(interrupts)) return false;
        if (!(hooks->on_kernel ? time_kernel(machine, instruction, hooks)
                               : call_kernel(machine, instruction))) {
          return false;
        }
        break;
      case OP_JUMP_UNLESS:
        if (!NUMBER(0)) instruction += instruction->jump - 1;
        break;
      case OP_JUMP: instruction += instruction->jump - 1; break;
      case OP_RETURN: return give_outputs(machine, instruction, outputs);
      default:
        if (!run_built_in(machine, instruction)) return false;
    }
  }
}

void clear_registers(Machine* machine, const Function* function) {
  // The last first, so that the next call finds each block on top when it asks for it.
  for (Value* each = machine->registers + function->registers; each-- > machine->registers;) {
    drop_block(each->block);
    each->block = NULL;
  }
  reclaim_scratch(&machine->host);
}
