// Helpers for the client's tests and the end-to-end tests.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/transport/child.h"
#include "kernelserve/client/tensor.h"

namespace kernelserve::test {

using bench::ReadFile;
using client::Tensor;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

inline Status StatusOf(const Status& status) { return status; }

template <typename T>
Status StatusOf(const Result<T>& result) {
  return result.status();
}

// The value. An error ends the test as a failure, with its message.
template <typename T>
T Must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

template <typename T>
testing::AssertionResult IsOk(const T& outcome) {
  return testing::AssertionResult(StatusOf(outcome).ok()) << StatusOf(outcome);
}

// An error of this code whose message contains each of `parts`.
template <typename T>
testing::AssertionResult Fails(const T& outcome, StatusCode code,
                               const std::vector<std::string>& parts = {}) {
  const Status status = StatusOf(outcome);
  bool matches = status.code() == code;
  for (const std::string& part : parts) {
    matches = matches && status.message().find(part) != std::string::npos;
  }
  return testing::AssertionResult(matches) << "got " << status;
}

template <typename T>
testing::AssertionResult IsInvalid(const T& outcome, const std::vector<std::string>& parts) {
  return Fails(outcome, StatusCode::kInvalidArgument, parts);
}

inline testing::AssertionResult SameTensor(const Tensor& a, const Tensor& b) {
  if (a.spec() != b.spec()) return testing::AssertionFailure() << a.spec() << " != " << b.spec();
  const bool same = a.bytes() == 0 || std::memcmp(a.data(), b.data(), a.bytes()) == 0;
  return testing::AssertionResult(same) << "comparing the bytes of " << a.spec();
}

inline Tensor Floats(const Shape& shape, const std::vector<float>& values) {
  return Must(Tensor::FromFloats({DType::kF32, shape}, values));
}

inline Tensor Ints(const std::vector<int64_t>& values) {
  return Must(Tensor::FromInts({DType::kI32, {std::ssize(values)}}, values));
}

// A new folder, removed with its files on destruction.
class TempDir {
 public:
  TempDir() : path_(testing::TempDir() + "kernelserve-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  // Returns the file's path.
  std::string Write(const std::string& name, const std::string& content) const {
    std::filesystem::remove(*this / name);  // The old file may still be mapped.
    std::ofstream(*this / name, std::ios::binary) << content;
    return *this / name;
  }

  std::vector<std::string> List() const {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(path_)) {
      names.push_back(entry.path().filename());
    }
    return names;
  }

 private:
  std::string path_;
};

// The large tier needs about 12 GiB of memory.
inline bool LargeTierIsOn() {
  const char* value = std::getenv("KERNELSERVE_TEST_LARGE");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace kernelserve::test
