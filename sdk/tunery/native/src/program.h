// Decodes the program in model.so, which is for TVM's Relax VM.
#pragma once

#include "loader.h"
#include "value.h"

typedef enum {
  OP_KERNEL,
  OP_JUMP,
  OP_JUMP_UNLESS,
  OP_NOTHING,
  OP_ALLOCATE_RESULT,  // A tensor that may be an output, and so gets memory of its own.
  // The VM's built-in functions:
  OP_ALLOCATE_STORAGE,
  OP_ALLOCATE_TENSOR,
  OP_ALLOCATE_HEAP,
  OP_RESHAPE,
  OP_ASSIGN,
  OP_CLEAR,
  OP_MAKE_SHAPE,
  OP_MAKE_NUMBER,
  OP_MATCH_SHAPE,
  OP_TENSOR_TO_SHAPE,
  OP_READ_CONDITION,
  OP_TO_DEVICE,
  OP_COPY_INTO,
  OP_RETURN,
} Operation;

typedef struct {
  const Value* constant;  // Or NULL, and then it is a register.
  size_t place;
} Operand;

typedef struct {
  Operation operation;
  int count;
  Operand* operands;
  size_t result;   // A register.
  ptrdiff_t jump;  // In instructions.
  Kernel kernel;
  const char* name;
} Instruction;

typedef struct {
  Instruction* code;
  size_t length;
  size_t registers;  // Its arguments come first, and the last takes results that nothing reads.
  int most_operands, most_rank;
} Function;

typedef struct Program Program;

const Program* read_program(Loader* loader, void* library);

// Each argument that is not NULL in `known` becomes that constant.
Function decode_function(Loader* loader, const Program* program, const char* name,
                         const Value* const* known, size_t argument_count, size_t output_count);

// Lets kernels write the outputs where the caller will find them.
void give_results_their_own_memory(Loader* loader, Function* function);
