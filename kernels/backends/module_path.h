#pragma once

#include <string>
#include <string_view>

namespace kernelserve {

// Where libkernelserve_NAME.so is, if this build has it. Modules that are loaded at run time lie
// beside the kernels' library, in a build tree and in an install alike.
std::string ModulePath(std::string_view name);

}  // namespace kernelserve
