#include "kernels/backends/emulator/language.h"

namespace kernelserve::emulator {
namespace {

struct ShuffleOperands {
  uint64_t sent;
  int source;
  uint64_t received;
};

void ShuffleInstruction(std::span<void* const> lanes) {
  for (void* lane : lanes) {
    if (lane == nullptr) continue;
    auto& self = *static_cast<ShuffleOperands*>(lane);
    const auto* source = static_cast<const ShuffleOperands*>(lanes[self.source]);
    self.received = source != nullptr ? source->sent : ~uint64_t{0};
  }
}

// The start of what the compiler tells a sanitizer about a failed check.
struct SourceLine {
  const char* file;
  uint32_t line;
};

}  // namespace

uint64_t ShuffleBits(uint64_t bits, int source) {
  ShuffleOperands operands = {bits, source, 0};
  Execute(ShuffleInstruction, &operands);
  return operands.received;
}

// A CPU forgives a misaligned vector, and a GPU does not. Kernels are compiled with
// -fsanitize=alignment, whose checks end here.
// NOLINTNEXTLINE(readability-identifier-naming): the compiler chooses this name.
extern "C" void __wrap___ubsan_handle_type_mismatch_v1(const SourceLine* where, void* /*address*/) {
  Fault(StrCat("misaligned address at ", where->file, ":", where->line));
}

}  // namespace kernelserve::emulator
