// Tensors in this process's memory, and tensors that stay on the server.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernelserve/status.h"
#include "kernelserve/tensor.h"

namespace kernelserve::client {

// A tensor in host memory. Copies share the memory, which lives as long as any of them.
class Tensor {
 public:
  // An f32 tensor of shape [0].
  Tensor() = default;

  // The elements are not initialised, so untouched pages cost nothing.
  static Result<Tensor> Allocate(TensorSpec spec);
  // Copies bytes that are already in the spec's dtype.
  static Result<Tensor> FromBytes(TensorSpec spec, std::span<const std::byte> bytes);
  // Converts each value to the spec's dtype, rounding to nearest even.
  static Result<Tensor> FromFloats(TensorSpec spec, std::span<const float> values);
  static Result<Tensor> FromInts(TensorSpec spec, std::span<const int64_t> values);
  // Shares spec.bytes() bytes of the caller's, without a copy.
  static Result<Tensor> Share(TensorSpec spec, std::shared_ptr<void> memory);

  const TensorSpec& spec() const { return spec_; }
  void* data() { return memory_.get(); }
  const void* data() const { return memory_.get(); }
  size_t bytes() const { return static_cast<size_t>(spec_.bytes()); }
  const std::shared_ptr<void>& memory() const { return memory_; }
  TensorView view() const { return {spec_, data()}; }

  std::vector<float> ToFloats() const;
  // Converts through f32. Shares the memory when the dtype is already right.
  Result<Tensor> Cast(DType dtype) const;

 private:
  TensorSpec spec_{DType::kF32, {0}};
  std::shared_ptr<void> memory_;
};

namespace internal {
class ResidentState;
class WeightCopies;
}  // namespace internal

// A tensor in the server's device memory. Copies refer to the same tensor, and the last one to
// be destroyed releases it. Thread-safe, and safe to keep after its Client is gone.
class ResidentTensor {
 public:
  // For the library. Tensors come from Client::Put, Zeros, Attach and Run.
  explicit ResidentTensor(std::shared_ptr<internal::ResidentState> state);

  const std::string& handle() const;
  const TensorSpec& spec() const;
  // The address of the server that has it.
  const std::string& replica() const;

  // Frees it now, for every copy. Requests that the server has already admitted still finish.
  Status Release() const;
  // Leaves it on the server until its session ends, or until someone calls Release.
  void Detach() const;

 private:
  std::shared_ptr<internal::ResidentState> state_;
};

// A read-only input that is resident wherever it is used. It is uploaded to a server by the first
// request that needs it there, and again if that server loses it. Copies share those uploads, and
// the last one to be destroyed releases them. Thread-safe, and good for any number of clients.
class Weights {
 public:
  // Shares the tensor's memory, which must not change: that would fail the next upload.
  explicit Weights(Tensor tensor);

  const Tensor& tensor() const;

 private:
  friend class internal::WeightCopies;

  std::shared_ptr<internal::WeightCopies> copies_;
};

}  // namespace kernelserve::client
