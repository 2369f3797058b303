#include "server/engine/preload.h"

#include <algorithm>

#include "server/engine/await.h"

namespace kernelserve::engine {
namespace {

constexpr int64_t kMaxChunkBytes = int64_t{64} << 20;

}  // namespace

Status Preload(Engine& engine, const std::string& name, const TensorView& tensor) {
  const Caller caller = {.session = engine.store().NewStagingSession()};
  const auto create = [&](Callback<TensorInfo> done) {
    return engine.CreateTensor(caller, tensor.spec, false, std::move(done));
  };
  KS_ASSIGN_OR_RETURN(const TensorInfo info, Await<TensorInfo>(create));

  // A chunk counts against the host's budget while it is written.
  const size_t chunk_bytes = std::min(kMaxChunkBytes, engine.limits().host_bytes / 2);
  const BytePiece bytes(static_cast<const std::byte*>(tensor.data), tensor.spec.bytes());
  for (size_t offset = 0; offset < bytes.size(); offset += chunk_bytes) {
    const BytePiece chunk = bytes.subspan(offset, std::min(chunk_bytes, bytes.size() - offset));
    const auto write = [&](Callback<int64_t> done) {
      return engine.Write(caller, info.handle, offset, {{chunk}, nullptr}, std::move(done));
    };
    KS_RETURN_IF_ERROR(Await<int64_t>(write).status());
  }
  KS_RETURN_IF_ERROR(engine.store().Seal(*caller.session, info.handle).status());
  return engine.store().Preload(*caller.session, info.handle, name);
}

Result<ProgramInfo> PreloadModel(Engine& engine, const std::string& name, ProgramRequest request) {
  const Caller caller = {.session = engine.store().NewStagingSession()};
  request.payloads_are_mapped = true;
  const auto create = [&](Callback<ProgramInfo> done) {
    return engine.CreateProgram(caller, std::move(request), std::move(done));
  };
  KS_ASSIGN_OR_RETURN(const ProgramInfo info, Await<ProgramInfo>(create));
  return engine.store().AdoptModel(*caller.session, info.handle, name);
}

}  // namespace kernelserve::engine
