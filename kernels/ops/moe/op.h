// moe: a whole layer of gated experts, as its kernels see it.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "kernels/core/arith.h"
#include "kernels/core/op.h"
#include "kernels/lib/activations.h"

namespace kernelserve::moe {

enum Input : uint8_t {
  kX,
  kGateUp,
  kDown,
  kIds,
  kWeights,
  kGateUpScale,
  kDownScale,
  kGateUpBias,
  kDownBias,
  kSharedGateUp,
  kSharedDown,
  kSharedGateUpScale,
  kSharedDownScale,
};

// Each weight input, with that of its scales.
inline constexpr std::array<std::pair<Input, Input>, 4> kMatrices = {
    {{kGateUp, kGateUpScale},
     {kDown, kDownScale},
     {kSharedGateUp, kSharedGateUpScale},
     {kSharedDown, kSharedDownScale}}};

// ErrorWord::code. The position is a flat index into ids, and the value what stood there.
inline constexpr uint32_t kBadId = 1;

// The id of a choice that adds nothing, such as padding or another shard's expert.
inline constexpr int64_t kNoExpert = -1;

struct Params {
  int64_t tokens = 0;
  int64_t choices = 0;  // Experts for each token.
  int64_t experts = 0;
  int64_t hidden = 0;
  int64_t inner = 0;
  DType dtype = DType::kF32;
  DType id_dtype = DType::kI32;
  DType weight_dtype = DType::kF32;

  // A pair is one token with one of its experts: an element of ids.
  KS_HOST_DEVICE int64_t pairs() const { return tokens * choices; }
};

// What joins an expert's gate and its up projection.
struct Activation {
  bool clamped = false;  // gpt-oss's, and not plain SwiGLU.
  float alpha = 1;
  float limit = 0;

  KS_HOST_DEVICE float operator()(float gate, float up) const {
    if (!clamped) return Silu(gate) * up;
    // Comparisons keep a NaN, which fminf would drop.
    if (gate > limit) gate = limit;
    if (fabsf(up) > limit) up = copysignf(limit, up);
    return gate * Sigmoid(alpha * gate) * (up + 1);
  }
};

Params ParamsOf(const Problem& problem);
Activation ActivationOf(const Problem& problem);

// The K of a weight input, however it is stored.
int64_t DepthOf(const Problem& problem, int weights);
bool IsMxfp8(const Problem& problem, int weights, int scale);

// Declines all but floating or MXFP8 experts with SwiGLU, and with no bias or shared expert.
Status DeclineOptions(const Problem& problem);

}  // namespace kernelserve::moe
