// Runs the bundle's model on .npy files. README.md has the command that builds it.

#include <dlfcn.h>
#include <sched.h>
#include <sys/auxv.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <optional>
#include <random>
#include <set>
#include <sstream>
#include <stdexcept>

#include "model.h"

namespace ffi = tvm::ffi;
using Path = std::filesystem::path;

namespace {

constexpr int kPooledAllocator = 2, kShareGivenCores = -3;
constexpr size_t kAlignment = 64;  // The kernels assume it of every argument.
const std::string kNpyMagic("\x93NUMPY\x01\x00", 8);

ffi::Function Runtime(const char* name) { return ffi::Function::GetGlobalRequired(name); }

// On a CPU that lacks a feature, the model would die of an illegal instruction.
void CheckCpu() {
#ifdef __aarch64__
  if (model::kHwcap & ~getauxval(AT_HWCAP) || model::kHwcap2 & ~getauxval(AT_HWCAP2)) {
    std::string needed;
    for (const auto& feature : model::kFeatures) needed += " " + feature;
    throw std::runtime_error("This CPU is too old. The model needs" + needed + ".");
  }
#else
  std::ifstream info("/proc/cpuinfo");
  const std::set<std::string> words{std::istream_iterator<std::string>(info), {}};
  for (const auto& feature : model::kFeatures) {
    if (!words.count(feature)) throw std::runtime_error("This CPU lacks " + feature + ".");
  }
#endif
}

void LoadLibrary(const Path& path) {
  if (!dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL)) throw std::runtime_error(dlerror());
}

// TVM keeps a pool for each calling thread. By itself it would use half of the cores.
void StartThreads() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  ffi::Array<ffi::String> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(std::to_string(core));
  }
  const int threads = std::min<int>(model::kThreads, cores.size());
  // The first call fixes the pool's size at the length of its list. The second widens affinity.
  const ffi::Function configure = Runtime("runtime.config_threadpool");
  configure(kShareGivenCores, threads, ffi::Array<ffi::String>(cores.begin(), cores.begin() + threads));
  configure(kShareGivenCores, threads, cores);
}

ffi::Tensor On(int device, const ffi::Tensor& tensor) {
  if (tensor.device().device_type == device) return tensor;
  return Runtime("vm.builtin.to_device")(tensor, device, 0).cast<ffi::Tensor>();
}

struct AlignedMemory {
  void AllocData(DLTensor* tensor) {
    tensor->data = std::aligned_alloc(kAlignment, (ffi::GetDataSize(*tensor) / kAlignment + 1) * kAlignment);
    if (!tensor->data) throw std::bad_alloc();
  }
  void FreeData(DLTensor* tensor) { std::free(tensor->data); }
};

ffi::Tensor Allocate(const std::vector<int64_t>& shape, const std::string& dtype) {
  return ffi::Tensor::FromNDAlloc(AlignedMemory(), ffi::Shape(shape), ffi::StringToDLDataType(dtype), DLDevice{kDLCPU, 0});
}

class Model {
 public:
  // With a seed, random operators give the same sequence of calls every time.
  explicit Model(const Path& bundle, std::optional<uint64_t> seed = std::nullopt) : seed_(seed) {
    CheckCpu();
    LoadLibrary(bundle / "runtime/lib/libtvm_runtime.so");
    if (model::kDevice == kDLCUDA) LoadLibrary(bundle / "runtime/lib/libtvm_runtime_cuda.so");
    if (model::kThreads > 1) StartThreads();
    const ffi::Module library = ffi::Module::LoadFromFile((bundle / "model.so").string());
    machine_ = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
    // Its tensors lie on the first of its devices, and the last must be the CPU.
    Function("vm_initialization")(model::kDevice, 0, kPooledAllocator, int{kDLCPU}, 0, kPooledAllocator);
    const auto stored = Runtime("runtime.LoadParamsFromFile")((bundle / "model.params").string());
    for (const auto& [name, tensor] : stored.cast<ffi::Map<ffi::String, ffi::Tensor>>()) {
      parameters_.Set(name, On(model::kDevice, tensor));
    }
  }

  // What to pass for an optional input that is left out.
  ffi::Tensor Default(const model::Input& input) const {
    const auto& [parameter, shape] = input.fallback.value();
    return parameter.empty() ? Allocate(shape, input.dtype) : parameters_[parameter];
  }

  // One call at a time, from the thread that made it. The results last until the next call.
  std::vector<ffi::Tensor> Run(const model::Variant& variant, std::vector<ffi::Tensor> tensors) {
    for (auto& input : tensors) input = On(model::kDevice, input);
    for (const auto& name : variant.parameters) tensors.push_back(name == "random_state" ? NextState() : parameters_[name]);
    const std::vector<ffi::AnyView> arguments(tensors.begin(), tensors.end());
    ffi::Any returned;
    Function(variant.function).CallPacked(arguments.data(), arguments.size(), &returned);
    std::vector<ffi::Tensor> results;
    for (const auto& result : returned.cast<ffi::Array<ffi::Tensor>>()) results.push_back(On(kDLCPU, result));
    return results;
  }

 private:
  ffi::Function Function(const std::string& name) { return machine_.value()->GetFunction(name).value(); }

  ffi::Tensor NextState() {
    const ffi::Tensor state = Allocate({2}, "int64");
    uint64_t* const numbers = static_cast<uint64_t*>(state.data_ptr());
    std::random_device entropy;
    numbers[0] = seed_ ? *seed_ : std::uniform_int_distribution<uint64_t>()(entropy);
    numbers[1] = calls_++;
    return On(model::kDevice, state);
  }

  std::optional<uint64_t> seed_;
  uint64_t calls_ = 0;
  ffi::Optional<ffi::Module> machine_;
  ffi::Map<ffi::String, ffi::Tensor> parameters_;
};

// As numpy.save writes it, up to the sizes.
std::string NpyStart(const std::string& dtype) {
  return "{'descr': '" + dtype + "', 'fortran_order': False, 'shape': (";
}

template <typename Shape>
std::string NpyHeader(const std::string& dtype, const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return NpyStart(dtype) + sizes + (shape.size() == 1 ? ",), }" : "), }");
}

class NpyFile {
 public:
  explicit NpyFile(const Path& path) : path_(path), file_(path, std::ios::binary) {
    std::string start(kNpyMagic.size() + 2, '\0');
    if (!file_.read(start.data(), start.size()) || start.rfind(kNpyMagic, 0) != 0) {
      throw std::runtime_error(path.string() + " is no .npy file that can be read.");
    }
    std::getline(file_, header_);
    std::istringstream sizes(header_.substr(header_.find('(') + 1));
    for (int64_t size; sizes >> size && size >= 0; sizes.ignore()) shape_.push_back(size);
  }

  const std::vector<int64_t>& shape() const { return shape_; }

  bool HasType(const model::Input& input) const { return header_.rfind(NpyHeader(input.npy_dtype, shape_), 0) == 0; }

  ffi::Tensor Read(const model::Input& input) {
    const DLDataType type = ffi::StringToDLDataType(input.dtype);
    double bytes = type.bits / 8;  // A damaged header must not overflow it.
    for (const int64_t size : shape_) bytes *= size;
    if (bytes <= std::filesystem::file_size(path_)) {
      const auto tensor = Allocate(shape_, input.dtype);
      if (file_.read(static_cast<char*>(tensor.data_ptr()), ffi::GetDataSize(tensor))) return tensor;
    }
    throw std::runtime_error(path_.string() + " is cut off.");
  }

 private:
  Path path_;
  std::ifstream file_;
  std::string header_;
  std::vector<int64_t> shape_;
};

// The best comes first. For a size outside its range, the model itself says what is wrong.
enum class Fit { kFixed, kOpen, kOutOfRange, kNone };

using Files = std::vector<std::optional<NpyFile>>;  // By input. An optional one may have none.

Fit FitOf(const model::Variant& variant, const Files& files) {
  if (files.size() != variant.inputs.size()) return Fit::kNone;
  Fit fit = Fit::kFixed;
  for (size_t n = 0; n < files.size(); ++n) {
    const model::Input& input = variant.inputs[n];
    if (files[n] ? !files[n]->HasType(input) : !input.fallback) return Fit::kNone;
    const std::vector<int64_t>& shape = files[n] ? files[n]->shape() : input.fallback->shape;
    if (shape.size() != input.shape.size()) return Fit::kNone;
    for (size_t axis = 0; axis < input.shape.size(); ++axis) {
      const auto [min, max] = input.shape[axis];
      const int64_t size = shape[axis];
      if (min == max && size != min) return Fit::kNone;
      if (min < max) fit = std::max(fit, min <= size && size <= max ? Fit::kOpen : Fit::kOutOfRange);
    }
  }
  return fit;
}

std::string Wanted() {
  std::string text;
  for (const auto& variant : model::kVariants) {
    text += text.empty() ? "" : "\nor";
    for (const auto& input : variant.inputs) {
      std::string sizes;
      for (const auto [min, max] : input.shape) {
        sizes += (sizes.empty() ? "" : ", ") + std::to_string(min);
        if (min < max) sizes += ".." + (max == INT64_MAX ? "" : std::to_string(max));
      }
      text += "\n  " + input.name + ": " + NpyStart(input.npy_dtype) + sizes + ")}";
      if (input.fallback) text += ", or - for its default";
    }
  }
  return text;
}

void WriteNpy(const Path& path, const ffi::Tensor& tensor) {
  const DLDataType type = tensor.dtype();
  const char kind = type.code == kDLFloat ? 'f' : type.code == kDLInt ? 'i' : type.code == kDLUInt ? 'u' : 'b';
  const std::string header = NpyHeader(std::string("<") + kind + std::to_string(type.bits / 8), tensor.shape()) + "\n";
  std::ofstream file(path, std::ios::binary);
  file << kNpyMagic << char(header.size() % 256) << char(header.size() / 256) << header;
  file.write(static_cast<const char*>(tensor.data_ptr()) + tensor.byte_offset(), ffi::GetDataSize(tensor));
  if (!file.flush()) throw std::runtime_error("Cannot write " + path.string() + ".");
}

Path OutputPath(size_t number) { return "output" + std::to_string(number) + ".npy"; }

// Only an earlier run's output may be replaced. Its header has no padding, and NumPy's always has.
void CheckOutput(const Path& path, const std::vector<Path>& inputs) {
  if (!std::filesystem::is_regular_file(path)) return;
  const auto refuse = [&](const std::string& reason) {
    throw std::runtime_error(path.string() + reason +
                             ", and would be overwritten. Move it away, or run in another folder.");
  };
  for (const Path& input : inputs) {
    if (input != "-" && std::filesystem::equivalent(path, input)) refuse(" is an input");
  }
  std::ifstream file(path, std::ios::binary);
  std::string start(kNpyMagic.size() + 2, '\0'), header;
  file.read(start.data(), start.size());
  if (start.rfind(kNpyMagic, 0) == 0) std::getline(file, header);
  if (header.empty() || header.back() != '}') refuse(" is not from an earlier run");
}

void RunOnFiles(const Path& bundle, const std::vector<Path>& paths, std::optional<uint64_t> seed) {
  Files files(std::max(paths.size(), model::kVariants[0].inputs.size()));
  for (size_t n = 0; n < paths.size(); ++n) {
    if (paths[n] != "-") files[n].emplace(paths[n]);
  }
  const auto& variant = *std::min_element(model::kVariants.begin(), model::kVariants.end(), [&](auto& one, auto& other) {
    return FitOf(one, files) < FitOf(other, files);
  });
  if (FitOf(variant, files) == Fit::kNone) throw std::runtime_error("The model takes a file for each of" + Wanted());
  for (size_t n = 0; n < variant.outputs.size(); ++n) CheckOutput(OutputPath(n), paths);
  Model model(bundle, seed);
  std::vector<ffi::Tensor> inputs;
  for (size_t n = 0; n < files.size(); ++n) {
    inputs.push_back(files[n] ? files[n]->Read(variant.inputs[n]) : model.Default(variant.inputs[n]));
  }
  const auto results = model.Run(variant, inputs);
  for (size_t n = 0; n < results.size(); ++n) {
    WriteNpy(OutputPath(n), results[n]);
    std::cout << OutputPath(n).string() << ": " << variant.outputs[n] << "\n";
  }
}

uint64_t Seed(const std::string& text) {
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error != std::errc() || *end) throw std::runtime_error("A seed is a whole number, and not negative.");
  return seed;
}

}  // namespace

int main(int count, char** arguments) {
  try {
    std::optional<uint64_t> seed;
    if (count > 2 && arguments[1] == std::string("--seed")) {
      seed = Seed(arguments[2]);
      count -= 2, arguments += 2;
    }
    if (count < 2) throw std::runtime_error("Give the bundle's folder, and then an .npy file for each input.");
    RunOnFiles(std::filesystem::absolute(arguments[1]), {arguments + 2, arguments + count}, seed);
    return 0;
  } catch (const ffi::Error& error) {  // Its kind is TuneryRefusal if the inputs are at fault.
    std::cerr << "Error: " << error.message() << "\n";
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << "\n";
  }
  return 1;
}
