// Registering and unregistering regions, which are jobs because both may wait for the device.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "server/engine/common/context.h"
#include "server/engine/schedule/job.h"
#include "server/engine/store/tensor_store.h"

namespace kernelserve::engine {

Result<std::unique_ptr<Job>> MakeRegisterJob(const Context& context, Caller caller,
                                             RegionRequest request, Callback<RegionInfo> done);
Result<std::unique_ptr<Job>> MakeUnregisterJob(const Context& context, Caller caller,
                                               std::span<const std::string> names,
                                               Callback<int64_t> done);

}  // namespace kernelserve::engine
