// The public functions that load, run and unload a model.

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/random.h>

#include "gpu.h"
#include "host.h"
#include "library.h"
#include "lock.h"
#include "machine.h"
#include "shapes.h"
#include "tensors.h"
#include "threads.h"

// A caller often holds one call's outputs during the next.
enum { RESULTS_KEPT_PER_OUTPUT = 2 };

struct tunery_model {
  Arena arena;
  Graph graph;
  int gpu;           // Its kind of device, or 0.
  Function largest;  // Only its sizes are set.
  Parallelism parallelism;
  // The lock guards the rest.
  Machine* idle;
  size_t machine_count;
  bool has_seed;
  uint64_t seed, calls;
};

// A file that is cut off could crash the dynamic loader.
static Reader open_listed(Loader* loader, const Json* manifest, const char* name) {
  loader->file = "manifest.json";
  const Json* entry = json_field(json_field(manifest, "files"), name);
  const size_t size = json_integer(loader, json_field(entry, "size"));
  Reader file = open_file(loader, name);
  if (file.left != size) damaged(loader, "does not have the size that manifest.json gives");
  return file;
}

static void make_room_for(Function* largest, const Function* function) {
  if (function->registers > largest->registers) largest->registers = function->registers;
  if (function->most_rank > largest->most_rank) largest->most_rank = function->most_rank;
  if (function->most_operands > largest->most_operands) {
    largest->most_operands = function->most_operands;
  }
}

static void load(Loader* loader, tunery_model* model, int threads) {
  const Json* manifest = json_read(loader, "manifest.json");
  require(loader, json_integer(loader, json_field(manifest, "format")) == 1);
  check_host(loader, manifest);
  const Json *target = json_field(manifest, "target"), *gpu = json_field(target, "gpu");
  const int built_for = json_integer(loader, json_field(target, "threads"));
  if (gpu->kind != JSON_NULL) {
    model->gpu = gpu_start(loader, json_text(loader, json_field(gpu, "api")));
  }

  Reader file = open_listed(loader, manifest, "model.params");
  const Weights weights = read_weights(loader, &file, model->gpu);
  file = open_listed(loader, manifest, "model.so");
  const Program* program = read_program(loader, open_library(loader, &file, model->gpu));
  model->graph = read_graph(loader, json_field(manifest, "labels"), program, &weights);
  for (size_t n = 0; n < model->graph.description.signature_count; n++) {
    Function* function = &model->graph.variants[n].function;
    if (!model->gpu) give_results_their_own_memory(loader, function);
    make_room_for(&model->largest, function);
  }
  // A library that was built for one thread has no parallel loop.
  join_pool(&model->parallelism, built_for > 1 && threads > 0 ? threads : built_for);
  model->graph.description.threads = model->parallelism.threads;
}

static bool try_to_load(Loader* loader, tunery_model* model, int threads) {
  if (setjmp(loader->failure)) return false;
  load(loader, model, threads);
  return true;
}

tunery_status tunery_load(const char* folder, int threads, tunery_model** loaded) {
  tunery_model* model = *loaded = calloc(1, sizeof *model);
  if (!model) {
    fail(TUNERY_OUT_OF_MEMORY, "There is not enough memory to load %s.", folder);
    return TUNERY_OUT_OF_MEMORY;
  }
  Loader loader = {.folder = folder, .kept = &model->arena};
  bool is_loaded = try_to_load(&loader, model, threads);
  arena_clear(&loader.scratch);
  if (is_loaded) return TUNERY_OK;
  tunery_unload(model);
  *loaded = NULL;
  return last_error()->status;
}

static size_t results_kept_per_machine(const tunery_model* model) {
  return RESULTS_KEPT_PER_OUTPUT * model->graph.description.output_count;
}

void tunery_unload(tunery_model* model) {
  if (!model) return;
  leave_pool(&model->parallelism);
  for (Machine* machine; (machine = model->idle); free_machine(machine)) {
    model->idle = machine->next_idle;
  }
  keep_more_results(-(ptrdiff_t)(model->machine_count * results_kept_per_machine(model)));
  arena_clear(&model->arena);
  free(model);
}

const tunery_description* tunery_describe(const tunery_model* model) {
  return &model->graph.description;
}

void tunery_seed(tunery_model* model, const uint64_t* seed) {
  lock();
  model->has_seed = seed;
  model->seed = seed ? *seed : 0;
  model->calls = 0;
  unlock();
}

static Machine* take_machine(tunery_model* model) {
  lock();
  Machine* machine = model->idle;
  if (machine) {
    model->idle = machine->next_idle;
  } else {
    model->machine_count++;
  }
  unlock();
  if (machine) return machine;
  keep_more_results(results_kept_per_machine(model));
  return new_machine(&model->largest, model->gpu);
}

static void return_machine(tunery_model* model, Machine* machine) {
  lock();
  machine->next_idle = model->idle;
  model->idle = machine;
  unlock();
}

// With no seed each call gets a new one, so that forked children do not repeat each other.
static bool give_random_state(tunery_model* model, Machine* machine, size_t place, bool advances) {
  lock();
  uint64_t state[2] = {model->seed, advances ? model->calls++ : model->calls};
  const bool has_seed = model->has_seed;
  unlock();
  if (!has_seed && getentropy(state, sizeof *state)) {
    return fail(TUNERY_FAILED, "The system gives no random numbers.");
  }
  const tunery_tensor tensor = {"int64", 1, (int64_t[]){2}, .data = state};
  return give_input(machine, place, &tensor, (DataType){CODE_INT, 64, 1}, ALIGNMENT);
}

static bool run(tunery_model* model, Machine* machine, const Variant* variant,
                const tunery_tensor* inputs, tunery_tensor* outputs, const tunery_hooks* hooks) {
  size_t input_bytes = 0;
  for (size_t n = 0; n < model->graph.description.input_count; n++) {
    const tunery_tensor* input = input_of(variant, inputs, n);
    if (!give_input(machine, n, input, variant->inputs[n].dtype, variant->alignment)) return false;
    input_bytes += bytes_of(&machine->registers[n].tensor);
  }
  const size_t state = variant->random_state;
  if (state != SIZE_MAX && !give_random_state(model, machine, state, !hooks->on_kernel)) {
    return false;
  }

  Pool* const outer_pool = scratch_pool;  // A hook may make a call within this one.
  scratch_pool = &machine->host;
  Call call = {&model->parallelism, {.hooks = hooks}, .size = input_bytes + 1};
  begin_call(&call);
  const bool is_done = execute(machine, &variant->function, &call.interrupts, outputs);
  end_call(&call);
  scratch_pool = outer_pool;
  return is_done;
}

static void explain_failure(const Graph* graph, const Variant* variant,
                            const tunery_tensor* inputs) {
  const tunery_status status = last_error()->status;
  if (status == TUNERY_OUT_OF_MEMORY) {
    fail(status, "There is not enough memory to run the model on ");
  } else if (status == TUNERY_INVALID_INPUTS && variant->is_open) {
    explain(" The model got ");
  } else {
    return;
  }
  explain_inputs(graph, inputs);
  explain(".");
}

tunery_status tunery_run(tunery_model* model, const tunery_tensor* inputs, tunery_tensor* outputs,
                         const tunery_hooks* hooks) {
  const Variant* variant = variant_for(&model->graph, inputs);
  Machine* machine = variant ? take_machine(model) : NULL;
  if (!machine) return last_error()->status;
  const bool is_done =
      run(model, machine, variant, inputs, outputs, hooks ? hooks : &(tunery_hooks){0});
  clear_registers(machine, &variant->function);
  return_machine(model, machine);
  if (is_done) return TUNERY_OK;
  explain_failure(&model->graph, variant, inputs);
  return last_error()->status;
}
