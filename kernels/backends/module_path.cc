#include "kernels/backends/module_path.h"

#include <dlfcn.h>

#include <filesystem>

namespace kernelserve {

std::string ModulePath(std::string_view name) {
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&ModulePath), &self);
  return std::filesystem::path(self.dli_fname).parent_path() /
         ("libkernelserve_" + std::string(name) + ".so");
}

}  // namespace kernelserve
