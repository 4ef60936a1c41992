// Calls a model from Python with NumPy's arrays. Through ctypes, that alone would take longer than
// a small model does.
//
// It declares the few functions that it needs, which are the same in every CPython from 3.9 on and
// in NumPy 2. So the build needs no headers, and one library serves all versions. They are weak,
// since a program without Python has none of them.

#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "errors.h"

typedef struct Object Object;
typedef struct {
  const char* name;
  Object* (*function)(Object* self, Object* const* arguments, ssize_t count);
  int flags;
  const char* documentation;
} Method;
enum { METH_FASTCALL = 0x80 };

#define PYTHON __attribute__((weak, visibility("default")))
PYTHON void Py_IncRef(Object*);
PYTHON void Py_DecRef(Object*);
PYTHON Object* Py_BuildValue(const char*, ...);
PYTHON int PyArg_ParseTuple(Object*, const char*, ...);
PYTHON Object* PyObject_Type(Object*);
PYTHON Object* PyObject_GetAttrString(Object*, const char*);
PYTHON Object* PyObject_CallFunction(Object*, const char*, ...);
PYTHON const char* PyUnicode_AsUTF8AndSize(Object*, ssize_t*);
PYTHON ssize_t PyDict_Size(Object*);
PYTHON Object* PyDict_GetItem(Object*, Object*);
PYTHON int PyDict_Next(Object*, ssize_t*, Object**, Object**);
PYTHON Object* PyTuple_GetItem(Object*, ssize_t);
PYTHON Object* PyList_New(ssize_t);
PYTHON int PyList_SetItem(Object*, ssize_t, Object*);
PYTHON Object* PyCapsule_New(void*, const char*, void (*)(Object*));
PYTHON void* PyCapsule_GetPointer(Object*, const char*);
PYTHON Object* PyCFunction_NewEx(const Method*, Object*, Object*);
PYTHON Object* PyErr_NoMemory(void);
PYTHON Object* PyErr_Occurred(void);
PYTHON void PyErr_SetObject(Object*, Object*);
PYTHON int PyErr_CheckSignals(void);
PYTHON void* PyEval_SaveThread(void);
PYTHON void PyEval_RestoreThread(void*);

// NumPy's table of functions, and what follows the header of an array.
enum { ARRAY_TYPE = 2, ARRAY_NEW_FROM_DESCR = 94, ARRAY_SET_BASE = 282, ARRAY_IS_WRITABLE = 0x400 };
typedef Object* (*NewArray)(Object* type, Object* dtype, int rank, const int64_t* shape,
                            const int64_t* strides, void* data, int flags, Object* unused);
typedef int (*SetBase)(Object* array, Object* base);
typedef struct {
  void* data;
  int rank;
  const int64_t *shape, *strides;
  Object *base, *dtype;
} Array;

enum { MOST_TYPES = 16, MOST_ON_STACK = 16384 };

typedef struct {
  tunery_model* model;
  Object* settings;  // It keeps the other objects alive.
  Object *names, *dict_type, *error_type;
  void** numpy;
  ssize_t header_size;
  struct {
    const char* name;
    Object* dtype;
  } types[MOST_TYPES + 1];
} Binding;

// What a call holds of an input while other threads run.
typedef struct {
  Object *array, *type_name;
} Held;

static bool has_type(Object* object, Object* type) {
  Object* own = PyObject_Type(object);
  Py_DecRef(own);
  return own == type;
}

static const Array* fields_of(const Binding* binding, Object* array) {
  return (const Array*)((char*)array + binding->header_size);
}

static const char* name_of(const Binding* binding, Object* dtype) {
  int n = 0;
  while (binding->types[n].name && binding->types[n].dtype != dtype) n++;
  return binding->types[n].name;
}

// The count of all their axes, or -1 unless the feed has an array of a usual type for each input.
// A feed that `is_checked` may lack some, and have any types.
static ssize_t count_axes(const Binding* binding, Object* feed, size_t count, bool is_checked) {
  if (!has_type(feed, binding->dict_type)) return -1;
  if (!is_checked && (size_t)PyDict_Size(feed) != count) return -1;
  ssize_t axes = 0;
  for (size_t n = 0; n < count; n++) {
    Object* array = PyDict_GetItem(feed, PyTuple_GetItem(binding->names, n));
    if (!array && is_checked) continue;
    if (!array || !has_type(array, binding->numpy[ARRAY_TYPE])) return -1;
    if (!is_checked && !name_of(binding, fields_of(binding, array)->dtype)) return -1;
    axes += fields_of(binding, array)->rank;
  }
  return axes;
}

// The sizes are copied, since another thread may reshape an array.
static bool take_inputs(const Binding* binding, Object* feed, size_t count, tunery_tensor* inputs,
                        Held* held, int64_t* sizes) {
  for (size_t n = 0; n < count; n++) {
    Py_IncRef(held[n].array = PyDict_GetItem(feed, PyTuple_GetItem(binding->names, n)));
    if (!held[n].array) continue;
    const Array* array = fields_of(binding, held[n].array);
    const int rank = array->rank;
    inputs[n] = (tunery_tensor){name_of(binding, array->dtype), rank, sizes, array->data,
                                .strides = sizes + rank};
    for (int axis = 0; axis < rank; axis++) {
      sizes[axis] = array->shape[axis];
      sizes[rank + axis] = array->strides[axis];
    }
    sizes += 2 * rank;
  }
  for (size_t n = 0; n < count; n++) {  // Afterwards, since it runs Python's code.
    if (!held[n].array || inputs[n].dtype) continue;
    held[n].type_name = PyObject_GetAttrString(fields_of(binding, held[n].array)->dtype, "name");
    if (!held[n].type_name ||
        !(inputs[n].dtype = PyUnicode_AsUTF8AndSize(held[n].type_name, NULL))) {
      return false;
    }
  }
  return true;
}

static void release_output(Object* capsule) {
  tunery_release(&(tunery_tensor){.owner = PyCapsule_GetPointer(capsule, NULL)});
}

// The array takes the output over.
static Object* array_of(const Binding* binding, tunery_tensor* output) {
  int n = 0;
  while (binding->types[n].name && strcmp(binding->types[n].name, output->dtype)) n++;
  Object *dtype = binding->types[n].dtype,
         *owner = PyCapsule_New(output->owner, NULL, release_output);
  if (!owner) return NULL;
  output->owner = NULL;
  Py_IncRef(dtype);
  Object* array = ((NewArray)binding->numpy[ARRAY_NEW_FROM_DESCR])(
      binding->numpy[ARRAY_TYPE], dtype, output->rank, output->shape, NULL, output->data,
      ARRAY_IS_WRITABLE, NULL);
  if (array && ((SetBase)binding->numpy[ARRAY_SET_BASE])(array, owner) == 0) return array;
  Py_DecRef(array ? array : owner);
  return NULL;
}

static Object* list_of(const Binding* binding, tunery_tensor* outputs, size_t count) {
  Object* list = PyList_New(count);
  for (size_t n = 0; n < count; n++) {
    Object* array = list ? array_of(binding, &outputs[n]) : NULL;
    if (array) {
      PyList_SetItem(list, n, array);
    } else {
      tunery_release(&outputs[n]);
      Py_DecRef(list);
      list = NULL;
    }
  }
  return list;
}

typedef struct {
  void* thread;  // Python's state of it, while it does not hold the GIL.
  Object* on_kernel;
} Caller;

// Python's handlers of signals run only on the main thread. That of Ctrl-C raises an exception.
static bool should_stop(void* user) {
  Caller* caller = user;
  if (syscall(SYS_gettid) != getpid()) return false;
  PyEval_RestoreThread(caller->thread);
  const bool has_raised = PyErr_Occurred() || PyErr_CheckSignals();
  caller->thread = PyEval_SaveThread();
  return has_raised;
}

static void on_kernel(void* user, const char* name, double seconds) {
  Caller* caller = user;
  PyEval_RestoreThread(caller->thread);
  if (!PyErr_Occurred()) Py_DecRef(PyObject_CallFunction(caller->on_kernel, "sd", name, seconds));
  caller->thread = PyEval_SaveThread();
}

static Object* compute(const Binding* binding, const tunery_tensor* inputs, tunery_tensor* outputs,
                       Object* timer) {
  const size_t count = tunery_describe(binding->model)->output_count;
  Caller caller = {PyEval_SaveThread(), timer};
  const tunery_hooks hooks = {&caller, should_stop, timer ? on_kernel : NULL};
  const tunery_status status = tunery_run(binding->model, inputs, outputs, &hooks);
  PyEval_RestoreThread(caller.thread);
  if (PyErr_Occurred()) {
    for (size_t n = 0; n < count; n++) tunery_release(&outputs[n]);
    return NULL;
  }
  if (status == TUNERY_OK) return list_of(binding, outputs, count);
  Object* details = Py_BuildValue("iy", status, tunery_last_error());
  if (details) PyErr_SetObject(binding->error_type, details);
  Py_DecRef(details);
  return NULL;
}

// call(feed) gives a list of the outputs, or None if the feed must be checked first.
// call(feed, True) takes one that has been, and call(feed, True, timer) also times the kernels.
static Object* call(Object* self, Object* const* arguments, ssize_t argument_count) {
  const Binding* binding = PyCapsule_GetPointer(self, NULL);
  const tunery_description* description = tunery_describe(binding->model);
  const size_t count = description->input_count, tensor_count = count + description->output_count;
  const ssize_t axes =
      argument_count ? count_axes(binding, arguments[0], count, argument_count > 1) : -1;
  if (axes < 0) return Py_BuildValue("");

  const size_t size =
      tensor_count * sizeof(tunery_tensor) + count * sizeof(Held) + 2 * axes * sizeof(int64_t);
  tunery_tensor* tensors = size <= MOST_ON_STACK ? __builtin_alloca(size) : malloc(size);
  if (!tensors) return PyErr_NoMemory();
  memset(tensors, 0, size);
  Held* held = (Held*)(tensors + tensor_count);
  Object* outputs = NULL;
  if (take_inputs(binding, arguments[0], count, tensors, held, (int64_t*)(held + count))) {
    outputs = compute(binding, tensors, tensors + count, argument_count > 2 ? arguments[2] : NULL);
  }
  for (size_t n = 0; n < count; n++) {
    Py_DecRef(held[n].array);
    Py_DecRef(held[n].type_name);
  }
  if (size > MOST_ON_STACK) free(tensors);
  return outputs;
}

static void unbind(Object* capsule) {
  Binding* binding = PyCapsule_GetPointer(capsule, NULL);
  tunery_unload(binding->model);
  Py_DecRef(binding->settings);
  free(binding);
}

// The function that calls the model. It unloads the model once nothing refers to it.
EXPORTED Object* tunery_python_function(tunery_model* model, Object* settings) {
  static const Method method = {"call", call, METH_FASTCALL, NULL};
  Binding* binding = calloc(1, sizeof *binding);
  Object* self = binding ? PyCapsule_New(binding, NULL, unbind) : PyErr_NoMemory();
  if (!self) {
    tunery_unload(model);
    free(binding);
    return NULL;
  }
  binding->model = model;
  Py_IncRef(binding->settings = settings);
  Object *types, *table, *name, *function = NULL;
  if (PyArg_ParseTuple(settings, "OOOOOn", &binding->names, &types, &binding->dict_type,
                       &binding->error_type, &table, &binding->header_size) &&
      (binding->numpy = PyCapsule_GetPointer(table, NULL))) {
    ssize_t position = 0;
    for (int n = 0;
         n < MOST_TYPES && PyDict_Next(types, &position, &name, &binding->types[n].dtype); n++) {
      binding->types[n].name = PyUnicode_AsUTF8AndSize(name, NULL);
    }
    function = PyCFunction_NewEx(&method, self, NULL);
  }
  Py_DecRef(self);
  return function;
}
