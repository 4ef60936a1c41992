#include "memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "errors.h"
#include "gpu.h"
#include "lock.h"

enum {
  PAGE = 4096,
  LEAST_MAPPED = 128 * 1024,  // What `malloc` frees may never go back to the system.
};

struct Spare {
  size_t size;  // Here too, so that a search reads one array.
  Block* block;
};

static Pool results;
static size_t results_kept;
_Thread_local Pool* scratch_pool;

Block* new_block(size_t size, int gpu) {
  bool is_inside = !gpu && size < LEAST_MAPPED;
  Block* block = malloc(sizeof(Block) + (is_inside ? size + ALIGNMENT : 0));
  if (block) {
    *block = (Block){.size = size, .references = 1};
    if (is_inside) {
      block->data = (char*)(block + 1) + -(uintptr_t)(block + 1) % ALIGNMENT;
    } else if (gpu) {
      block->data = size <= INT64_MAX ? gpu_allocate(gpu, size, &block->on_device) : NULL;
    } else {
      block->data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    if (block->data && block->data != MAP_FAILED) return block;
    free(block);
  }
  fail(TUNERY_OUT_OF_MEMORY, "There is not enough memory for %zu bytes.", size);
  return NULL;
}

void free_block(Block* block) {
  if (!block) return;
  if (block->on_device) {
    gpu_free(block->on_device);
  } else if (block->size >= LEAST_MAPPED) {
    munmap(block->data, block->size);
  }
  free(block);
}

static Block* remove_spare(Pool* pool, size_t place) {
  struct Spare* spare = pool->spares + place;
  Block* block = spare->block;
  if (place < --pool->count) memmove(spare, spare + 1, (pool->count - place) * sizeof *spare);
  block->references = 1;
  return block;
}

// The smallest spare with up to twice the size. Failing that it gives up one with half of the size
// or more, so that sizes which keep growing do not leave a block each.
static Block* nearest_spare(Pool* pool, size_t size) {
  size_t none = pool->count, best = none, outgrown = none;
  for (size_t place = pool->count; place--;) {  // The latest is the warmest.
    size_t own = pool->spares[place].size;
    if (own == size) return remove_spare(pool, place);
    if (own < size) {
      if (own >= size / 2) outgrown = place;
    } else if (own / 2 <= size && (best == none || own < pool->spares[best].size)) {
      best = place;
    }
  }
  if (best == none) best = outgrown;
  return best == none ? NULL : remove_spare(pool, best);
}

static Block* at_least(Block* spare, size_t size, size_t new_size, int gpu) {
  if (spare && spare->size >= size) return spare;
  free_block(spare);
  return new_block(new_size, gpu);
}

Block* take_block(Pool* pool, size_t size) {
  if (size < ALIGNMENT) size = ALIGNMENT;
  Block* block = at_least(nearest_spare(pool, size), size, size, pool->gpu);
  if (block) block->home = pool;
  return block;
}

Block* take_result(size_t size) {
  if (size < PAGE || size > SIZE_MAX / 2) return new_block(size, 0);
  lock();
  Block* spare = nearest_spare(&results, size);
  unlock();
  return at_least(spare, size, size + size / 8, 0);  // A decoder's caches grow in every call.
}

// It returns the block if there is no room for it.
static Block* add_spare(Pool* pool, Block* block) {
  if (pool->count == pool->room) {
    struct Spare* spares = realloc(pool->spares, 2 * (pool->room + 8) * sizeof *spares);
    if (!spares) return block;
    pool->spares = spares;
    pool->room = 2 * (pool->room + 8);
  }
  pool->spares[pool->count++] = (struct Spare){block->size, block};
  return NULL;
}

void drop_block(Block* block) {
  if (!block || --block->references) return;
  if (block->home) {
    block = add_spare(block->home, block);
  } else if (block->size >= PAGE) {
    lock();
    block = add_spare(&results, block);
    if (results.count > results_kept) block = remove_spare(&results, 0);
    unlock();
  }
  free_block(block);
}

void clear_pool(Pool* pool) {
  while (pool->count) free_block(pool->spares[--pool->count].block);
  free(pool->spares);
  pool->spares = NULL;
  pool->room = 0;
}

void keep_more_results(ptrdiff_t count) {
  Pool dropped = {0};
  lock();
  results_kept += count;
  if (count < 0) {  // Which of them were an unloaded model's is not known.
    dropped = results;
    results = (Pool){0};
  }
  unlock();
  clear_pool(&dropped);
}

void* allocate_scratch(int, int, uint64_t size, int, int) {
  Pool* pool = scratch_pool;
  Block* block = take_block(pool, size);
  if (!block) return NULL;
  block->lent_before = pool->lent;
  pool->lent = block;
  return block->data;
}

int free_scratch(int, int, void* data) {
  Block** link = &scratch_pool->lent;
  while ((*link)->data != data) link = &(*link)->lent_before;
  Block* block = *link;
  *link = block->lent_before;
  drop_block(block);
  return 0;
}

void reclaim_scratch(Pool* pool) {
  for (Block* block; (block = pool->lent); drop_block(block)) pool->lent = block->lent_before;
}
