#include "client/cpp/src/resident.h"

#include <absl/synchronization/mutex.h>

#include <atomic>
#include <utility>

#include "client/cpp/src/backoff.h"
#include "client/cpp/src/transfer.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client {
namespace internal {

// What the copies of one ResidentTensor share.
class ResidentState {
 public:
  ResidentState(std::shared_ptr<Connection> connection, std::string handle, TensorSpec spec,
                Owner owner)
      : connection_(std::move(connection)),
        handle_(std::move(handle)),
        spec_(std::move(spec)),
        anchor_(owner == Owner::kUser ? connection_->NewAnchor() : nullptr) {}
  ResidentState(const ResidentState&) = delete;
  ResidentState& operator=(const ResidentState&) = delete;

  ~ResidentState() {
    if (owned_) static_cast<void>(Release());
  }

  const std::string& handle() const { return handle_; }
  const TensorSpec& spec() const { return spec_; }
  const std::string& replica() const { return connection_->address(); }
  void Detach() { owned_ = false; }

  Status Release() {
    Detach();
    {
      const absl::MutexLock lock(&mutex_);
      anchor_.reset();
    }
    return connection_->Release(handle_);
  }

 private:
  std::shared_ptr<Connection> connection_;
  std::string handle_;
  TensorSpec spec_;
  std::atomic<bool> owned_ = true;
  absl::Mutex mutex_;
  Connection::Anchor anchor_ ABSL_GUARDED_BY(mutex_);
};

Status HostTensor::Validate() const {
  KS_RETURN_IF_ERROR(view.spec.Validate());
  if (view.data != nullptr || view.spec.bytes() == 0) return {};
  return InvalidArgument("the memory of ", view.spec, " is null");
}

wire::BorrowedBytes HostTensor::Lend(size_t offset, size_t size) const {
  const char* first = static_cast<const char*>(view.data) + offset;
  if (owner) return {first, size, owner};
  const auto copy = std::make_shared<const std::vector<char>>(first, first + size);
  return {copy->data(), size, copy};
}

Result<ResidentTensor> Adopt(Connection& connection, const v1::ResidentTensor& tensor,
                             Owner owner) {
  KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(tensor.spec()));
  return ResidentTensor(std::make_shared<ResidentState>(connection.shared_from_this(),
                                                        tensor.handle(), std::move(spec), owner));
}

Result<ResidentTensor> Create(Connection& connection, const TensorSpec& spec, bool zeros,
                              Owner owner, const CallContext& context) {
  v1::CreateTensorRequest request;
  *request.mutable_spec() = wire::ToProto(spec);
  request.set_zeros(zeros);
  request.set_release_key(connection.NewReleaseKey());
  v1::CreateTensorResponse reply;
  const Status status = connection.Call(wire::kCreateTensorPath, request, reply, context);
  connection.ReleaseIfOrphaned(status, request.release_key());
  KS_RETURN_IF_ERROR(status);
  return Adopt(connection, reply.tensor(), owner);
}

Result<ResidentTensor> Upload(Connection& connection, const HostTensor& tensor, Owner owner,
                              const CallContext& context) {
  KS_RETURN_IF_ERROR(tensor.Validate());
  const TensorSpec& spec = tensor.view.spec;
  if (spec.bytes() == 0) return Create(connection, spec, /*zeros=*/true, owner, context);

  KS_ASSIGN_OR_RETURN(ResidentTensor resident,
                      Create(connection, spec, /*zeros=*/false, owner, context));
  KS_RETURN_IF_ERROR(WriteBytes(connection, resident.handle(), tensor, context));
  v1::SealTensorRequest request;
  request.set_handle(resident.handle());
  v1::SealTensorResponse reply;
  KS_RETURN_IF_ERROR(connection.Call(wire::kSealTensorPath, request, reply, context));
  return resident;
}

Result<ResidentTensor> Find(Connection& connection, const std::string& handle,
                            const CallContext& context) {
  v1::ListTensorsRequest request;
  request.add_handles(handle);
  v1::ListTensorsResponse reply;
  KS_RETURN_IF_ERROR(connection.Call(wire::kListTensorsPath, request, reply, context));
  if (reply.tensors().empty()) return NotFound("this session has no tensor ", Quote(handle));
  KS_ASSIGN_OR_RETURN(ResidentTensor tensor, Adopt(connection, reply.tensors(0), Owner::kUser));
  tensor.Detach();
  return tensor;
}

Result<Tensor> DownloadOutput(Connection& connection, const ResidentTensor& tensor,
                              const CallContext& context) {
  KS_ASSIGN_OR_RETURN(Tensor host, Tensor::Allocate(tensor.spec()));
  const std::span bytes(static_cast<char*>(host.data()), host.bytes());
  Backoff backoff(connection.options(), context.deadline);
  for (int retries = 0;; ++retries) {
    const uint64_t renewals = connection.renewals();
    const Status status = ReadBytes(connection, tensor.handle(), bytes, context);
    if (status.ok()) return host;
    if (retries == connection.options().retries) return status;
    const bool has_new_token =
        status.code() == StatusCode::kUnauthenticated && connection.renewals() != renewals;
    if (has_new_token || (status.code() == StatusCode::kUnavailable && retries == 0)) continue;
    if (status.retry_after_ms() == 0 || !backoff.Wait(status)) return status;
  }
}

}  // namespace internal

ResidentTensor::ResidentTensor(std::shared_ptr<internal::ResidentState> state)
    : state_(std::move(state)) {}

const std::string& ResidentTensor::handle() const { return state_->handle(); }
const TensorSpec& ResidentTensor::spec() const { return state_->spec(); }
const std::string& ResidentTensor::replica() const { return state_->replica(); }
Status ResidentTensor::Release() const { return state_->Release(); }
void ResidentTensor::Detach() const { state_->Detach(); }

}  // namespace kernelserve::client
