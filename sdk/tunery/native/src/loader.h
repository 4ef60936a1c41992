// What the readers of an artifact's files share. Any of these functions may end the whole load.
#pragma once

#include <setjmp.h>
#include <stdio.h>

#include "errors.h"

// Things that are given up together, the latest first.
typedef struct Cleanup Cleanup;
typedef struct {
  Cleanup* latest;
} Arena;

void arena_clear(Arena* arena);

typedef struct {
  const char* folder;
  const char* file;  // The one that is being read.
  Arena* kept;       // Until the model is unloaded.
  Arena scratch;     // Until the load ends.
  jmp_buf failure;
} Loader;

// With the error that has been set.
_Noreturn void give_up(Loader* loader);
PRINTF_LIKE(2) _Noreturn void damaged(Loader* loader, const char* format, ...);
PRINTF_LIKE(2) _Noreturn void incompatible(Loader* loader, const char* format, ...);
_Noreturn void lacks_memory(Loader* loader);
void require(Loader* loader, bool is_well_formed);

// Zeroed memory.
void* allocate(Loader* loader, Arena* arena, size_t count, size_t size);
#define KEPT(loader, type, count) ((type*)allocate(loader, (loader)->kept, count, sizeof(type)))
#define SCRATCH(loader, type, count) \
  ((type*)allocate(loader, &(loader)->scratch, count, sizeof(type)))

void defer(Loader* loader, Arena* arena, void (*cleanup)(void*), void* argument);
const char* kept_text(Loader* loader, const char* text);
PRINTF_LIKE(2) char* formatted(Loader* loader, const char* format, ...);

// Binary data in TVM's formats.
typedef struct {
  Loader* loader;
  FILE* file;
  size_t left;
} Reader;

Reader open_file(Loader* loader, const char* name);
Reader open_memory(Loader* loader, const void* bytes, size_t size);
void read_into(Reader* reader, void* destination, size_t size);
int32_t read_int32(Reader* reader);
int64_t read_int64(Reader* reader);
// Of items that follow, each of at least `item_size` bytes.
size_t read_count(Reader* reader, size_t item_size);
// These three give scratch memory. Bytes and text end with an added zero.
char* read_bytes(Reader* reader, size_t size);
char* read_text(Reader* reader);
int64_t* read_numbers(Reader* reader, size_t* count);
