// Stands in for NVIDIA's driver and runtime library, as far as TVM and Tunery call them.
// As on a GPU, the host cannot touch the device's memory, and a fork cannot use a started driver.
#undef _FORTIFY_SOURCE  // It refuses a longjmp to another stack.
#include <dlfcn.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <string>

namespace {

enum Status { kSuccess = 0, kInvalid = 1, kNoMemory = 2, kNotStarted = 3 };
enum State { kNew, kReady, kAtWarp, kAtBlock, kDone };
constexpr size_t kMemory = size_t(1) << 32, kStack = 1 << 18;
constexpr unsigned kWarp = 32, kMostThreads = 1024;

struct Extent { unsigned x, y, z; };
struct Launch { Extent grid, block; };
struct Kernel { void (*body)(void**); int waits; };
struct Fibre { jmp_buf place; State state; uint64_t offered; };

char *memory, *stacks;
size_t used;
pid_t owner;
Fibre fibres[kMostThreads];
unsigned current;
jmp_buf scheduler;
Kernel* kernel;
void** arguments;

Status start() {
  if (!owner) {
    owner = getpid();
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    memory = (char*)mmap(nullptr, kMemory, PROT_NONE, flags, -1, 0);
    stacks = (char*)mmap(nullptr, kMostThreads * kStack, PROT_READ | PROT_WRITE, flags, -1, 0);
  }
  return owner == getpid() ? kSuccess : kNotStarted;
}

struct Access {
  Access() { mprotect(memory, used, PROT_READ | PROT_WRITE); }
  ~Access() { mprotect(memory, used, PROT_NONE); }
};

bool is_on_gpu(const void* pointer) { return pointer >= memory && pointer <= memory + used; }

void suspend(State state) {
  fibres[current].state = state;
  if (!_setjmp(fibres[current].place)) _longjmp(scheduler, 1);
}

void run_fibre() {
  for (;;) {  // It is used again for the next block.
    kernel->body(arguments);
    suspend(kDone);
  }
}

void resume() {
  if (_setjmp(scheduler)) return;
  if (fibres[current].state != kNew) _longjmp(fibres[current].place, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + current * kStack, 0, kStack};
  makecontext(&context, run_fibre, 0);
  setcontext(&context);
}

Extent place(unsigned n, Extent in) { return {n % in.x, n / in.x % in.y, n / in.x / in.y}; }

int attribute(int number) {
  switch (number) {
    case 1: return kMostThreads;
    case 8: return 48 * 1024;  // Shared memory.
    case 10: return kWarp;
    case 75: return 8;  // sm_80.
    default: return 0;
  }
}

}  // namespace

extern "C" {

Extent threadIdx, blockIdx;

void __syncthreads() { suspend(kAtBlock); }
int own_lane() { return current % kWarp; }

uint64_t exchange(uint64_t value, int from_lane) {
  fibres[current].offered = value;
  suspend(kAtWarp);
  value = fibres[current / kWarp * kWarp + from_lane].offered;
  suspend(kAtWarp);
  return value;
}

void check_is_on_gpu(void* pointer) {
  if (pointer && !is_on_gpu(pointer)) abort();
}

// A warp runs as far as it can before the next starts, so a missing barrier shows.
static void run_block(Extent block, unsigned threads) {
  for (bool waits = true; waits;) {
    for (unsigned n = 0; n < threads; n++)
      if (fibres[n].state == kAtBlock) fibres[n].state = kReady;
    waits = false;
    for (unsigned first = 0; first < threads; first += kWarp)
      for (bool again = true; again;) {
        again = false;
        for (current = first; current < first + kWarp && current < threads; current++) {
          if (fibres[current].state > kAtWarp) continue;
          threadIdx = place(current, block);
          resume();
          again |= fibres[current].state == kAtWarp;
          waits |= fibres[current].state == kAtBlock;
        }
      }
  }
  for (unsigned n = 0; n < threads; n++) fibres[n].state = kReady;
}

int cuLaunchKernelEx(Launch* launch, Kernel* launched, void** given, void**) {
  auto [grid, block] = *launch;
  unsigned threads = block.x * block.y * block.z, blocks = grid.x * grid.y * grid.z;
  if (!blocks || !threads || threads > kMostThreads || block.z > 64) return kInvalid;
  if (grid.y > 65535 || grid.z > 65535) return kInvalid;
  kernel = launched, arguments = given;
  Access access;
  for (unsigned b = 0; b < blocks; b++) {
    blockIdx = place(b, grid);
    if (kernel->waits) run_block(block, threads);
    else for (unsigned t = 0; t < threads; t++) threadIdx = place(t, block), kernel->body(given);
  }
  return kSuccess;
}

// An image is its size, and then a shared library.
int cuModuleLoadData(void** module, const uint64_t* image) {
  int file = memfd_create("kernels", 0);  // It stays open, so that its path stays its own.
  if (write(file, image + 1, *image) < 0) return kInvalid;
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? kSuccess : kInvalid;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("entry_") + name).c_str());
  return *function ? kSuccess : kInvalid;
}

int cudaMalloc(void** pointer, size_t size) {
  if (start()) return kNotStarted;
  if (used + size > kMemory) return kNoMemory;
  *pointer = memory + used;
  used += (size + 255) / 256 * 256;
  Access access;
  memset(*pointer, 0xff, size);  // NaN, where nothing has been written.
  return kSuccess;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, void*) {
  if (size && (is_on_gpu(from) != (kind >= 2) || is_on_gpu(to) != kind % 2)) return kInvalid;
  Access access;
  memmove(to, from, size);
  return kSuccess;
}

int cudaEventCreate(timespec** event) { return *event = new timespec, kSuccess; }
int cudaEventRecord(timespec* event, void*) { return clock_gettime(CLOCK_MONOTONIC, event); }
int cudaEventElapsedTime(float* ms, timespec* from, timespec* to) {
  return *ms = (to->tv_sec - from->tv_sec) * 1e3 + (to->tv_nsec - from->tv_nsec) / 1e6, kSuccess;
}

int cudaMemGetInfo(size_t* free, size_t* all) {
  return *free = kMemory - used, *all = kMemory, start();
}
int cuInit(unsigned) { return start(); }
int cudaSetDevice(int) { return start(); }
int cuDeviceGet(int* device, int) { return *device = 0, start(); }
int cudaGetDevice(int* device) { return *device = 0, start(); }
int cudaGetDeviceCount(int* count) { return *count = 1, start(); }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int* value, int id, int) { return *value = attribute(id), start(); }
int cudaDeviceGetAttribute(int* value, int id, int) { return *value = attribute(id), start(); }

const char* cudaGetErrorString(int status) {
  return status == kNotStarted ? "initialization error" : "invalid value";
}
const char* cudaGetErrorName(int status) { return cudaGetErrorString(status); }
int cuGetErrorString(int code, const char** text) { return *text = cudaGetErrorString(code), 0; }
int cuGetErrorName(int status, const char** text) { return cuGetErrorString(status, text); }

#define SUCCEEDS(name) int name() { return kSuccess; }
SUCCEEDS(cuModuleUnload) SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaFree) SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaStreamSynchronize)
}
