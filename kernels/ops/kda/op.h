// kda (Kimi delta attention), as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/schema.h"
#include "kernels/lib/attention/sequence.h"

namespace kernelserve::kda {

enum Input : uint8_t { kQ, kK, kV, kG, kBeta, kCuSeqlens, kInitialState };
enum Output : uint8_t { kOut, kFinalState };

inline constexpr int kMaxKeyDim = 256;

struct Params {
  attention::Params base;  // The sizes, the sequences, q, k, v, out and the scale.
  DType g_dtype = DType::kF32;
  DType beta_dtype = DType::kF32;
  DType initial_dtype = DType::kF32;
  const void* g = nullptr;  // Laid out like q.
  const void* beta = nullptr;
  const void* initial_state = nullptr;  // Null for zeros.
  float* final_state = nullptr;

  KS_HOST_DEVICE int64_t BetaOffset(const attention::Sequence& s, int64_t token,
                                    int64_t head) const {
    return ((base.packed_q() ? s.q_start : s.index * base.q_tokens) + token) * base.q_heads + head;
  }
  // Of row `channel` of one state.
  KS_HOST_DEVICE int64_t StateOffset(int64_t sequence, int64_t head, int channel) const {
    return ((sequence * base.q_heads + head) * base.head_dim + channel) * base.value_dim;
  }
};

// A problem's Params, and how to give them their pointers.
class Binder {
 public:
  explicit Binder(const Problem& problem);

  const Params& params() const { return params_; }
  Params Bind(const LaunchArgs& args) const;

 private:
  Params params_;
  attention::SharedInputs shared_;
};

}  // namespace kernelserve::kda
