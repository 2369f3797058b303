// The devices of the emulator, a back end for tests that runs the GPU kernels' sources on the CPU.
#pragma once

#include <array>
#include <string_view>

#include "kernels/core/device.h"

namespace kernelserve::emulator {

// Its kernels can share a registry with those of every real back end.
inline constexpr Backend kBackend = Backend::kEmulator;

struct Model {
  std::string_view id;
  int wave_width;
  int shared_bytes;  // The least that cards with such waves give a block.
  bool reversed;     // Blocks, waves and lanes run from the last to the first.
};

inline constexpr std::array<Model, 4> kModels = {{
    {"emulator:wave32", 32, 99 << 10, false},
    {"emulator:wave32-reversed", 32, 99 << 10, true},
    {"emulator:wave64", 64, 64 << 10, false},
    {"emulator:wave64-reversed", 64, 64 << 10, true},
}};

}  // namespace kernelserve::emulator
