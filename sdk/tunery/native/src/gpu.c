#include "gpu.h"

#include <dlfcn.h>
#include <string.h>

#include "lock.h"
#include "tensors.h"

typedef struct {
  const char* data;
  size_t size;
} Bytes;

// The start of each of TVM's objects, and of the two kinds that are read here.
typedef struct {
  uint64_t header[3];
  union {
    Tensor tensor;
    struct {
      Bytes kind, message;
    } error;
  };
} Object;

typedef struct {
  int (*find)(const Bytes* name, Object** function);
  int (*call)(Object* function, const Argument* arguments, int32_t count, Argument* result);
  void (*take_error)(Object** error);
  int (*drop)(const Object* object);
} Ffi;

static Ffi ffi;

#define CALL(result, name, ...)                                                               \
  call(name, (Argument[]){__VA_ARGS__}, sizeof((Argument[]){__VA_ARGS__}) / sizeof(Argument), \
       result)

bool gpu_failure(void) {
  Object* raised = NULL;
  ffi.take_error(&raised);
  if (!raised) return fail(TUNERY_FAILED, "The model failed.");
  const Bytes message = raised->error.message;
  fail(TUNERY_FAILED, "The model failed: %.*s", (int)message.size, message.data);
  ffi.drop(raised);
  return false;
}

static Object* function_named(const char* name) {
  Object* function = NULL;
  ffi.find(&(Bytes){name, strlen(name)}, &function);
  return function;
}

static bool call(const char* name, const Argument* arguments, int count, Argument* result) {
  Object* function = function_named(name);
  if (!function) return fail(TUNERY_FAILED, "TVM's runtime has no function %s.", name);
  *result = (Argument){.tag = TAG_NONE};
  int failed = ffi.call(function, arguments, count, result);
  ffi.drop(function);
  return !failed || gpu_failure();
}

// Once for a process, whatever its bundles: a second copy would register everything again.
static void* open_once(Loader* loader, const char* name) {
  void* library = dlopen(name, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  const char* bundled = formatted(loader, "%s/runtime/lib/%s", loader->folder, name);
  if (!library && !(library = dlopen(bundled, RTLD_NOW | RTLD_GLOBAL))) {
    fail(TUNERY_INCOMPATIBLE_ARTIFACT,
         "The artifact needs TVM's runtime for its GPU, which its bundle has, and for CUDA "
         "NVIDIA's driver and libcudart.so.13 (%s).",
         dlerror());
    give_up(loader);
  }
  return library;
}

int gpu_start(Loader* loader, const char* api) {
  int gpu = !strcmp(api, "cuda")     ? DEVICE_CUDA
            : !strcmp(api, "opencl") ? DEVICE_OPENCL
                                     : DEVICE_METAL;
  void* library = open_once(loader, "libtvm_ffi.so");
  const Ffi found = {
      dlsym(library, "TVMFFIFunctionGetGlobal"),
      dlsym(library, "TVMFFIFunctionCall"),
      dlsym(library, "TVMFFIErrorMoveFromRaised"),
      dlsym(library, "TVMFFIObjectDecRef"),
  };
  lock();
  if (!ffi.find) ffi = found;
  unlock();
  open_once(loader, "libtvm_runtime.so");
  if (gpu == DEVICE_CUDA) open_once(loader, "libtvm_runtime_cuda.so");
  Object* device = function_named(formatted(loader, "device_api.%s", api));
  if (!device) incompatible(loader, "needs a TVM runtime with %s, which this one lacks", api);
  ffi.drop(device);
  return gpu;
}

void gpu_adopt(Loader* loader, const char* path) {
  Argument module;
  if (!CALL(&module, "ffi.Module.load_from_file.so", {TAG_C_STRING, .pointer = path},
            {TAG_C_STRING, .pointer = "so"})) {
    give_up(loader);
  }
  defer(loader, loader->kept, gpu_free, (void*)module.pointer);
}

void* gpu_allocate(int gpu, size_t size, void** handle) {
  Argument shape, tensor, bytes = {.tag = TAG_DTYPE, .number = 0};
  bytes.dtype = (DataType){CODE_UINT, 8, 1};
  if (!CALL(&shape, "ffi.Shape", {TAG_INT, .number = size})) return NULL;
  bool is_made = CALL(&tensor, "runtime.TVMTensorAllocWithScope", shape, bytes,
                      {TAG_DEVICE, .device = {gpu, 0}}, {.tag = TAG_NONE});
  ffi.drop(shape.pointer);
  if (!is_made) return NULL;
  *handle = (void*)tensor.pointer;
  return ((const Object*)tensor.pointer)->tensor.data;
}

void gpu_free(void* handle) { ffi.drop(handle); }

bool gpu_copy(const Tensor* from, const Tensor* to) {
  Argument nothing;
  return !bytes_of(from) ||
         CALL(&nothing, "runtime.TVMTensorCopyFromTo", {TAG_TENSOR_POINTER, .pointer = from},
              {TAG_TENSOR_POINTER, .pointer = to});
}

bool gpu_wait(int gpu) {
  Argument nothing;
  return CALL(&nothing, "runtime.Device_StreamSync", {TAG_DEVICE, .device = {gpu, 0}},
              {TAG_INT, .number = 0});
}
