#include "client/cpp/src/weights.h"

#include <string_view>
#include <utility>

#include "client/cpp/src/resident.h"

namespace kernelserve::client {
namespace internal {
namespace {

size_t Fingerprint(const Tensor& tensor) {
  return std::hash<std::string_view>()({static_cast<const char*>(tensor.data()), tensor.bytes()});
}

}  // namespace

WeightCopies::WeightCopies(Tensor tensor)
    : tensor_(std::move(tensor)), fingerprint_(Fingerprint(tensor_)) {}

Result<WeightCopies::Found> WeightCopies::FindOrUpload(Connection& connection,
                                                       const CallContext& context) {
  Found found;
  const auto upload = [&]() -> Result<std::string> {
    if (Fingerprint(tensor_) != fingerprint_) {
      return FailedPrecondition(
          "the memory of these weights has changed since they were made, so servers would "
          "disagree on them; make new Weights");
    }
    KS_ASSIGN_OR_RETURN(const ResidentTensor resident,
                        Upload(connection, HostTensor::Of(tensor_), Owner::kLibrary, context));
    resident.Detach();
    found.uploaded = true;
    return resident.handle();
  };
  KS_ASSIGN_OR_RETURN(found.handle, copies_.FindOrMake(connection, context, upload));
  return found;
}

void WeightCopies::ForgetIfLost(Connection& connection, const CallContext& context) {
  const std::string handle = copies_.HandleOn(connection);
  if (handle.empty()) return;
  if (Find(connection, handle, context).status().code() != StatusCode::kNotFound) return;
  copies_.Forget(connection, handle);
}

}  // namespace internal

Weights::Weights(Tensor tensor)
    : copies_(std::make_shared<internal::WeightCopies>(std::move(tensor))) {}

const Tensor& Weights::tensor() const { return copies_->tensor(); }

}  // namespace kernelserve::client
