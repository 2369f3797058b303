// Resident tensors: their ownership, and their transfer in chunks over several connections.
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

// The result releases the tensor when it is destroyed.
Result<ResidentTensor> Adopt(Connection& connection, const v1::ResidentTensor& tensor);

// Unsealed, unless `zeros`.
Result<ResidentTensor> Create(Connection& connection, const TensorSpec& spec, bool zeros,
                              const Scope& scope);

// Leaves nothing on the server if it fails.
Result<ResidentTensor> Upload(Connection& connection, const HostTensor& tensor, const Scope& scope);

// The result does not release the tensor.
Result<ResidentTensor> Find(Connection& connection, const std::string& handle, const Scope& scope);

Status DownloadInto(Connection& connection, const ResidentTensor& tensor, void* destination,
                    const Scope& scope);
Result<Tensor> Download(Connection& connection, const ResidentTensor& tensor, const Scope& scope);

}  // namespace kernelserve::client::internal
