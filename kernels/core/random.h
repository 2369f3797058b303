// Random values as a pure function of (seed, index), so that any thread on any device can make
// any element of a test or benchmark input.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve {

// The numbers are those of the protocol's Distribution.
enum class Distribution : uint8_t {
  kNormal = 0,   // mean 0, deviation 1
  kUniform = 1,  // (0, 1)
  kCauchy = 2,   // location 0, scale 1
  kBinary = 3,   // 0 or 1, equally likely
};

// Element i is offset + scale * (a draw from the distribution).
struct RandomFill {
  Distribution distribution = Distribution::kNormal;
  float scale = 1;
  float offset = 0;
  uint64_t seed = 0;
};

// The SplitMix64 finaliser.
KS_HOST_DEVICE inline uint64_t MixBits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

KS_HOST_DEVICE inline uint64_t RandomBits(uint64_t seed, int64_t index) {
  return MixBits(MixBits(seed + 1) + static_cast<uint64_t>(index) * 0x9e3779b97f4a7c15ULL);
}

KS_HOST_DEVICE inline float RandomValue(const RandomFill& fill, int64_t index) {
  constexpr float kPi = 3.14159265F;  // NOLINT(modernize-use-std-numbers): also device code.
  const uint64_t bits = RandomBits(fill.seed, index);
  // 23 bits and a half are exact in f32, which keeps both strictly inside (0, 1).
  const float u = (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F;
  const float v = (static_cast<float>(bits & 0x7fffff) + 0.5F) * 0x1p-23F;
  float draw = u;
  if (fill.distribution == Distribution::kNormal) {
    draw = sqrtf(-2 * logf(u)) * cosf(2 * kPi * v);
  } else if (fill.distribution == Distribution::kCauchy) {
    draw = tanf(kPi * (u - 0.5F));
  } else if (fill.distribution == Distribution::kBinary) {
    draw = u < 0.5F ? 0.0F : 1.0F;
  }
  return fill.offset + fill.scale * draw;
}

}  // namespace kernelserve
