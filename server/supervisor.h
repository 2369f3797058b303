// The parent of the workers. It touches neither a device nor gRPC, so no fault reaches it.
#pragma once

#include "kernelserve/status.h"
#include "server/serve.h"

namespace kernelserve {

// Keeps a worker serving each device until a signal comes, and returns the exit status. The
// options must be valid.
Result<int> Supervise(const ServeOptions& options, char** argv);

}  // namespace kernelserve
