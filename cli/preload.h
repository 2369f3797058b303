// The files of `serve --preload`.
#pragma once

#include <string>
#include <vector>

#include "server/serve.h"

namespace kernelserve::cli {

// Every tensor of these archives, none of them read yet.
Result<std::vector<PreloadedTensor>> OpenPreloads(const std::vector<std::string>& paths);

}  // namespace kernelserve::cli
