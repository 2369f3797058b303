// Making, finding and releasing resident tensors.
#pragma once

#include <memory>

#include "client/cpp/src/connection.h"
#include "kernelserve/client/tensor.h"
#include "kernelserve/v1/tensor.pb.h"
#include "proto/wire.h"

namespace kernelserve::client::internal {

// A tensor to send, whose memory may or may not be ours to keep alive.
struct HostTensor {
  TensorView view;
  std::shared_ptr<const void> owner;

  static HostTensor Of(const Tensor& tensor) { return {tensor.view(), tensor.memory()}; }

  Status Validate() const;
  // Copies the bytes when there is no owner: gRPC may hold them after a call has failed.
  wire::BorrowedBytes Lend(size_t offset, size_t size) const;
};

// The user's tensors keep a client's home replica where it is. Temporaries and the copies of
// Weights do not, as they can be made anywhere.
enum class Owner : uint8_t { kUser, kLibrary };

// The result releases the tensor when it is destroyed.
Result<ResidentTensor> Adopt(Connection& connection, const v1::ResidentTensor& tensor, Owner owner);

// Unsealed, unless `zeros`.
Result<ResidentTensor> Create(Connection& connection, const TensorSpec& spec, bool zeros,
                              Owner owner, const CallContext& context);

// Leaves nothing on the server if it fails.
Result<ResidentTensor> Upload(Connection& connection, const HostTensor& tensor, Owner owner,
                              const CallContext& context);

// The result does not release the tensor.
Result<ResidentTensor> Find(Connection& connection, const std::string& handle,
                            const CallContext& context);

// For the output of a request that has run. Since that request may not be repeatable, this has
// retries of its own.
Result<Tensor> DownloadOutput(Connection& connection, const ResidentTensor& tensor,
                              const CallContext& context);

}  // namespace kernelserve::client::internal
