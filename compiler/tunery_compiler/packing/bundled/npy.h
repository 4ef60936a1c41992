// Reads and writes NumPy's .npy files, for the example.
#pragma once

#include <tunery.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace npy {

inline const std::string kMagic("\x93NUMPY\x01\x00", 8);
// By the names that the runtime uses. The last character is the size of an element.
inline const std::map<std::string, std::string> kTypes = {
    {"bool", "|b1"},   {"int8", "|i1"},    {"int16", "<i2"},   {"int32", "<i4"},
    {"int64", "<i8"},  {"uint8", "|u1"},   {"uint16", "<u2"},  {"uint32", "<u4"},
    {"uint64", "<u8"}, {"float16", "<f2"}, {"float32", "<f4"}, {"float64", "<f8"},
};

struct Array {
  std::string dtype;
  std::vector<int64_t> shape, strides;
  std::vector<char> bytes;

  tunery_tensor tensor() {
    return {dtype.c_str(), int(shape.size()), shape.data(), bytes.data(), strides.data(), nullptr};
  }
};

// Empty if it is no such file.
inline std::string ReadHeader(std::istream& file) {
  std::string start(kMagic.size() + 2, '\0'), header;
  if (file.read(start.data(), start.size()) && start.rfind(kMagic, 0) == 0) {
    std::getline(file, header);
  }
  return header;
}

inline Array Read(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  const std::string header = ReadHeader(file);
  Array array;
  for (const auto& [name, code] : kTypes) {
    if (header.rfind("{'descr': '" + code + "'", 0) == 0) array.dtype = name;
  }
  if (array.dtype.empty()) {
    throw std::runtime_error(path.string() + " is no .npy file that can be read.");
  }
  std::istringstream sizes(header.substr(header.find('(') + 1));
  for (int64_t size; sizes >> size && size >= 0; sizes.ignore()) array.shape.push_back(size);

  const size_t rank = array.shape.size();
  const bool is_by_columns = header.find("'fortran_order': True") != std::string::npos;
  int64_t bytes = kTypes.at(array.dtype).back() - '0';
  bool fits = true;
  array.strides.resize(rank);
  for (size_t step = 0; step < rank; ++step) {
    const size_t axis = is_by_columns ? step : rank - 1 - step;
    array.strides[axis] = bytes;
    fits &= !__builtin_mul_overflow(bytes, array.shape[axis], &bytes);
  }
  if (fits && uintmax_t(bytes) <= std::filesystem::file_size(path)) {
    array.bytes.resize(bytes);
    if (file.read(array.bytes.data(), bytes)) return array;
  }
  throw std::runtime_error(path.string() + " is cut off.");
}

inline void Write(const std::filesystem::path& path, const tunery_tensor& tensor) {
  const std::string& code = kTypes.at(tensor.dtype);
  std::string header = "{'descr': '" + code + "', 'fortran_order': False, 'shape': (";
  int64_t bytes = code.back() - '0';
  for (int axis = 0; axis < tensor.rank; ++axis) {
    header += std::to_string(tensor.shape[axis]) + ", ";
    bytes *= tensor.shape[axis];
  }
  header += "), }\n";
  std::ofstream file(path, std::ios::binary);
  file << kMagic << char(header.size() % 256) << char(header.size() / 256) << header;
  file.write(static_cast<const char*>(tensor.data), bytes);
  if (!file.flush()) throw std::runtime_error("Cannot write " + path.string() + ".");
}

// Whether `Write` wrote it. Our header has no padding, and NumPy's always has.
inline bool IsOurs(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  const std::string header = ReadHeader(file);
  return !header.empty() && header.back() == '}';
}

}  // namespace npy
