// A request's inputs, from the caller's tensors to the protocol's fields.
#pragma once

#include <span>
#include <vector>

#include "client/cpp/src/registration.h"
#include "client/cpp/src/resident.h"
#include "kernelserve/client/run.h"
#include "kernelserve/v1/run.pb.h"

namespace kernelserve::client::internal {

inline double MicrosSince(absl::Time start) {
  return absl::ToDoubleMicroseconds(absl::Now() - start);
}

// Puts a request's host tensors inside it while they fit, and uploads the rest. Holds every
// resident tensor and region that the request names, so that none is released before the server
// sees it. The context must outlive it.
class InputPacker {
 public:
  InputPacker(Connection& connection, const CallContext& context)
      : connection_(&connection), context_(&context) {}

  // All of the step but its outputs.
  Status Pack(const Step& step, v1::Step& packed);
  // `op` is empty for a program's call.
  Status Pack(const std::string& op, const ByName<Input>& inputs,
              google::protobuf::Map<std::string, v1::Input>& packed);
  Status Pack(const HostTensor& tensor, v1::Input& input);
  Status Pack(const ResidentTensor& tensor, v1::Input& input);

  std::span<const wire::BorrowedBytes> payloads() const { return payloads_; }
  std::span<const RegionUse> regions() const { return regions_; }
  const Transfer& transfer() const { return transfer_; }
  // Once the request is answered.
  void Clear();
  // Once it has failed: makes the next request upload the weights that the server has lost.
  void NoteFailure(const Status& status) const;

 private:
  Status Pack(const std::string& op, const std::string& name, const Input& input,
              v1::Input& packed);
  Status Pack(const Weights& weights, v1::Input& input);
  Status Pack(const RegionTensor& tensor, v1::Input& input);
  bool NeedsUpload(const HostTensor& tensor) const;
  Status CheckUploadable(const std::string& op, const std::string& input) const;

  Connection* connection_;
  const CallContext* context_;
  std::vector<std::pair<TensorView, v1::Input>> packed_;  // A tensor named twice is sent once.
  std::vector<wire::BorrowedBytes> payloads_;
  int64_t inline_bytes_ = 0;
  std::vector<ResidentTensor> held_;
  std::vector<Weights> weights_;
  std::vector<RegionUse> regions_;
  Transfer transfer_;
};

}  // namespace kernelserve::client::internal
