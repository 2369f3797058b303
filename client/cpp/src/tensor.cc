#include "kernelserve/client/tensor.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/core/host_memory.h"
#include "kernelserve/convert.h"

namespace kernelserve::client {
namespace {

constexpr size_t kCacheLineBytes = 64;

Result<Tensor> AllocateFor(TensorSpec spec, size_t values) {
  KS_RETURN_IF_ERROR(spec.Validate());
  if (std::cmp_not_equal(values, spec.elements())) {
    return InvalidArgument(spec, " has ", spec.elements(), " elements, but got ", values);
  }
  return Tensor::Allocate(std::move(spec));
}

}  // namespace

Result<Tensor> Tensor::Allocate(TensorSpec spec) {
  KS_RETURN_IF_ERROR(spec.Validate());
  std::shared_ptr<void> memory = AllocateHostMemory(spec.bytes(), kCacheLineBytes);
  if (!memory) {
    return ResourceExhausted("this process cannot allocate ", spec.bytes(), " bytes for ", spec);
  }
  return Share(std::move(spec), std::move(memory));
}

Result<Tensor> Tensor::FromBytes(TensorSpec spec, std::span<const std::byte> bytes) {
  KS_RETURN_IF_ERROR(spec.Validate());
  if (std::cmp_not_equal(bytes.size(), spec.bytes())) {
    return InvalidArgument(spec, " has ", spec.bytes(), " bytes, but got ", bytes.size());
  }
  KS_ASSIGN_OR_RETURN(Tensor tensor, Allocate(std::move(spec)));
  std::ranges::copy(bytes, static_cast<std::byte*>(tensor.data()));
  return tensor;
}

Result<Tensor> Tensor::FromFloats(TensorSpec spec, std::span<const float> values) {
  KS_ASSIGN_OR_RETURN(Tensor tensor, AllocateFor(std::move(spec), values.size()));
  if (!values.empty()) {
    kernelserve::FromFloats(values.data(), std::ssize(values), tensor.data(), tensor.spec_.dtype,
                            0);
  }
  return tensor;
}

Result<Tensor> Tensor::FromInts(TensorSpec spec, std::span<const int64_t> values) {
  // A double would round the largest of them.
  if (spec.dtype == DType::kI64) return FromBytes(std::move(spec), std::as_bytes(values));
  KS_ASSIGN_OR_RETURN(Tensor tensor, AllocateFor(std::move(spec), values.size()));
  const DType dtype = tensor.spec_.dtype;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const auto value = static_cast<double>(values[i]);
    StoreElement(tensor.data(), dtype, i, value);
    if (!IsFloat(dtype) && LoadElement(tensor.data(), dtype, i) != value) {
      return InvalidArgument("the value ", values[i], " does not fit ", dtype);
    }
  }
  return tensor;
}

Result<Tensor> Tensor::Share(TensorSpec spec, std::shared_ptr<void> memory) {
  KS_RETURN_IF_ERROR(spec.Validate());
  if (!memory && spec.bytes() > 0) return InvalidArgument("the memory of ", spec, " is null");
  Tensor tensor;
  tensor.spec_ = std::move(spec);
  tensor.memory_ = std::move(memory);
  return tensor;
}

std::vector<float> Tensor::ToFloats() const {
  std::vector<float> values(spec_.elements());
  if (!values.empty()) {
    kernelserve::ToFloats(data(), spec_.dtype, 0, std::ssize(values), values.data());
  }
  return values;
}

Result<Tensor> Tensor::Cast(DType dtype) const {
  if (dtype == spec_.dtype) return *this;
  KS_ASSIGN_OR_RETURN(Tensor cast, Allocate({dtype, spec_.shape}));
  std::array<float, 4096> block{};
  const int64_t elements = spec_.elements();
  for (int64_t first = 0; first < elements; first += std::ssize(block)) {
    const int64_t count = std::min<int64_t>(std::ssize(block), elements - first);
    kernelserve::ToFloats(data(), spec_.dtype, first, count, block.data());
    kernelserve::FromFloats(block.data(), count, cast.data(), dtype, first);
  }
  return cast;
}

}  // namespace kernelserve::client
