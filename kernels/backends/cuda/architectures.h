// Reads CMake's list of CUDA architectures.
#pragma once

#include <sstream>
#include <string>

namespace kernelserve::gpu {

// Whether a build for `architectures`, such as "75-virtual 90-real", holds machine code for a card
// such as "sm_90". For a "virtual" entry it holds only PTX, which the driver must compile.
inline bool HasMachineCode(const std::string& architectures, const std::string& card) {
  std::istringstream entries(architectures);
  for (std::string entry; entries >> entry;) {
    if (entry == "native" || "sm_" + entry == card || "sm_" + entry == card + "-real") return true;
  }
  return false;
}

}  // namespace kernelserve::gpu
