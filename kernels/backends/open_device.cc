#include "kernels/backends/open_device.h"

#include <dlfcn.h>

#include <charconv>
#include <filesystem>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/emulator/models.h"
#include "kernels/backends/module_path.h"

namespace kernelserve {
namespace {

Result<std::unique_ptr<Device>> OpenGpu(std::string_view backend, int index) {
  const std::filesystem::path path = ModulePath(backend);
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    return NotFound("this build has no ", backend, " back end");
  }
  // Never closed: the registry keeps pointers into it.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = library == nullptr ? nullptr : dlsym(library, kOpenGpuSymbol);
  if (symbol == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this error per thread.
    return FailedPrecondition("cannot load the ", backend, " back end: ", dlerror());
  }
  std::unique_ptr<Device> device;
  Status status;
  reinterpret_cast<OpenGpuFn*>(symbol)(index, &device, &status);
  KS_RETURN_IF_ERROR(status);
  return device;
}

Result<std::unique_ptr<Device>> OpenBest(std::string* why_no_gpu) {
  std::string reasons;
  for (const Backend backend : {Backend::kCuda, Backend::kHip}) {
    Result<std::unique_ptr<Device>> gpu = OpenGpu(BackendName(backend), 0);
    if (gpu.status().code() != StatusCode::kNotFound) return gpu;
    reasons += StrCat(reasons.empty() ? "" : "; ", gpu.status().message());
  }
  if (why_no_gpu != nullptr) *why_no_gpu = reasons;
  return MakeCpuDevice();
}

}  // namespace

Result<std::unique_ptr<Device>> OpenDevice(std::string_view name, std::string* why_no_gpu) {
  if (name == "auto") return OpenBest(why_no_gpu);
  if (name == "cpu") return MakeCpuDevice();
  for (int index = 0; index < std::ssize(emulator::kModels); ++index) {
    if (name == emulator::kModels[index].id) return OpenGpu("emulator", index);
  }
  const size_t colon = name.find(':');
  const std::string_view number = colon == std::string_view::npos ? "0" : name.substr(colon + 1);
  int index = -1;
  const auto [end, error] = std::from_chars(number.begin(), number.end(), index);
  for (const Backend backend : {Backend::kCuda, Backend::kHip}) {
    if (name.substr(0, colon) == BackendName(backend) && end == number.end() && index >= 0) {
      return OpenGpu(BackendName(backend), index);
    }
  }
  return InvalidArgument("unknown device ", Quote(name), "; expected auto, cpu, cuda:N or hip:N");
}

}  // namespace kernelserve
