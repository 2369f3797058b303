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

WeightCopies::~WeightCopies() {
  for (const auto& copy : copies_) {
    const std::shared_ptr<Connection> connection = copy->connection.lock();
    if (connection && !copy->handle.empty()) static_cast<void>(connection->Release(copy->handle));
  }
}

WeightCopies::Copy& WeightCopies::CopyOn(Connection& connection) {
  for (const auto& copy : copies_) {
    if (copy->connection.lock().get() == &connection) return *copy;
  }
  std::erase_if(copies_, [](const auto& copy) { return copy->connection.expired(); });
  return *copies_.emplace_back(std::make_unique<Copy>(Copy{connection.weak_from_this()}));
}

Result<std::string> WeightCopies::UploadTo(Connection& connection,
                                           const CallContext& context) const {
  if (Fingerprint(tensor_) != fingerprint_) {
    return FailedPrecondition(
        "the memory of these weights has changed since they were made, so servers would disagree "
        "on them; make new Weights");
  }
  KS_ASSIGN_OR_RETURN(const ResidentTensor resident,
                      Upload(connection, HostTensor::Of(tensor_), Owner::kLibrary, context));
  resident.Detach();
  connection.ReleaseOnClose(resident.handle());
  return resident.handle();
}

Result<WeightCopies::Found> WeightCopies::FindOrUpload(Connection& connection,
                                                       const CallContext& context) {
  const absl::MutexLock lock(&mutex_);
  Copy& copy = CopyOn(connection);
  while (copy.uploading) {
    if (uploaded_.WaitWithDeadline(&mutex_, context.deadline)) {
      return DeadlineExceeded("another call is still uploading these weights");
    }
  }
  if (!copy.handle.empty() && copy.session_number == connection.session_number()) {
    return Found{copy.handle};
  }
  copy.handle.clear();
  copy.uploading = true;
  mutex_.Unlock();
  const Result<std::string> handle = UploadTo(connection, context);
  mutex_.Lock();
  copy.uploading = false;
  uploaded_.SignalAll();
  KS_ASSIGN_OR_RETURN(copy.handle, handle);
  copy.session_number = connection.session_number();
  return Found{copy.handle, /*uploaded=*/true};
}

void WeightCopies::ForgetIfLost(Connection& connection, const CallContext& context) {
  mutex_.Lock();
  Copy& copy = CopyOn(connection);
  const std::string handle = copy.handle;
  mutex_.Unlock();
  if (handle.empty()) return;
  if (Find(connection, handle, context).status().code() != StatusCode::kNotFound) return;
  const absl::MutexLock lock(&mutex_);
  connection.NoteRenewal();
  if (copy.handle == handle) copy.handle.clear();
}

}  // namespace internal

Weights::Weights(Tensor tensor)
    : copies_(std::make_shared<internal::WeightCopies>(std::move(tensor))) {}

const Tensor& Weights::tensor() const { return copies_->tensor(); }

}  // namespace kernelserve::client
