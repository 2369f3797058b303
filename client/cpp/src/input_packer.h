// A request's inputs, from the caller's tensors to the protocol's fields.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "client/cpp/src/resident.h"
#include "kernelserve/client/run.h"
#include "kernelserve/v1/run.pb.h"

namespace kernelserve::client::internal {

using Clock = std::chrono::steady_clock;

inline double MicrosSince(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

// Puts a request's host tensors inside it while they fit, and uploads the rest. Holds every
// resident tensor and region that the request names, so that none is released before the server
// sees it. The scope must outlive it.
class InputPacker {
 public:
  InputPacker(Connection& connection, const Scope& scope)
      : connection_(&connection), scope_(&scope) {}

  Status Pack(const HostTensor& tensor, v1::Input& input);
  Status Pack(const ResidentTensor& tensor, v1::Input& input);
  Status Pack(const Weights& weights, v1::Input& input);
  Status Pack(const RegionTensor& tensor, v1::Input& input);
  bool NeedsUpload(const HostTensor& tensor) const;

  std::span<const wire::BorrowedBytes> payloads() const { return payloads_; }
  const Transfer& transfer() const { return transfer_; }
  // Once the request is answered.
  void Clear();
  // Once it has failed: makes the next request upload the weights that the server has lost.
  void NoteFailure(const Status& status) const;

 private:
  Connection* connection_;
  const Scope* scope_;
  std::vector<std::pair<TensorView, v1::Input>> packed_;  // A tensor named twice is sent once.
  std::vector<wire::BorrowedBytes> payloads_;
  int64_t inline_bytes_ = 0;
  std::vector<ResidentTensor> held_;
  std::vector<Weights> weights_;
  std::vector<Region> regions_;
  Transfer transfer_;
};

}  // namespace kernelserve::client::internal
