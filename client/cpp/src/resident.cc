#include "client/cpp/src/resident.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <utility>

#include "kernels/core/arith.h"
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

namespace {

// Less does not repay a thread and a stream.
constexpr size_t kMinLaneBytes = 4 * wire::kChunkBytes;

// One stream's share of a transfer.
struct Part {
  int lane = 0;
  size_t begin = 0;
  size_t end = 0;
  const std::atomic<bool>* abandoned = nullptr;  // Another part has failed.
};

// Splits the bytes among the lanes, moves the parts at once, and returns the first failure.
Status MoveInParts(Connection& connection, size_t bytes,
                   const std::function<Status(const Part&)>& move) {
  const size_t parts =
      std::clamp<size_t>(bytes / kMinLaneBytes, 1, connection.options().connections);
  if (parts > 1 && connection.options().tune_allocator) {
    static std::once_flag tuned;
    std::call_once(tuned, wire::TuneAllocator);
  }
  const size_t part_bytes = RoundUp(CeilDiv(bytes, parts), wire::kChunkBytes);
  std::atomic<bool> failed = false;
  Status first_error;
  const auto move_part = [&](size_t index) {
    const size_t begin = index * part_bytes;
    Status status =
        move({static_cast<int>(index) + 1, begin, std::min(bytes, begin + part_bytes), &failed});
    if (!status.ok() && !failed.exchange(true)) first_error = std::move(status);
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < parts && i * part_bytes < bytes; ++i) threads.emplace_back(move_part, i);
    move_part(0);
  }
  return connection.Diagnose(first_error);
}

Status WritePart(Connection& connection, const std::string& handle, const HostTensor& tensor,
                 const Part& part, const Scope& scope) {
  StreamCall call(connection.Target(wire::kWriteTensorPath, scope, part.lane),
                  connection.options().stall_timeout);
  v1::WriteTensorRequest request;
  request.set_handle(handle);
  bool open = true;
  for (size_t offset = part.begin; open && offset < part.end; offset += wire::kChunkBytes) {
    if (*part.abandoned) return Cancelled("another part failed");
    request.set_offset(offset);
    const wire::BorrowedBytes chunk =
        tensor.Lend(offset, std::min(wire::kChunkBytes, part.end - offset));
    open = call.Write(wire::Encode(request, {&chunk, 1}));
    request.clear_handle();
  }
  if (open) call.WritesDone();
  // Sealing checks that every byte arrived, so the reply has nothing to add.
  for (grpc::ByteBuffer reply; call.Read(reply);) {
  }
  return call.Finish();
}

// Returns the version of the tensor that was read.
Result<uint64_t> ReadPart(Connection& connection, const std::string& handle, char* destination,
                          const Part& part, const Scope& scope) {
  StreamCall call(connection.Target(wire::kReadTensorPath, scope, part.lane),
                  connection.options().stall_timeout);
  v1::ReadTensorRequest request;
  request.set_handle(handle);
  request.set_offset(part.begin);
  request.set_length(part.end - part.begin);
  if (call.Write(wire::Encode(request))) call.WritesDone();

  uint64_t version = 0;
  size_t next = part.begin;
  v1::ReadTensorResponse reply;
  for (grpc::ByteBuffer message; call.Read(message);) {
    if (*part.abandoned) return Cancelled("another part failed");
    KS_ASSIGN_OR_RETURN(const wire::Payload chunk, wire::DecodeChunk(message, reply));
    if (reply.has_tensor()) version = reply.tensor().version();
    if (chunk.size() > 0 && (reply.offset() != next || chunk.size() > part.end - next)) {
      return Internal("the server sent ", chunk.size(), " bytes at offset ", reply.offset(),
                      ", but bytes ", next, " to ", part.end, " were due");
    }
    chunk.CopyTo(destination + next);
    next += chunk.size();
  }
  KS_RETURN_IF_ERROR(call.Finish());
  if (next != part.end) return Internal("the server left out bytes ", next, " to ", part.end);
  return version;
}

}  // namespace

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
  KS_RETURN_IF_ERROR(MoveInParts(connection, spec.bytes(), [&](const Part& part) {
    return WritePart(connection, resident.handle(), tensor, part, scope);
  }));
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
  std::mutex mutex;
  std::optional<uint64_t> seen;
  return MoveInParts(connection, tensor.spec().bytes(), [&](const Part& part) -> Status {
    KS_ASSIGN_OR_RETURN(
        const uint64_t version,
        ReadPart(connection, tensor.handle(), static_cast<char*>(destination), part, scope));
    const std::scoped_lock lock(mutex);
    if (std::exchange(seen, version).value_or(version) == version) return {};
    return Aborted("the tensor was changed in place while it was being read");
  });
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
