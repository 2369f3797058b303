// Loads plug-ins, whose interface is kernelserve/plugin.h.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "kernelserve/plugin.h"
#include "kernelserve/status.h"

namespace kernelserve {

// Called on each plug-in once its operators and kernels are registered.
using PluginHook = std::function<Status(const KsPlugin&)>;

// Adds each file's operators and kernels to the global registry, in order. Call it after
// OpenDevice, whose kernels' names are then known to be taken, and before other threads read the
// registry. An error names the file, and may leave part of it registered.
Status LoadPlugins(std::span<const std::string> paths, const PluginHook& also = nullptr);

}  // namespace kernelserve
