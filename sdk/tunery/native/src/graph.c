#include "graph.h"

#include <string.h>

#include "tensors.h"

enum { LATEST_FORMAT = 3 };

static const char* text_of(Loader* loader, const Json* object, const char* key) {
  return kept_text(loader, json_text(loader, json_field(object, key)));
}

static int64_t integer_or(Loader* loader, const Json* object, const char* key, int64_t otherwise) {
  const Json* value = json_field(object, key);
  return value->kind == JSON_NULL ? otherwise : json_integer(loader, value);
}

// An input's open size is an object. An output's is the name of one, or null.
static tunery_size size_of(Loader* loader, const Json* size) {
  if (size->kind == JSON_WORD) {
    return (tunery_size){NULL, json_integer(loader, size), json_integer(loader, size)};
  }
  const Json* name = size->kind == JSON_OBJECT ? json_field(size, "name") : size;
  return (tunery_size){
      name->kind == JSON_NULL ? NULL : kept_text(loader, json_text(loader, name)),
      integer_or(loader, size, "min", 0),
      integer_or(loader, size, "max", INT64_MAX),
  };
}

static void read_labels(Loader* loader, const Json* labels, tunery_spec* spec) {
  const char** texts = KEPT(loader, const char*, labels->count);
  spec->label_count = labels->count;
  spec->labels = texts;
  EACH (label, labels) *texts++ = kept_text(loader, json_text(loader, label));
}

static const tunery_spec* read_specs(Loader* loader, const Json* list, const Json* labels) {
  tunery_spec *specs = KEPT(loader, tunery_spec, list->count), *spec = specs;
  EACH (tensor, list) {
    const Json* shape = json_field(tensor, "shape");
    tunery_size* sizes = KEPT(loader, tunery_size, shape->count);
    *spec = (tunery_spec){
        .name = text_of(loader, tensor, "name"),
        .dtype = text_of(loader, tensor, "dtype"),
        .rank = shape->kind == JSON_NULL ? -1 : (int)shape->count,
        .shape = sizes,
        .optional = json_is_true(json_field(tensor, "optional")),
    };
    EACH (size, shape) *sizes++ = size_of(loader, size);
    if (labels) read_labels(loader, json_field(labels, spec->name), spec);
    spec++;
  }
  return specs;
}

static Axis first_of_name(const tunery_spec* specs, const char* name) {
  for (size_t input = 0;; input++) {
    for (int axis = 0; axis < specs[input].rank; axis++) {
      const char* own = specs[input].shape[axis].name;
      if (own && strcmp(own, name) == 0) return (Axis){input, axis};
    }
  }
}

static tunery_tensor read_default(Loader* loader, const Json* stored, const char* dtype,
                                  const Weights* weights) {
  const Json *shape = json_field(stored, "shape"), *parameter = json_field(stored, "parameter");
  require(loader, shape->kind == JSON_ARRAY);
  int64_t* sizes = KEPT(loader, int64_t, shape->count);
  tunery_tensor tensor = {.dtype = dtype, .rank = shape->count, .shape = sizes};
  EACH (size, shape) *sizes++ = json_integer(loader, size);
  if (parameter->kind != JSON_NULL) {  // Else it is empty.
    tensor.data = weight_named(loader, weights, json_text(loader, parameter))->on_host.tensor.data;
  }
  return tensor;
}

static void read_inputs(Loader* loader, const Json* json, Variant* variant, size_t count,
                        const Weights* weights) {
  variant->inputs = KEPT(loader, Input, count);
  for (size_t n = 0; n < count; n++) {
    const tunery_spec* spec = &variant->specs[n];
    Input* input = &variant->inputs[n];
    require(loader, spec->rank >= 0 && dtype_named(spec->dtype, &input->dtype));
    input->first_of_name = KEPT(loader, Axis, spec->rank);
    for (int axis = 0; axis < spec->rank; axis++) {
      if (!spec->shape[axis].name) continue;
      input->first_of_name[axis] = first_of_name(variant->specs, spec->shape[axis].name);
      variant->is_open = true;
    }
    if (spec->optional) {
      const Json* stored = json_field(json_field(json, "defaults"), spec->name);
      input->fallback = read_default(loader, stored, spec->dtype, weights);
    }
    if (spec->rank > variant->function.most_rank) variant->function.most_rank = spec->rank;
  }
}

// The function takes the inputs, and then the parameters. Only the random state varies of those.
static void read_function(Loader* loader, const Json* json, Variant* variant,
                          const tunery_description* description, const Program* program,
                          const Weights* weights) {
  const Json* parameters = json_field(json, "parameters");
  size_t place = description->input_count;
  const Value** known = SCRATCH(loader, const Value*, place + parameters->count);
  variant->random_state = SIZE_MAX;
  EACH (parameter, parameters) {
    const char* name = json_text(loader, parameter);
    if (strcmp(name, "random_state") == 0) {
      variant->random_state = place++;
    } else {
      known[place++] = &weight_named(loader, weights, name)->for_kernels;
    }
  }
  const char* name = json_text(loader, json_field(json, "function"));
  variant->function =
      decode_function(loader, program, name, known, place, description->output_count);
}

Graph read_graph(Loader* loader, const Json* labels, const Program* program,
                 const Weights* weights) {
  const Json *json = json_read(loader, "graph.json"), *variants = json_field(json, "variants");
  require(loader, integer_or(loader, json, "format", 1) <= LATEST_FORMAT && variants->count);
  tunery_signature* signature = KEPT(loader, tunery_signature, variants->count);
  Variant* variant = KEPT(loader, Variant, variants->count);
  const tunery_description description = {
      .input_count = json_field(variants->first, "inputs")->count,
      .output_count = json_field(variants->first, "outputs")->count,
      .signature_count = variants->count,
      .signatures = signature,
  };
  const Graph graph = {description, variant};
  EACH (each, variants) {
    const Json *inputs = json_field(each, "inputs"), *outputs = json_field(each, "outputs");
    require(loader, inputs->count == description.input_count);
    require(loader, outputs->count == description.output_count);
    signature->inputs = variant->specs = read_specs(loader, inputs, NULL);
    signature->outputs = read_specs(loader, outputs, labels);
    variant->alignment = integer_or(loader, each, "alignment", ALIGNMENT);
    require(loader, variant->alignment);
    read_function(loader, each, variant, &description, program, weights);
    read_inputs(loader, each, variant, description.input_count, weights);
    signature++;
    variant++;
  }
  return graph;
}
