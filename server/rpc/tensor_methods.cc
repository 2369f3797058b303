// The methods on resident tensors.
#include <algorithm>
#include <optional>

#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "server/rpc/messages.h"
#include "server/rpc/methods.h"

namespace kernelserve::rpc {
namespace {

// Chunks of one stream that may be between the network and the device, so that each side works
// while the other does.
size_t Window(const engine::Engine& engine) { return engine.congested() ? 1 : 4; }

class CreateHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    v1::CreateTensorRequest request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    KS_ASSIGN_OR_RETURN(const TensorSpec spec, wire::FromProto(request.spec()));
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    KS_RETURN_IF_ERROR(CheckReleaseKey(request.release_key()));
    caller.release_key = request.release_key();
    session_ = caller.session;
    return engine().CreateTensor(
        std::move(caller), spec, request.zeros(),
        call().Bind<engine::TensorInfo>([this](const auto& info) { return OnCreated(info); }));
  }

 private:
  Status OnCreated(const Result<engine::TensorInfo>& info) {
    KS_RETURN_IF_ERROR(info.status());
    v1::CreateTensorResponse response;
    *response.mutable_tensor() = ToProto(*info);
    call().Reply({wire::Encode(response), ReleaseLater(engine(), session_, {info->handle})});
    return {};
  }

  std::shared_ptr<engine::Session> session_;
};

// Chunks go to a transfer stream worker as gRPC's slices, so this thread copies nothing.
class WriteHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    v1::WriteTensorRequest request;
    KS_ASSIGN_OR_RETURN(wire::Payload data, wire::DecodeChunk(message, request));
    if (!request.handle().empty()) handle_ = request.handle();
    if (handle_.empty()) return InvalidArgument("the first message of a write needs a handle");
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    KS_RETURN_IF_ERROR(engine().Write(
        std::move(caller), handle_, request.offset(), ToHostBytes(std::move(data)),
        call().Bind<int64_t>([this](const Result<int64_t>& bytes) { return OnWritten(bytes); })));
    ++in_flight_;
    Continue();
    return {};
  }

  Status OnHalfClose() override {
    half_closed_ = true;
    Continue();
    return {};
  }

  // The tensor would not outlive the server.
  Status OnTick() override { return draining() && !half_closed_ ? ShuttingDown() : Status(); }

 private:
  Status OnWritten(const Result<int64_t>& bytes) {
    KS_RETURN_IF_ERROR(bytes.status());
    --in_flight_;
    written_ += *bytes;
    Continue();
    return {};
  }

  void Continue() {
    if (half_closed_ && in_flight_ == 0) {
      v1::WriteTensorResponse response;
      response.set_bytes_written(written_);
      call().Reply({wire::Encode(response)});
    } else if (in_flight_ < Window(engine())) {
      call().Read(Call::ReadTimeout::kStall);
    }
  }

  std::string handle_;
  size_t in_flight_ = 0;
  int64_t written_ = 0;
  bool half_closed_ = false;
};

// Each chunk is copied to pinned memory, which gRPC then borrows.
class ReadHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    v1::ReadTensorRequest request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    if (request.chunk_bytes() != 0) {
      chunk_bytes_ = static_cast<int64_t>(std::min(request.chunk_bytes(), kMaxChunkBytes));
    }
    engine::ReadRequest read = {request.handle(), request.offset()};
    if (request.has_length()) read.length = request.length();
    if (request.has_version()) read.version = request.version();
    KS_ASSIGN_OR_RETURN(caller_, call().MakeCaller());
    return engine().TakeSnapshot(caller_, read,
                                 call().Bind<engine::Snapshot>([this](auto snapshot) {
                                   KS_ASSIGN_OR_RETURN(snapshot_, std::move(snapshot));
                                   info_ = snapshot_.tensor->info();
                                   return FetchMore();
                                 }));
  }

  Status OnSent() override { return FetchMore(); }

 private:
  static constexpr uint64_t kMaxChunkBytes = uint64_t{16} << 20;

  Status FetchMore() {
    while (snapshot_.tensor && call().unsent() < Window(engine())) {
      engine::ByteRange& rest = snapshot_.range;
      const engine::ByteRange chunk = {rest.begin, std::min(rest.begin + chunk_bytes_, rest.end)};
      const uint64_t slot = call().TakeSlot();
      KS_RETURN_IF_ERROR(engine().Read(
          caller_, snapshot_, chunk,
          call().Bind<engine::PinnedBytes>([this, slot, chunk](Result<engine::PinnedBytes> bytes) {
            return OnChunk(slot, chunk.begin, std::move(bytes));
          })));
      rest.begin = chunk.end;
      if (rest.begin == rest.end) {
        snapshot_ = {};  // The tensor may change once the last chunk is off the device.
        call().Finish({});
      }
    }
    return {};
  }

  Status OnChunk(uint64_t slot, int64_t offset, Result<engine::PinnedBytes> bytes) {
    KS_RETURN_IF_ERROR(bytes.status());
    v1::ReadTensorResponse response;
    if (slot == 0) *response.mutable_tensor() = ToProto(info_);
    response.set_offset(offset);
    const wire::BorrowedBytes data = Borrow(*std::move(bytes));
    call().Send(slot, {wire::Encode(response, {&data, 1})});
    return {};
  }

  engine::Caller caller_;
  engine::Snapshot snapshot_;  // Its range is what remains to be fetched.
  engine::TensorInfo info_;
  int64_t chunk_bytes_ = wire::kChunkBytes;
};

Result<v1::SealTensorResponse> Seal(Call& call, const v1::SealTensorRequest& request) {
  KS_ASSIGN_OR_RETURN(const engine::Caller caller, call.MakeCaller());
  KS_ASSIGN_OR_RETURN(const engine::TensorInfo info,
                      call.service().engine.store().Seal(*caller.session, request.handle()));
  v1::SealTensorResponse response;
  *response.mutable_tensor() = ToProto(info);
  return response;
}

Result<v1::ListTensorsResponse> ListTensors(Call& call, const v1::ListTensorsRequest& request) {
  KS_ASSIGN_OR_RETURN(const engine::Caller caller, call.MakeCaller());
  const std::vector<std::string> handles(request.handles().begin(), request.handles().end());
  engine::TensorStore& store = call.service().engine.store();
  KS_ASSIGN_OR_RETURN(const std::vector<engine::TensorInfo> infos,
                      request.preloaded() && handles.empty()
                          ? store.ListPreloaded()
                          : store.List(*caller.session, handles));
  v1::ListTensorsResponse response;
  for (const engine::TensorInfo& info : infos) *response.add_tensors() = ToProto(info);
  return response;
}

Result<v1::ReleaseTensorsResponse> Release(Call& call, const v1::ReleaseTensorsRequest& request) {
  KS_ASSIGN_OR_RETURN(const engine::Caller caller, call.MakeCaller());
  const std::vector<std::string> handles(request.handles().begin(), request.handles().end());
  const std::vector<std::string> keys(request.release_keys().begin(), request.release_keys().end());
  for (const std::string& key : keys) KS_RETURN_IF_ERROR(CheckReleaseKey(key));
  engine::TensorStore& store = call.service().engine.store();
  const Status by_handle = store.Release(*caller.session, handles);
  store.ReleaseByKeys(*caller.session, keys);
  KS_RETURN_IF_ERROR(by_handle);
  return v1::ReleaseTensorsResponse();
}

}  // namespace

std::function<void()> ReleaseLater(engine::Engine& engine, std::shared_ptr<engine::Session> session,
                                   std::vector<std::string> handles) {
  if (handles.empty()) return nullptr;
  return [&engine, session = std::move(session), handles = std::move(handles)] {
    std::ignore = engine.store().Release(*session, handles);
  };
}

std::vector<Method> TensorMethods() {
  return {{wire::kCreateTensorPath, Make<CreateHandler>},
          {wire::kWriteTensorPath, Make<WriteHandler>},
          {wire::kReadTensorPath, Make<ReadHandler>, WhileDraining::kToDeliver},
          {wire::kSealTensorPath, Make<Immediate<v1::SealTensorRequest, Seal>>},
          {wire::kListTensorsPath, Make<Immediate<v1::ListTensorsRequest, ListTensors>>,
           WhileDraining::kToDeliver},
          {wire::kReleaseTensorsPath, Make<Immediate<v1::ReleaseTensorsRequest, Release>>,
           WhileDraining::kToDeliver}};
}

}  // namespace kernelserve::rpc
