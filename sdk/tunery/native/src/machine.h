// Runs a function of a program. Each call that is under way has a machine of its own.
#pragma once

#include "interrupts.h"
#include "program.h"

typedef struct Machine {
  int gpu;  // Its kind of device, or 0.
  int most_rank;
  Pool host, device;
  Value* registers;
  Argument* arguments;
  struct Machine* next_idle;
} Machine;

// It has room for any function that is no larger than `largest`. NULL comes with an error.
Machine* new_machine(const Function* largest, int gpu);
void free_machine(Machine* machine);

// Puts an argument into its register, with no copy if the kernels can read it where it lies.
bool give_input(Machine* machine, size_t place, const tunery_tensor* input, DataType dtype,
                size_t alignment);

bool execute(Machine* machine, const Function* function, Interrupts* interrupts,
             tunery_tensor* outputs);

// After each call, whether it has failed or not.
void clear_registers(Machine* machine, const Function* function);
