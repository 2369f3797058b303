#include <cstring>

#include "kernels/backends/gpu/gpu_stream.h"
#include "kernels/backends/gpu/ipc.h"
#include "kernels/backends/gpu/vendor.h"

namespace kernelserve::gpu {

Result<ForeignMemory> IpcMappings::Open(std::string_view handle) {
  KS_RETURN_IF_ERROR(SelectDevice(device_));
  const std::scoped_lock lock(mutex_);
  auto entry = table_.find(handle);
  if (entry == table_.end()) {
    KS_ASSIGN_OR_RETURN(const Mapping mapping, Map(handle));
    entry = table_.emplace(handle, mapping).first;
  }
  ++entry->second.users;
  return ForeignMemory{Memory(entry->second.data, [this, entry](void*) { Release(entry); }),
                       entry->second.bytes};
}

Result<IpcMappings::Mapping> IpcMappings::Map(std::string_view handle) const {
  KS_GPU(IpcMemHandle_t) native = {};
  if (handle.size() != sizeof(native)) {
    return InvalidArgument("the IPC handle has ", handle.size(), " bytes; expected ",
                           sizeof(native));
  }
  std::memcpy(&native, handle.data(), sizeof(native));
  void* data = nullptr;
  const Status opened =
      Check(KS_GPU(IpcOpenMemHandle)(&data, native, KS_GPU(IpcMemLazyEnablePeerAccess)),
            "cannot open the IPC handle");
  if (opened.code() == StatusCode::kInternal) {
    // The caller's mistake must not look like a lost device.
    return InvalidArgument(opened.message(),
                           "; it must name live memory of another process on this GPU");
  }
  KS_RETURN_IF_ERROR(opened);
  const Result<int64_t> bytes = BytesFrom(data);
  const bool ours = CardOf(data) == device_;  // Peer access opens other cards' memory too.
  if (bytes.ok() && ours) return Mapping{.data = data, .bytes = *bytes};
  Ignore(KS_GPU(IpcCloseMemHandle)(data));
  if (!ours) return InvalidArgument("the IPC handle names memory of another GPU than the server's");
  return FailedPrecondition("cannot use the IPC handle: ", bytes.status().message());
}

void IpcMappings::Release(Table::iterator entry) {
  const std::scoped_lock lock(mutex_);
  if (--entry->second.users > 0) return;
  if (SelectDevice(device_).ok()) Ignore(KS_GPU(IpcCloseMemHandle)(entry->second.data));
  table_.erase(entry);
}

}  // namespace kernelserve::gpu
