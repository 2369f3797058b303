#include "kernelserve/tensor.h"

#include <algorithm>

namespace kernelserve {

std::string ShapeToString(std::span<const int64_t> shape) {
  std::string text = "[";
  for (const int64_t size : shape) {
    if (text.size() > 1) text += ',';
    text += std::to_string(size);
  }
  return text + "]";
}

int64_t Product(std::span<const int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) product *= size;
  return product;
}

Status TensorSpec::Validate() const {
  if (std::ranges::find(kAllDTypes, dtype) == kAllDTypes.end()) {
    return InvalidArgument("dtype number ", static_cast<int>(dtype), " is not a known dtype");
  }
  if (shape.size() > kMaxRank) {
    return InvalidArgument("rank ", shape.size(), " is above the limit of ", kMaxRank);
  }
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (size < 0) return InvalidArgument("shape ", ShapeToString(shape), " has a negative size");
    if (size > kMaxElements / product) {
      return InvalidArgument("shape ", ShapeToString(shape),
                             " overflows the limit of 2^44 elements");
    }
    product *= std::max<int64_t>(size, 1);
  }
  return {};
}

std::ostream& operator<<(std::ostream& out, const TensorSpec& spec) {
  return out << spec.dtype << ShapeToString(spec.shape);
}

}  // namespace kernelserve
