// Runs the bundle's model on .npy files. README.md has the command that builds it.

#include <dlfcn.h>
#include <tunery.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "npy.h"

using Path = std::filesystem::path;

namespace {

// It opens the runtime of the bundle that it is given, so one program serves them all. A program
// that is linked with -ltunery calls the same functions directly.
class Model {
 public:
  using Output = std::shared_ptr<const tunery_tensor>;

  // `threads` is the most that one call uses, and 0 is the count that it was built for.
  explicit Model(const Path& bundle, int threads = 0)
      : runtime_(dlopen((bundle / "runtime/lib/libtunery.so").c_str(), RTLD_NOW)) {
    if (!runtime_) throw std::runtime_error(dlerror());
    tunery_model* model;
    Check(load_(bundle.c_str(), threads, &model));
    model_.reset(model, unload_);
  }

  const tunery_description& Describe() const { return *describe_(model_.get()); }

  // Random operators then give the same sequence of calls every time.
  void Seed(uint64_t seed) { seed_(model_.get(), &seed); }

  // Any number of threads may call it at once. An input with no dtype takes its default.
  std::vector<Output> Run(const std::vector<tunery_tensor>& inputs) const {
    if (inputs.size() != Describe().input_count) throw std::runtime_error(Wanted());
    std::vector<tunery_tensor> results(Describe().output_count);
    Check(run_(model_.get(), inputs.data(), results.data(), nullptr));
    std::vector<Output> outputs;
    for (const tunery_tensor& result : results) {
      outputs.emplace_back(new tunery_tensor(result), [release = release_](tunery_tensor* output) {
        release(output);
        delete output;
      });
    }
    return outputs;
  }

 private:
  void Check(tunery_status status) const {
    if (status != TUNERY_OK) throw std::runtime_error(last_error_());
  }

  std::string Wanted() const {
    std::string text = "The model takes these inputs:";
    for (size_t n = 0; n < Describe().input_count; ++n) {
      text += std::string("\n  ") + Describe().signatures[0].inputs[n].name;
    }
    return text;
  }

  void* const runtime_;
#define FUNCTION(name)               \
  decltype(&tunery_##name) name##_ = \
      (decltype(name##_))(runtime_ ? dlsym(runtime_, "tunery_" #name) : nullptr)
  FUNCTION(load);
  FUNCTION(describe);
  FUNCTION(seed);
  FUNCTION(run);
  FUNCTION(release);
  FUNCTION(last_error);
  FUNCTION(unload);
#undef FUNCTION
  std::shared_ptr<tunery_model> model_;
};

Path OutputPath(size_t number) { return "output" + std::to_string(number) + ".npy"; }

// Only an earlier run's output may be replaced.
void CheckOutput(const Path& path, const std::vector<Path>& inputs) {
  if (!std::filesystem::is_regular_file(path)) return;
  const auto refuse = [&](const std::string& reason) {
    throw std::runtime_error(path.string() + reason +
                             ", and would be overwritten. Move it away, or run in another folder.");
  };
  for (const Path& input : inputs) {
    if (input != "-" && std::filesystem::equivalent(path, input)) refuse(" is an input");
  }
  if (!npy::IsOurs(path)) refuse(" is not from an earlier run");
}

void RunOnFiles(const Model& model, const std::vector<Path>& paths) {
  const tunery_description& description = model.Describe();
  std::vector<npy::Array> arrays(paths.size());
  std::vector<tunery_tensor> inputs(std::max(paths.size(), description.input_count));
  for (size_t n = 0; n < paths.size(); ++n) {
    if (paths[n] != "-") inputs[n] = (arrays[n] = npy::Read(paths[n])).tensor();
  }
  for (size_t n = 0; n < description.output_count; ++n) CheckOutput(OutputPath(n), paths);
  const auto outputs = model.Run(inputs);
  for (size_t n = 0; n < outputs.size(); ++n) {
    npy::Write(OutputPath(n), *outputs[n]);
    std::cout << OutputPath(n).string() << ": " << description.signatures[0].outputs[n].name
              << "\n";
  }
}

uint64_t ParseSeed(const std::string& text) {
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error != std::errc() || *end) {
    throw std::runtime_error("A seed is a whole number, and not negative.");
  }
  return seed;
}

}  // namespace

int main(int count, char** arguments) {
  try {
    std::optional<uint64_t> seed;
    if (count > 2 && arguments[1] == std::string("--seed")) {
      seed = ParseSeed(arguments[2]);
      count -= 2, arguments += 2;
    }
    if (count < 2) {
      throw std::runtime_error("Give the bundle's folder, and then an .npy file for each input.");
    }
    Model model(std::filesystem::absolute(arguments[1]));
    if (seed) model.Seed(*seed);
    RunOnFiles(model, {arguments + 2, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << "\n";
    return 1;
  }
}
