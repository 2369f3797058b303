#include "kernels/backends/emulator/shared_memory.h"

#include <link.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace kernelserve::emulator {
namespace {

constexpr size_t kPiece = 4096;
constexpr int kPoison = 0xff;

alignas(128) std::array<std::byte, 256 << 10> dynamic_memory;
thread_local volatile char anchor;

std::span<std::byte> ThreadLocalStorage() {
  anchor = 0;  // The loader allocates it on first use.
  std::span<std::byte> storage;
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* result) {
    auto* begin = static_cast<std::byte*>(library->dlpi_tls_data);
    for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      const auto offset = reinterpret_cast<uintptr_t>(&anchor) - reinterpret_cast<uintptr_t>(begin);
      if (segment.p_type != PT_TLS || offset >= segment.p_memsz) continue;
      *static_cast<std::span<std::byte>*>(result) = {begin, segment.p_memsz};
      return 1;
    }
    return 0;
  };
  dl_iterate_phdr(visit, &storage);
  return storage;
}

void Poison(std::span<std::byte> memory) { std::memset(memory.data(), kPoison, memory.size()); }

bool Untouched(std::span<const std::byte> memory) {
  return memory[0] == std::byte{kPoison} &&
         std::memcmp(memory.data(), memory.data() + 1, memory.size() - 1) == 0;
}

// From the first piece that was written to the last.
std::span<std::byte> WrittenPart(std::span<std::byte> memory) {
  const auto piece = [&] { return std::min(kPiece, memory.size()); };
  while (!memory.empty() && Untouched(memory.first(piece()))) memory = memory.subspan(piece());
  while (!memory.empty() && Untouched(memory.last(piece()))) {
    memory = memory.first(memory.size() - piece());
  }
  return memory;
}

}  // namespace

void* DynamicShared() { return dynamic_memory.data(); }

SharedMemory::SharedMemory(int dynamic_bytes)
    : static_(ThreadLocalStorage()), dynamic_(dynamic_memory.data(), dynamic_bytes + kPiece) {
  Poison(static_);
  Poison(dynamic_);
}

bool SharedMemory::ResetAfterBlock() {
  // Megabytes for each block would be slow, and the first shows which part is this kernel's.
  if (!narrowed_) static_ = WrittenPart(static_);
  narrowed_ = true;
  const bool kept_within = Untouched(dynamic_.last(kPiece));
  Poison(static_);
  Poison(dynamic_);
  return kept_within;
}

}  // namespace kernelserve::emulator
