// Tensors are dense, row-major and little-endian, so a dtype and a shape describe one fully.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "kernelserve/dtype.h"
#include "kernelserve/status.h"

namespace kernelserve {

using Shape = std::vector<int64_t>;

inline constexpr int kMaxRank = 8;
// Far above any memory, and low enough that sums of byte counts cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 44;

// "[2,3]".
std::string ShapeToString(std::span<const int64_t> shape);

// The product of sizes taken from one valid shape.
int64_t Product(std::span<const int64_t> sizes);

struct TensorSpec {
  DType dtype = DType::kF32;
  Shape shape;

  // Checks the dtype, the rank, and that no product of the sizes passes kMaxElements, even where
  // another size is zero. The counts below need a valid spec.
  Status Validate() const;

  int rank() const { return static_cast<int>(shape.size()); }
  // A negative axis counts from the end.
  int64_t dim(int axis) const { return shape[axis < 0 ? axis + rank() : axis]; }
  int64_t elements() const { return Product(shape); }
  int64_t bytes() const { return elements() * SizeOf(dtype); }

  bool operator==(const TensorSpec&) const = default;
};

// "bf16[2,3]".
std::ostream& operator<<(std::ostream& out, const TensorSpec& spec);

// A tensor in memory that someone else owns.
struct TensorView {
  TensorSpec spec;
  const void* data = nullptr;
};

}  // namespace kernelserve
