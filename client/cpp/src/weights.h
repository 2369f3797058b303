// The resident copies of one Weights, on each server that has needed it.
#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <string>
#include <vector>

#include "client/cpp/src/connection.h"
#include "kernelserve/client/tensor.h"

namespace kernelserve::client::internal {

// Thread-safe. Uploads to different servers run at once, and each server gets one. Weights may
// outlive any number of clients, so they keep none of their connections alive.
class WeightCopies {
 public:
  struct Found {
    std::string handle;
    bool uploaded = false;  // By this call.
  };

  explicit WeightCopies(Tensor tensor);
  WeightCopies(const WeightCopies&) = delete;
  WeightCopies& operator=(const WeightCopies&) = delete;
  // Releases the copies.
  ~WeightCopies();

  static WeightCopies& Of(const Weights& weights) { return *weights.copies_; }

  const Tensor& tensor() const { return tensor_; }

  Result<Found> FindOrUpload(Connection& connection, const CallContext& context);
  // Asks the server whether it still has its copy.
  void ForgetIfLost(Connection& connection, const CallContext& context);

 private:
  struct Copy {
    std::weak_ptr<Connection> connection;
    bool uploading = false;
    std::string handle = {};  // Empty when the server has none.
    uint64_t session_number = 0;
  };

  // It stays valid while the connection lives.
  Copy& CopyOn(Connection& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result<std::string> UploadTo(Connection& connection, const CallContext& context) const;

  const Tensor tensor_;
  const size_t fingerprint_;
  absl::Mutex mutex_;
  absl::CondVar uploaded_;
  std::vector<std::unique_ptr<Copy>> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::client::internal
