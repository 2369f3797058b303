// Jobs that make, fill and read resident tensors. Each function checks its request and reserves
// what it holds while it waits; Engine says what they do.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/engine/common/context.h"
#include "server/engine/schedule/job.h"
#include "server/engine/store/snapshot.h"

namespace kernelserve::engine {

Result<std::unique_ptr<Job>> MakeCreateJob(const Context& context, Caller caller,
                                           const TensorSpec& spec, bool zeros,
                                           Callback<TensorInfo> done);

Result<std::unique_ptr<Job>> MakeWriteJob(const Context& context, Caller caller,
                                          std::string_view handle, uint64_t offset, HostBytes bytes,
                                          Callback<int64_t> done);

Result<std::unique_ptr<Job>> MakeSnapshotJob(const Context& context, Caller caller,
                                             const ReadRequest& request, Callback<Snapshot> done);

Result<std::unique_ptr<Job>> MakeReadJob(const Context& context, Caller caller, Snapshot snapshot,
                                         ByteRange range, Callback<PinnedBytes> done);

}  // namespace kernelserve::engine
