// kda (Kimi delta attention), as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/schema.h"
#include "kernels/lib/attention/sequence.h"

namespace kernelserve::kda {

enum Input : uint8_t { kQ, kK, kV, kG, kBeta, kCuSeqlens, kInitialState };
enum Output : uint8_t { kOut, kFinalState };
// kda_backward's further inputs. Its first outputs are the gradients of kQ to kBeta.
enum BackwardInput : uint8_t { kDOut = kInitialState + 1, kDFinalState };
inline constexpr int kDInitialState = kBeta + 1;

inline constexpr int kMaxKeyDim = 256;
inline constexpr int kChunk = 16;

// Numbers the chunks of all sequences.
KS_HOST_DEVICE inline attention::QueryTiling Chunks() { return {kChunk, 1}; }

KS_HOST_DEVICE inline int64_t FirstChunk(const attention::Params& base,
                                         const attention::Sequence& sequence) {
  return base.packed_q() ? sequence.q_start / kChunk + sequence.index
                         : sequence.index * CeilDiv(base.q_tokens, kChunk);
}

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
  Params BindInputs(const LaunchArgs& args) const;
  // With the forward pass's outputs too.
  Params Bind(const LaunchArgs& args) const;

 private:
  Params params_;
  attention::SharedInputs shared_;
};

}  // namespace kernelserve::kda
