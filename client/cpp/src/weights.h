// The resident copies of one Weights, on each server that has needed it.
#pragma once

#include <string>

#include "client/cpp/src/server_copies.h"
#include "kernelserve/client/tensor.h"

namespace kernelserve::client::internal {

// Thread-safe.
class WeightCopies {
 public:
  struct Found {
    std::string handle;
    bool uploaded = false;  // By this call.
  };

  explicit WeightCopies(Tensor tensor);

  static WeightCopies& Of(const Weights& weights) { return *weights.copies_; }

  const Tensor& tensor() const { return tensor_; }

  Result<Found> FindOrUpload(Connection& connection, const CallContext& context);
  // Asks the server whether it still has its copy.
  void ForgetIfLost(Connection& connection, const CallContext& context);

 private:
  const Tensor tensor_;
  const size_t fingerprint_;
  ServerCopies copies_{Stored::kTensor};
};

}  // namespace kernelserve::client::internal
