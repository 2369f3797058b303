// What the GPU back end does differently on the emulator.
#include "kernels/backends/gpu/vendor.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <fstream>
#include <mutex>
#include <vector>

#include "kernels/backends/emulator/matrix.h"
#include "kernels/backends/kernel_name.h"

namespace kernelserve::gpu {
namespace {

constexpr const char* kThreadLimitVariable = "KERNELSERVE_EMULATOR_THREADS";

int64_t ThreadLimit() {
  const char* text = std::getenv(kThreadLimitVariable);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : 1 << 18;
}

template <typename T>
std::vector<T> ReadArray(std::ifstream& file, size_t offset, size_t bytes) {
  std::vector<T> items(bytes / sizeof(T));
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(items.data()), static_cast<std::streamsize>(bytes));
  return items;
}

// Empty if every block ran to its end.
std::string RunGrid(const emulator::Model& model, const Grid& grid,
                    const emulator::ThreadBody& body) {
  if (grid.threads < 1 || grid.threads > emulator::kMaxThreads) {
    return StrCat("a block cannot have ", grid.threads, " threads");
  }
  if (grid.shared_bytes > model.shared_bytes) {
    return StrCat("a block cannot have ", grid.shared_bytes, " bytes of shared memory");
  }
  static std::mutex one_launch;
  const std::scoped_lock lock(one_launch);
  emulator::SharedMemory shared(grid.shared_bytes);
  gridDim.x = grid.blocks;
  blockDim.x = grid.threads;
  for (int64_t i = 0; i < grid.blocks; ++i) {
    blockIdx.x = model.reversed ? grid.blocks - 1 - i : i;
    std::string fault = emulator::RunBlock(model, body);
    if (!shared.ResetAfterBlock()) fault = "it wrote past its dynamic shared memory";
    if (fault.empty()) continue;
    emulator::ForgetCopies();
    return StrCat("block ", blockIdx.x, ": ", fault);
  }
  return {};
}

}  // namespace

Status CheckPresent(int index) {
  return index < std::ssize(emulator::kModels) ? Status() : NotFound("there is no such emulator");
}

Result<DeviceInfo> Describe(int index) {
  const emulator::Model& model = emulator::kModels.at(index);
  size_t free = 0;
  size_t total = 0;
  emulator::MemGetInfo(&free, &total);
  // Plans see a small card, and choose as they would there.
  return DeviceInfo{.backend = kBackend,
                    .id = std::string(model.id),
                    .name = "GPU kernels emulated on the CPU",
                    .arch = StrCat("wave", model.wave_width),
                    .processors = 16,
                    .memory_bytes = static_cast<int64_t>(total),
                    .cache_bytes = 4 << 20,
                    .shared_memory_bytes = model.shared_bytes,
                    .f32_flops_per_second = 4e12,
                    .bytes_per_second = 2e11};
}

void PreloadKernels(const DeviceInfo& /*device*/) {}

// A fault fails its own launch alone, so that one run shows them all.
Status LaunchNative(const void* kernel, const Grid& grid, NativeStream stream, void** arguments) {
  if (const int64_t threads = grid.blocks * grid.threads; threads > ThreadLimit()) {
    return ResourceExhausted("a launch of ", threads, " threads is slow to emulate; ",
                             kThreadLimitVariable, " is ", ThreadLimit());
  }
  // The default stream is that of the first model.
  const emulator::Model& model = stream != nullptr ? *stream : emulator::kModels[0];
  const std::string fault = RunGrid(model, grid, *static_cast<emulator::ThreadBody*>(*arguments));
  if (fault.empty()) return {};
  return Internal(ShortKernelName(KernelSymbol(kernel, stream)), ": ", fault);
}

// Kernels are not exported, so this reads the library's own symbol table.
std::string KernelSymbol(const void* kernel, NativeStream /*stream*/) {
  Dl_info library = {};
  if (dladdr(kernel, &library) == 0) return {};
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(kernel) - reinterpret_cast<uintptr_t>(library.dli_fbase);
  const auto& header = *static_cast<const ElfW(Ehdr)*>(library.dli_fbase);
  std::ifstream file(library.dli_fname, std::ios::binary);
  const auto sections =
      ReadArray<ElfW(Shdr)>(file, header.e_shoff, header.e_shnum * sizeof(ElfW(Shdr)));
  for (const auto& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    for (const auto& symbol : ReadArray<ElfW(Sym)>(file, table.sh_offset, table.sh_size)) {
      if (symbol.st_value != offset || ELF64_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
      std::string name;
      file.seekg(static_cast<std::streamoff>(sections[table.sh_link].sh_offset + symbol.st_name));
      std::getline(file, name, '\0');
      return name;
    }
  }
  return {};
}

Result<int64_t> BytesFrom(void* device) {
  return static_cast<int64_t>(emulator::AllocationAt(device).bytes);
}

int CardOf(void* device) { return emulator::AllocationAt(device).device; }

}  // namespace kernelserve::gpu
