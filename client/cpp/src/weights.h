// The resident copies of one Weights, on each server that has needed it.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/cpp/src/connection.h"
#include "kernelserve/client/tensor.h"

namespace kernelserve::client::internal {

// Thread-safe. Uploads to different servers run at once, and each server gets one.
class WeightCopies {
 public:
  struct Found {
    ResidentTensor tensor;
    bool uploaded = false;  // By this call.
  };

  explicit WeightCopies(Tensor tensor);
  static WeightCopies& Of(const Weights& weights) { return *weights.copies_; }

  const Tensor& tensor() const { return tensor_; }

  Result<Found> FindOrUpload(Connection& connection, const Scope& scope);
  // Asks the server whether it still has its copy.
  void ForgetIfLost(Connection& connection, const Scope& scope);

 private:
  struct Copy {
    std::weak_ptr<Connection> connection;
    bool uploading = false;
    std::optional<ResidentTensor> tensor;
    uint64_t session_number = 0;

    void Forget();
  };

  // Needs the mutex.
  std::shared_ptr<Copy> CopyOn(Connection& connection);

  const Tensor tensor_;
  const size_t fingerprint_;
  std::mutex mutex_;
  std::condition_variable uploaded_;
  std::vector<std::shared_ptr<Copy>> copies_;
};

}  // namespace kernelserve::client::internal
