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

// The server no longer has it, so there is nothing to release.
void WeightCopies::Copy::Forget() {
  if (tensor) tensor->Detach();
  tensor.reset();
}

std::shared_ptr<WeightCopies::Copy> WeightCopies::CopyOn(Connection& connection) {
  for (const auto& copy : copies_) {
    if (copy->connection.lock().get() == &connection) return copy;
  }
  // A joined session outlives its client, so its copies are kept, to be released in the end.
  std::erase_if(copies_, [](const auto& copy) {
    const std::shared_ptr<Connection> owner = copy->connection.lock();
    return !owner || (owner->closed() && !owner->options().session);
  });
  return copies_.emplace_back(std::make_shared<Copy>(Copy{connection.weak_from_this()}));
}

Result<WeightCopies::Found> WeightCopies::FindOrUpload(Connection& connection, const Scope& scope) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Copy> copy = CopyOn(connection);
  if (!uploaded_.wait_until(lock, scope.deadline, [&] { return !copy->uploading; })) {
    return DeadlineExceeded("another call is still uploading these weights");
  }
  if (copy->tensor && copy->session_number == connection.session_number()) {
    return Found{*copy->tensor};
  }
  copy->Forget();
  copy->uploading = true;
  lock.unlock();

  const Result<ResidentTensor> tensor =
      Fingerprint(tensor_) == fingerprint_
          ? Upload(connection, HostTensor::Of(tensor_), scope)
          : FailedPrecondition(
                "the memory of these weights has changed since they were made, so "
                "servers would disagree on them; make new Weights");
  lock.lock();
  copy->uploading = false;
  uploaded_.notify_all();
  if (!tensor.ok()) return tensor.status();
  copy->tensor = *tensor;
  copy->session_number = connection.session_number();
  return Found{*tensor, /*uploaded=*/true};
}

void WeightCopies::ForgetIfLost(Connection& connection, const Scope& scope) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Copy> copy = CopyOn(connection);
  if (!copy->tensor) return;
  const std::string handle = copy->tensor->handle();
  lock.unlock();
  if (Find(connection, handle, scope).status().code() != StatusCode::kNotFound) return;
  lock.lock();
  connection.NoteRenewal();
  if (copy->tensor && copy->tensor->handle() == handle) copy->Forget();
}

}  // namespace internal

Weights::Weights(Tensor tensor)
    : copies_(std::make_shared<internal::WeightCopies>(std::move(tensor))) {}

const Tensor& Weights::tensor() const { return copies_->tensor(); }

}  // namespace kernelserve::client
