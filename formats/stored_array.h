// Arrays as files hold them, and their conversion to a tensor's bytes.
#pragma once

#include <cstdint>
#include <string_view>

#include "formats/mapped_file.h"
#include "kernelserve/tensor.h"

namespace kernelserve::formats {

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

  TensorSpec spec() const { return {type.dtype, shape}; }
};

// The bytes of a tensor of the array's spec: its own if they are that already, or else a copy. It
// checks the shape against the number of bytes before it allocates anything.
Result<Bytes> TensorBytes(const StoredArray& array);

}  // namespace kernelserve::formats
