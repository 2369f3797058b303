// Arrays as files hold them, and their conversion to tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "kernelserve/client/tensor.h"

namespace kernelserve::cli {

using client::Tensor;

// Things to tell the user, each of them once.
using Notes = std::set<std::string>;

// Part of a file, in memory.
struct Bytes {
  std::shared_ptr<void> memory;
  size_t size = 0;

  std::string_view view() const { return {static_cast<const char*>(memory.get()), size}; }
  // The range must lie inside. The result keeps all of the memory alive.
  Bytes Sub(size_t offset, size_t length) const {
    return {{memory, static_cast<char*>(memory.get()) + offset}, length};
  }
};

// Element types that files have and the server does not.
enum class Foreign : uint8_t { kNone, kF64, kI8, kI16, kU16, kU32, kU64 };

struct StoredType {
  DType dtype = DType::kF32;  // What it is read as.
  Foreign foreign = Foreign::kNone;
  bool big_endian = false;
};

// Takes the names of ParseDType, and "f64", "i8", "i16", "u16", "u32" and "u64", in any case.
Result<StoredType> ParseStoredType(std::string_view name);

struct StoredArray {
  StoredType type;
  Shape shape;
  bool fortran_order = false;
  Bytes data;
};

// Checks the shape against the number of bytes before it allocates anything. Shares the bytes
// when they are already a tensor's.
Result<Tensor> ToTensor(const StoredArray& array, Notes& notes);

}  // namespace kernelserve::cli
