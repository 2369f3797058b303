// The process that serves one device.
#pragma once

#include "kernelserve/status.h"
#include "server/assignment.h"
#include "server/serve.h"

namespace kernelserve {

// Serves until SIGTERM or SIGINT, then answers the calls that it has accepted and returns. After a
// device fault, or if the device is still busy after ExitSeconds, it ends the process with status
// 1 instead: nothing else stops a kernel or clears a fault.
Status RunWorker(const ServeOptions& options, const Assignment& assignment);

// The longest that a worker lives after a signal.
double ExitSeconds(const ServeOptions& options);

}  // namespace kernelserve
