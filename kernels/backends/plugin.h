// Loads plug-ins, whose interface is kernelserve/plugin.h.
#pragma once

#include <span>
#include <string>

#include "kernelserve/status.h"

namespace kernelserve {

// Adds each file's operators, kernels and cases to the global registry and suites, in order. Call
// it after OpenDevice, whose kernels' names are then known to be taken, and before other threads
// read the registry. An error names the file, and may leave part of it registered.
Status LoadPlugins(std::span<const std::string> paths);

}  // namespace kernelserve
