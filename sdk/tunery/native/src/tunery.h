// Tunery's runtime: loads a compiled model and runs it. Link with -ltunery.
//
// Any number of threads may call one model at once. A child that is forked after the load may call
// a model for a CPU too.
#ifndef TUNERY_H_
#define TUNERY_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct tunery_model tunery_model;

typedef enum {
  TUNERY_OK,
  TUNERY_INVALID_ARTIFACT,       // A file is missing or damaged.
  TUNERY_INCOMPATIBLE_ARTIFACT,  // It was built for another machine.
  TUNERY_INVALID_INPUTS,         // The model cannot take their types, sizes or values.
  TUNERY_OUT_OF_MEMORY,
  TUNERY_INTERRUPTED,
  TUNERY_FAILED,
} tunery_status;

// The size of an axis. It is fixed if `min` equals `max`.
typedef struct {
  const char* name;  // Or NULL. Sizes with the same name are equal.
  int64_t min, max;
} tunery_size;

typedef struct {
  const char* name;
  const char* dtype;  // As NumPy names it, such as "float32".
  int rank;           // -1 for an output whose rank varies.
  const tunery_size* shape;
  bool optional;  // An input that a call may leave out.
  // A classifier's: the class of each column of scores, or the strings that int64 values stand for.
  size_t label_count;
  const char* const* labels;
} tunery_spec;

// One set of shapes that the model was compiled for.
typedef struct {
  const tunery_spec* inputs;
  const tunery_spec* outputs;
} tunery_signature;

typedef struct {
  int threads;  // The most that one call uses.
  size_t input_count, output_count, signature_count;
  const tunery_signature* signatures;
} tunery_description;

typedef struct {
  const char* dtype;  // NULL leaves an optional input out.
  int rank;
  const int64_t* shape;
  void* data;              // In the host's memory, also for a model that runs on a GPU.
  const int64_t* strides;  // In bytes. NULL is row-major order with no gaps, as outputs have.
  void* owner;             // The runtime's own, in an output.
} tunery_tensor;

// Any of its fields may be NULL. The functions are called on the thread that called `tunery_run`.
typedef struct {
  void* user;
  // It is asked up to ten times a second: between kernels, and within those that threads can share.
  // True ends the call with TUNERY_INTERRUPTED.
  bool (*should_stop)(void* user);
  // It is told each kernel's time. Such a call does not advance the model's random operators.
  void (*on_kernel)(void* user, const char* name, double seconds);
} tunery_hooks;

// Opens the artifact, or the unpacked bundle, in `folder`. Its files may be changed afterwards.
// `threads` is the most that one call uses, and 0 is the count that it was built for.
tunery_status tunery_load(const char* folder, int threads, tunery_model** model);

// The description lasts as long as the model.
const tunery_description* tunery_describe(const tunery_model* model);

// Starts the random operators' sequence again. With NULL, as after a load, it never repeats.
void tunery_seed(tunery_model* model, const uint64_t* seed);

// Both arrays are in the description's order, and `hooks` may be NULL. The inputs are only read.
// After a success each output is the caller's until it is released, even if the model is unloaded.
tunery_status tunery_run(tunery_model* model, const tunery_tensor* inputs, tunery_tensor* outputs,
                         const tunery_hooks* hooks);

void tunery_release(tunery_tensor* output);

// Why this thread's last load or run failed, as a sentence.
const char* tunery_last_error(void);

// Frees the model's code, weights and working memory. No call of it may be under way.
void tunery_unload(tunery_model* model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif  // TUNERY_H_
