// The files of `serve --preload`.
#pragma once

#include <string>
#include <vector>

#include "server/serve.h"

namespace kernelserve::cli {

// Each argument is PATH or PREFIX=PATH. Returns every tensor there, none of them read yet.
Result<std::vector<PreloadedTensor>> OpenPreloads(const std::vector<std::string>& arguments);

}  // namespace kernelserve::cli
