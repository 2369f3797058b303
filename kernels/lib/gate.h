// The gate of SwiGLU and GEGLU, activation(gate) * up, for host and device code.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/lib/activations.h"

namespace kernelserve {

enum class Gate : uint8_t { kNone, kSilu, kGelu, kGeluTanh };

// In the order of Gate.
inline std::vector<std::string> GateNames() { return {"none", "silu", "gelu", "gelu_tanh"}; }

inline Gate ParseGate(const std::string& name) {
  const std::vector<std::string> names = GateNames();
  return static_cast<Gate>(std::ranges::find(names, name) - names.begin());
}

// `kind` is not kNone.
KS_HOST_DEVICE inline float Gated(Gate kind, float gate, float up) {
  if (kind == Gate::kSilu) return Silu(gate) * up;
  return (kind == Gate::kGelu ? Gelu(gate) : GeluTanh(gate)) * up;
}

}  // namespace kernelserve
