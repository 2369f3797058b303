// The references and cases that plug-ins bring.
#pragma once

#include <span>
#include <string>

#include "kernelserve/status.h"

namespace kernelserve {

// LoadPlugins, which also registers each plug-in's references and cases as suites.
Status LoadPluginsWithSuites(std::span<const std::string> paths);

}  // namespace kernelserve
