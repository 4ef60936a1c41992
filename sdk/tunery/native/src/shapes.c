#include "shapes.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_LISTED = 6 };  // A decoder has too many inputs to list them all.

typedef struct {
  enum { FITS, OTHER_KIND, OUT_OF_RANGE, DISAGREES } kind;
  Axis at;
} Misfit;

const tunery_tensor* input_of(const Variant* variant, const tunery_tensor* inputs, size_t number) {
  return inputs[number].dtype ? &inputs[number] : &variant->inputs[number].fallback;
}

static Misfit misfit_of(const Variant* variant, const tunery_tensor* inputs, size_t count) {
  for (size_t n = 0; n < count; n++) {
    const tunery_spec* spec = &variant->specs[n];
    const tunery_tensor* given = input_of(variant, inputs, n);
    if (!given->dtype || given->rank != spec->rank || strcmp(given->dtype, spec->dtype)) {
      return (Misfit){OTHER_KIND, {n, 0}};
    }
    for (int axis = 0; axis < spec->rank; axis++) {
      const tunery_size* size = &spec->shape[axis];
      const Axis first = variant->inputs[n].first_of_name[axis];
      if (given->shape[axis] < size->min || given->shape[axis] > size->max) {
        return (Misfit){size->name ? OUT_OF_RANGE : OTHER_KIND, {n, axis}};
      }
      if (size->name &&
          given->shape[axis] != input_of(variant, inputs, first.input)->shape[first.axis]) {
        return (Misfit){DISAGREES, {n, axis}};
      }
    }
  }
  return (Misfit){.kind = FITS};
}

static void explain_spec(const tunery_spec* spec) {
  explain("%s[", spec->dtype);
  for (int axis = 0; axis < spec->rank; axis++) {
    const tunery_size* size = &spec->shape[axis];
    explain("%s%s", axis ? ", " : "", size->name ? size->name : "");
    if (!size->name) {
      explain("%" PRId64, size->min);
    } else if (size->max < INT64_MAX) {
      explain("=%" PRId64 "..%" PRId64, size->min, size->max);
    } else if (size->min) {
      explain("=%" PRId64 "..", size->min);
    }
  }
  explain("]");
}

static void explain_tensor(const tunery_tensor* tensor) {
  explain("%s[", tensor->dtype);
  for (int axis = 0; axis < tensor->rank; axis++) {
    explain("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  }
  explain("]");
}

// With no `inputs`, it lists what the variant takes.
static void explain_list(const Variant* variant, const tunery_tensor* inputs, size_t count) {
  for (size_t n = 0; n < count && n < MOST_LISTED; n++) {
    explain("%s'%s' as ", n ? ", " : "", variant->specs[n].name);
    inputs ? explain_tensor(input_of(variant, inputs, n)) : explain_spec(&variant->specs[n]);
  }
  if (count > MOST_LISTED) explain(" and %zu more", count - MOST_LISTED);
}

void explain_inputs(const Graph* graph, const tunery_tensor* inputs) {
  explain_list(graph->variants, inputs, graph->description.input_count);
}

static void explain_misfit(const Variant* variant, const tunery_tensor* inputs, size_t count) {
  const Misfit misfit = misfit_of(variant, inputs, count);
  const int axis = misfit.at.axis;
  const tunery_spec* spec = &variant->specs[misfit.at.input];
  const tunery_tensor* given = input_of(variant, inputs, misfit.at.input);
  if (misfit.kind == OTHER_KIND) {
    explain("Input '%s' must be ", spec->name);
    explain_spec(spec);
    explain(", but it is ");
    explain_tensor(given);
  } else if (misfit.kind == OUT_OF_RANGE) {
    const tunery_size* size = &spec->shape[axis];
    explain("Input '%s' has size %" PRId64 " on axis %d, but '%s' must be %s %" PRId64, spec->name,
            given->shape[axis], axis, size->name, size->max < INT64_MAX ? "from" : "at least",
            size->min);
    if (size->max < INT64_MAX) explain(" to %" PRId64, size->max);
  } else {
    const Axis first = variant->inputs[misfit.at.input].first_of_name[axis];
    explain("The inputs disagree on '%s': it is %" PRId64 " on axis %d of '%s'",
            spec->shape[axis].name, input_of(variant, inputs, first.input)->shape[first.axis],
            first.axis, variant->specs[first.input].name);
    explain(", but %" PRId64 " on axis %d of '%s'", given->shape[axis], axis, spec->name);
  }
  explain(".");
}

static void explain_choices(const Graph* graph, const tunery_tensor* inputs) {
  const Variant *end = graph->variants + graph->description.signature_count, *open = NULL;
  const size_t count = graph->description.input_count;
  const char* before = "The model takes ";
  for (int is_open = 0; is_open < 2; is_open++) {
    for (const Variant* each = graph->variants; each < end; each++) {
      if (each->is_open != is_open) continue;
      explain("%s", before);
      explain_list(each, NULL, count);
      before = "; or ";
      if (is_open) open = each;
    }
  }
  explain(". It got ");
  explain_inputs(graph, inputs);
  explain(open ? ". " : ".");
  if (open) explain_misfit(open, inputs, count);
}

static void refuse(const Graph* graph, const tunery_tensor* inputs) {
  const tunery_spec* specs = graph->variants->specs;
  const size_t count = graph->description.input_count;
  for (size_t n = 0; n < count; n++) {
    if (!inputs[n].dtype && !specs[n].optional) {
      fail(TUNERY_INVALID_INPUTS, "The model takes the input '%s', which is missing.",
           specs[n].name);
      return;
    }
  }
  fail(TUNERY_INVALID_INPUTS, "%s", "");
  if (graph->description.signature_count > 1) {
    explain_choices(graph, inputs);
  } else {
    explain_misfit(graph->variants, inputs, count);
  }
  size_t left_out = 0;
  for (size_t n = 0; n < count; n++) {
    if (!inputs[n].dtype) {
      explain(left_out++ ? ", '%s'" : " The call took the default of '%s'", specs[n].name);
    }
  }
  if (left_out) explain(".");
}

const Variant* variant_for(const Graph* graph, const tunery_tensor* inputs) {
  const Variant *end = graph->variants + graph->description.signature_count, *open = NULL;
  for (const Variant* each = graph->variants; each < end; each++) {
    if (misfit_of(each, inputs, graph->description.input_count).kind != FITS) continue;
    if (!each->is_open) return each;
    if (!open) open = each;
  }
  if (!open) refuse(graph, inputs);
  return open;
}
