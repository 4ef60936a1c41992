#include "library.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu.h"
#include "memory.h"
#include "threads.h"

static void raise_in_parts(const char* kind, const char** parts, int32_t count) {
  bool is_refusal = strcmp(kind, "TuneryRefusal") == 0;
  fail(is_refusal ? TUNERY_INVALID_INPUTS : TUNERY_FAILED, is_refusal ? "" : "The model failed: ");
  for (int n = 0; n < count; n++) explain("%s", parts[n] ? parts[n] : "");
}

static void raise_whole(const char* kind, const char* message) {
  raise_in_parts(kind, &message, 1);
}

typedef struct {
  Loader* loader;
  char* bytes;
  size_t size;
} Image;

static void* part_of(const Image* image, uint64_t start, uint64_t size) {
  require(image->loader, start <= image->size && size <= image->size - start);
  return image->bytes + start;
}

// Kernels import one function of TVM's by name. Exporting ours under that name would take it from
// a TVM in the same process, so the symbol is given our address before the library is opened.
static void bind_import(const Image* image, const char* name, void* function) {
  const Elf64_Ehdr* header = part_of(image, 0, sizeof *header);
  require(image->loader, memcmp(header->e_ident, ELFMAG, SELFMAG) == 0);
  const Elf64_Shdr* sections = part_of(image, header->e_shoff, header->e_shnum * sizeof *sections);
  for (const Elf64_Shdr* table = sections; table < sections + header->e_shnum; table++) {
    if (table->sh_type != SHT_DYNSYM) continue;
    require(image->loader, table->sh_link < header->e_shnum);
    Elf64_Sym* symbols = part_of(image, table->sh_offset, table->sh_size);
    for (Elf64_Sym* each = symbols; each < symbols + table->sh_size / sizeof *each; each++) {
      if (strcmp(part_of(image, sections[table->sh_link].sh_offset + each->st_name, 1), name)) {
        continue;
      }
      each->st_shndx = SHN_ABS;
      each->st_value = (uintptr_t)function;
      each->st_other = STV_HIDDEN;
    }
  }
}

// The dynamic loader answers a path that it has open with the old code, and descriptors' numbers
// are used again. So the path spells the file's own number too, in steps that lead nowhere.
static char* unique_path(Loader* loader, int descriptor, uint64_t inode) {
  char process[32] = "", steps[2 * 64 + 1] = "";
  // A debugger would take "self" for itself.
  if (readlink("/proc/self", process, sizeof process - 1) < 0) strcpy(process, "self");
  for (; inode; inode >>= 1) strcat(steps, inode & 1 ? "./" : "/");
  return formatted(loader, "/proc/%s/fd/%s%d", process, steps, descriptor);
}

static void close_descriptor(void* descriptor) { close((intptr_t)descriptor); }

// In memory, so that it needs no folder to write to, and survives the file being overwritten.
static char* private_copy(const Image* image) {
  Loader* loader = image->loader;
  int descriptor = memfd_create("model.so", MFD_CLOEXEC);
  if (descriptor >= 0) {
    defer(loader, &loader->scratch, close_descriptor, (void*)(intptr_t)descriptor);
  }
  struct stat status;
  if (descriptor < 0 || write(descriptor, image->bytes, image->size) != (ssize_t)image->size ||
      fstat(descriptor, &status)) {
    fail(TUNERY_FAILED, "Cannot copy model.so into memory: %s.", strerror(errno));
    give_up(loader);
  }
  return unique_path(loader, descriptor, status.st_ino);
}

static void close_library(void* library) { dlclose(library); }

static void set_pointer(void* library, const char* name, void* function) {
  void** pointer = dlsym(library, name);
  if (pointer) *pointer = function;
}

void* open_library(Loader* loader, Reader* file, int gpu) {
  const size_t size = file->left;
  const Image image = {loader, read_bytes(file, size), size};
  bind_import(&image, "TVMFFIErrorSetRaisedFromCStrParts", raise_in_parts);
  const char* path = private_copy(&image);
  // It names no library, but may call these two.
  dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
  dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_GLOBAL);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) damaged(loader, "cannot be loaded (%s)", strchrnul(dlerror(), ' '));
  defer(loader, loader->kept, close_library, library);

  if (gpu) {
    gpu_adopt(loader, path);
  } else {
    set_pointer(library, "__TVMBackendAllocWorkspace", allocate_scratch);
    set_pointer(library, "__TVMBackendFreeWorkspace", free_scratch);
  }
  set_pointer(library, "__TVMFFIErrorSetRaisedFromCStr", raise_whole);
  set_pointer(library, "__TVMBackendParallelLaunch", tunery_parallel_loop);
  return library;
}
