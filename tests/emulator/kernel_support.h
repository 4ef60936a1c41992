// What TVM's CUDA kernels use of the language, for a C++ compiler.
// Each thread of a block is a fibre, which the driver suspends wherever it waits for others.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define alignas(n) __attribute__((aligned(n)))
#define CUDART_INF __builtin_inf()
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN __builtin_nan("")
#define CUDART_NAN_F __builtin_nanf("")

typedef unsigned uint;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef _Float16 half;
#define __float2half_rn(x) ((half)(x))

// Aligned as on a GPU, where the sanitiser then refuses what the GPU would.
#define VECTORS(name, T)                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct name##3 { T x, y, z; };                                             \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(half, half)
VECTORS(int, int)
VECTORS(uint, uint)
VECTORS(ushort, ushort)
VECTORS(longlong, int64_t)

template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }

extern "C" {
extern uint3 threadIdx, blockIdx;
void __syncthreads();
uint64_t exchange(uint64_t value, int from_lane);
int own_lane();
}

inline uint __activemask() { return ~0u; }

template <class T> T __shfl_sync(uint, T value, int lane, int width) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, own_lane() / width * width + lane % width);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T> T __shfl_down_sync(uint mask, T value, int distance, int width) {
  int lane = own_lane() % width;
  return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width);
}

extern "C" void check_is_on_gpu(void*);

template <class T> struct Argument {
  static T from(void* place) { return *(T*)place; }
};
template <class T> struct Argument<T*> {
  static T* from(void* place) { return check_is_on_gpu(*(T**)place), *(T**)place; }
};

template <class... Parameters> struct Launcher {
  template <size_t... n> static void run(void (*kernel)(Parameters...), void** arguments) {
    kernel(Argument<Parameters>::from(arguments[n])...);
  }
};

template <class... Parameters> void launch(void (*kernel)(Parameters...), void** arguments) {
  using Own = Launcher<Parameters...>;
  Own::template run<__integer_pack(sizeof...(Parameters))...>(kernel, arguments);
}
