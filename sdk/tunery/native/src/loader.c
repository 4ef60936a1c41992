#include "loader.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct Cleanup {
  Cleanup* earlier;
  void (*function)(void*);
  void* argument;
  max_align_t memory[];
};

void arena_clear(Arena* arena) {
  for (Cleanup* each; (each = arena->latest); free(each)) {
    arena->latest = each->earlier;
    if (each->function) each->function(each->argument);
  }
}

static Cleanup* add_cleanup(Arena* arena, size_t size) {
  Cleanup* added = calloc(1, sizeof(Cleanup) + size);
  if (added) {
    added->earlier = arena->latest;
    arena->latest = added;
  }
  return added;
}

void give_up(Loader* loader) { longjmp(loader->failure, 1); }

void damaged(Loader* loader, const char* format, ...) {
  fail(TUNERY_INVALID_ARTIFACT, "%s/%s ", loader->folder, loader->file);
  va_list values;
  va_start(values, format);
  explain_with(format, values);
  va_end(values);
  explain(". Download or compile the model again, into a new folder.");
  give_up(loader);
}

void incompatible(Loader* loader, const char* format, ...) {
  fail(TUNERY_INCOMPATIBLE_ARTIFACT, "The artifact ");
  va_list values;
  va_start(values, format);
  explain_with(format, values);
  va_end(values);
  explain(". Compile it for this host.");
  give_up(loader);
}

void lacks_memory(Loader* loader) {
  fail(TUNERY_OUT_OF_MEMORY, "There is not enough memory to load %s.", loader->folder);
  give_up(loader);
}

void require(Loader* loader, bool is_well_formed) {
  if (!is_well_formed) damaged(loader, "is damaged, or from a later Tunery");
}

void* allocate(Loader* loader, Arena* arena, size_t count, size_t size) {
  Cleanup* added = count < PTRDIFF_MAX / size ? add_cleanup(arena, count * size) : NULL;
  if (!added) lacks_memory(loader);
  return added->memory;
}

void defer(Loader* loader, Arena* arena, void (*cleanup)(void*), void* argument) {
  Cleanup* added = add_cleanup(arena, 0);
  if (!added) {
    cleanup(argument);
    lacks_memory(loader);
  }
  added->function = cleanup;
  added->argument = argument;
}

const char* kept_text(Loader* loader, const char* text) {
  return strcpy(KEPT(loader, char, strlen(text) + 1), text);
}

char* formatted(Loader* loader, const char* format, ...) {
  char* text;
  va_list values;
  va_start(values, format);
  int length = vasprintf(&text, format, values);
  va_end(values);
  if (length < 0) lacks_memory(loader);
  defer(loader, &loader->scratch, free, text);
  return text;
}

static void close_file(void* file) { fclose(file); }

static Reader reader_of(Loader* loader, FILE* file, size_t size) {
  if (!file) damaged(loader, "cannot be read (%s)", strerror(errno));
  defer(loader, &loader->scratch, close_file, file);
  return (Reader){loader, file, size};
}

Reader open_file(Loader* loader, const char* name) {
  loader->file = name;
  Reader reader =
      reader_of(loader, fopen(formatted(loader, "%s/%s", loader->folder, name), "re"), 0);
  struct stat status;
  require(loader, fstat(fileno(reader.file), &status) == 0 && S_ISREG(status.st_mode));
  reader.left = status.st_size;
  return reader;
}

Reader open_memory(Loader* loader, const void* bytes, size_t size) {
  return reader_of(loader, fmemopen((void*)bytes, size, "r"), size);
}

void read_into(Reader* reader, void* destination, size_t size) {
  require(reader->loader,
          size <= reader->left && fread(destination, 1, size, reader->file) == size);
  reader->left -= size;
}

int32_t read_int32(Reader* reader) {
  int32_t number;
  read_into(reader, &number, sizeof number);
  return number;
}

int64_t read_int64(Reader* reader) {
  int64_t number;
  read_into(reader, &number, sizeof number);
  return number;
}

size_t read_count(Reader* reader, size_t item_size) {
  size_t count = read_int64(reader);
  require(reader->loader, count <= reader->left / item_size);
  return count;
}

char* read_bytes(Reader* reader, size_t size) {
  char* bytes = SCRATCH(reader->loader, char, size + 1);
  read_into(reader, bytes, size);
  return bytes;
}

char* read_text(Reader* reader) { return read_bytes(reader, read_count(reader, 1)); }

int64_t* read_numbers(Reader* reader, size_t* count) {
  *count = read_count(reader, sizeof(int64_t));
  return (int64_t*)read_bytes(reader, *count * sizeof(int64_t));
}
