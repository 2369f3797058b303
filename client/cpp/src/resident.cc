#include "client/cpp/src/resident.h"

#include <atomic>
#include <utility>

#include "client/cpp/src/transfer.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client {
namespace internal {

// What the copies of one ResidentTensor share.
class Residence {
 public:
  Residence(std::shared_ptr<Connection> connection, std::string handle, TensorSpec spec)
      : connection_(std::move(connection)), handle_(std::move(handle)), spec_(std::move(spec)) {}
  Residence(const Residence&) = delete;
  Residence& operator=(const Residence&) = delete;

  ~Residence() {
    if (owned_) static_cast<void>(Release());
  }

  const std::string& handle() const { return handle_; }
  const TensorSpec& spec() const { return spec_; }
  const std::string& replica() const { return connection_->address(); }
  void Detach() { owned_ = false; }

  Status Release() {
    Detach();
    return connection_->Release(handle_);
  }

 private:
  std::shared_ptr<Connection> connection_;
  std::string handle_;
  TensorSpec spec_;
  std::atomic<bool> owned_ = true;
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

Result<ResidentTensor> Adopt(Connection& connection, const v1::ResidentTensor& tensor) {
  KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(tensor.spec()));
  return ResidentTensor(
      std::make_shared<Residence>(connection.shared_from_this(), tensor.handle(), std::move(spec)));
}

Result<ResidentTensor> Create(Connection& connection, const TensorSpec& spec, bool zeros,
                              const Scope& scope) {
  v1::CreateTensorRequest request;
  *request.mutable_spec() = wire::ToProto(spec);
  request.set_zeros(zeros);
  v1::CreateTensorResponse reply;
  KS_RETURN_IF_ERROR(connection.Call(wire::kCreateTensorPath, request, reply, scope));
  return Adopt(connection, reply.tensor());
}

Result<ResidentTensor> Upload(Connection& connection, const HostTensor& tensor,
                              const Scope& scope) {
  KS_RETURN_IF_ERROR(tensor.Validate());
  const TensorSpec& spec = tensor.view.spec;
  if (spec.bytes() == 0) return Create(connection, spec, /*zeros=*/true, scope);

  KS_ASSIGN_OR_RETURN(ResidentTensor resident, Create(connection, spec, /*zeros=*/false, scope));
  KS_RETURN_IF_ERROR(WriteBytes(connection, resident.handle(), tensor, scope));
  v1::SealTensorRequest request;
  request.set_handle(resident.handle());
  v1::SealTensorResponse reply;
  KS_RETURN_IF_ERROR(connection.Call(wire::kSealTensorPath, request, reply, scope));
  return resident;
}

Result<ResidentTensor> Find(Connection& connection, const std::string& handle, const Scope& scope) {
  v1::ListTensorsRequest request;
  request.add_handles(handle);
  v1::ListTensorsResponse reply;
  KS_RETURN_IF_ERROR(connection.Call(wire::kListTensorsPath, request, reply, scope));
  if (reply.tensors().empty()) return NotFound("this session has no tensor ", Quote(handle));
  KS_ASSIGN_OR_RETURN(ResidentTensor tensor, Adopt(connection, reply.tensors(0)));
  tensor.Detach();
  return tensor;
}

Status DownloadInto(Connection& connection, const ResidentTensor& tensor, void* destination,
                    const Scope& scope) {
  const std::span bytes(static_cast<char*>(destination), tensor.spec().bytes());
  return ReadBytes(connection, tensor.handle(), bytes, scope);
}

Result<Tensor> Download(Connection& connection, const ResidentTensor& tensor, const Scope& scope) {
  KS_ASSIGN_OR_RETURN(Tensor host, Tensor::Allocate(tensor.spec()));
  KS_RETURN_IF_ERROR(DownloadInto(connection, tensor, host.data(), scope));
  return host;
}

}  // namespace internal

ResidentTensor::ResidentTensor(std::shared_ptr<internal::Residence> residence)
    : residence_(std::move(residence)) {}

const std::string& ResidentTensor::handle() const { return residence_->handle(); }
const TensorSpec& ResidentTensor::spec() const { return residence_->spec(); }
const std::string& ResidentTensor::replica() const { return residence_->replica(); }
Status ResidentTensor::Release() const { return residence_->Release(); }
void ResidentTensor::Detach() const { residence_->Detach(); }

}  // namespace kernelserve::client
