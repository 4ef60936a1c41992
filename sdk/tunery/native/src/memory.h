// Blocks of memory, and pools that keep them for the next call: new pages cost a fault each.
#pragma once

#include "abi.h"
#include "tunery.h"

enum { ALIGNMENT = 64 };  // Of every block.

typedef struct Pool Pool;

typedef struct Block {
  void* data;
  size_t size;
  int references;  // Only one thread at a time has any.
  Pool* home;      // NULL for a result, which can outlive its model.
  bool is_given;   // To the caller, as an output.
  void* on_device;
  struct Block* lent_before;
} Block;

// For one thread at a time. A zeroed one is for the host's memory.
struct Pool {
  int gpu;  // Its kind of device, or 0.
  size_t count, room;
  struct Spare* spares;
  Block* lent;  // A kernel's scratch memory.
};

// A block has one reference at first. These three give NULL, and an error, if there is no memory.
Block* new_block(size_t size, int gpu);
Block* take_block(Pool* pool, size_t size);
Block* take_result(size_t size);

void free_block(Block* block);
void drop_block(Block* block);
void clear_pool(Pool* pool);

// Changes the count of dropped results that the process keeps for later calls.
void keep_more_results(ptrdiff_t count);

// Kernels take their scratch memory from the pool that their thread has named.
extern _Thread_local Pool* scratch_pool;
void* allocate_scratch(int device, int number, uint64_t size, int code, int bits);
int free_scratch(int device, int number, void* data);
// A kernel that fails frees none of it.
void reclaim_scratch(Pool* pool);
