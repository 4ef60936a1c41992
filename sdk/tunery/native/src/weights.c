#include "weights.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "gpu.h"
#include "tensors.h"

enum { HUGE_PAGE = 2 << 20, MOST_RANK = 64 };
static const uint64_t FILE_MAGIC = 0xF7E58D4F05049CB7, TENSOR_MAGIC = 0xDD5E40F096B4A13F;

static void forget(void* block) { free_block(block); }

static char* kept_memory(Loader* loader, size_t size, int gpu) {
  Block* block = new_block(size, gpu);
  if (!block) lacks_memory(loader);
  defer(loader, loader->kept, forget, block);
  return block->data;
}

// Kernels stream through their weights, which is faster from huge pages.
static char* room_for(Loader* loader, size_t size) {
  if (size < HUGE_PAGE / 2) return kept_memory(loader, size, 0);  // It would waste most of one.
  char* start = kept_memory(loader, size + 2 * HUGE_PAGE, 0);
  madvise(start, size + 2 * HUGE_PAGE, MADV_HUGEPAGE);
  return start + -(uintptr_t)start % HUGE_PAGE;
}

static void read_magic(Reader* file, uint64_t magic) {
  require(file->loader, (uint64_t)read_int64(file) == magic);
  read_int64(file);  // Reserved.
}

static Tensor read_tensor(Reader* file, char* place) {
  Tensor tensor = {.data = place, .device = {DEVICE_CPU, 0}};
  read_magic(file, TENSOR_MAGIC);
  read_int64(file);  // Its device.
  tensor.rank = read_int32(file);
  require(file->loader, 0 <= tensor.rank && tensor.rank <= MOST_RANK);
  read_into(file, &tensor.dtype, sizeof tensor.dtype);
  tensor.shape = KEPT(file->loader, int64_t, tensor.rank);
  read_into(file, tensor.shape, tensor.rank * sizeof(int64_t));
  require(file->loader, read_count(file, 1) == bytes_of(&tensor));
  read_into(file, place, bytes_of(&tensor));
  return tensor;
}

static Tensor copied_to(Loader* loader, int gpu, Tensor tensor) {
  Tensor copy = tensor;
  copy.data = kept_memory(loader, bytes_of(&tensor) + 1, gpu);
  copy.device.kind = gpu;
  if (!gpu_copy(&tensor, &copy)) give_up(loader);
  return copy;
}

static int by_name(const void* one, const void* other) {
  return strcmp(((const Weight*)one)->name, ((const Weight*)other)->name);
}

Weights read_weights(Loader* loader, Reader* file, int gpu) {
  read_magic(file, FILE_MAGIC);
  const size_t count = read_count(file, sizeof(int64_t));
  Weight* weights = KEPT(loader, Weight, count);
  for (size_t n = 0; n < count; n++) weights[n].name = read_text(file);
  require(loader, read_count(file, 1) == count);

  char* place = room_for(loader, file->left + count * ALIGNMENT);
  for (Weight* each = weights; each < weights + count; each++) {
    const Tensor tensor = each->on_host.tensor = read_tensor(file, place);
    each->for_kernels.tensor = gpu ? copied_to(loader, gpu, tensor) : tensor;
    place += bytes_of(&tensor) + -bytes_of(&tensor) % ALIGNMENT;
  }
  qsort(weights, count, sizeof *weights, by_name);
  return (Weights){count, weights};
}

const Weight* weight_named(Loader* loader, const Weights* weights, const char* name) {
  const Weight wanted = {.name = name};
  const Weight* found = bsearch(&wanted, weights->sorted, weights->count, sizeof wanted, by_name);
  require(loader, found);
  return found;
}
