// The operators that weigh every (query, key) pair as attention does, seen as a list of sweeps
// over those pairs. One main loop for each device runs them all.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/ops/attention/padding.h"
#include "kernels/ops/attention_relatives/as_attention.h"
#include "kernels/ops/attention_relatives/statistics.h"

namespace kernelserve::relatives {

// Every operator here. attention itself comes only with precision="mxfp8".
inline constexpr std::array kOperators = {"attention_backward",       "hstu_attn",
                                          "hstu_attn_backward",       "hstu_cross_attn",
                                          "hstu_cross_attn_backward", "gdpa"};

// ErrorWord::code, after those of attention::Error. The position is the sequence.
inline constexpr uint32_t kBadTargets = 64;

// With s = q·k and dp = d_out·v, a pair has a weight w(s) and a gradient ds(s, dp).
enum class Sweep : uint8_t {
  kStatistics,     // Each query's RowStatistics.
  kOut,            // out = Σ w·v
  kQueryGradient,  // dq = Σ ds·k
  kKeyGradient,    // dk = Σ ds·q
  kValueGradient,  // dv = Σ w·d_out
};

enum class Activation : uint8_t { kSilu, kGeluTanh };

struct Params {
  attention::Params base;  // Its `out` is not used. Its `lse` is written, unless null.

  // Heads below this take a softmax of the scores. The others take gain·activation(score).
  int64_t softmax_heads = 0;
  Activation activation = Activation::kSilu;
  float gain = 1;
  bool mxfp8 = false;  // Every factor is rounded to MXFP8.
  bool backward = false;

  bool hstu_rule = false;  // hstu_attn's rule says which keys are seen, and not the windows.
  int64_t contextual_len = 0;
  int64_t max_attn_len = attention::kUnbounded;
  attention::IndexArray num_targets;

  const void* d_out = nullptr;
  // The forward pass's outputs, if the call has them. The statistics then come from those, and
  // kStatistics replaces only the ones whose lse has lost its sum.
  const void* given_out = nullptr;
  const float* given_lse = nullptr;
  RowStatistics* statistics = nullptr;  // Laid out like attention's lse.
};

// What a kernel has to do for one problem.
class Schedule {
 public:
  explicit Schedule(const Problem& problem);

  const Params& params() const { return params_; }
  const std::vector<Sweep>& sweeps() const { return sweeps_; }
  // Under every head.
  int64_t queries() const { return params_.base.total_queries() * params_.base.q_heads; }
  // The start of the workspace, which holds the statistics.
  int64_t workspace_bytes() const { return layout_.bytes(); }
  // If every sequence is as long as it may be, and a sweep gives `channels` of its result at once.
  Cost WorstCaseCost(int channels) const;

  Params Bind(const LaunchArgs& args) const;
  LaunchArgs AttentionArgs(const LaunchArgs& args) const { return shared_.Reorder(args); }
  void* ResultOf(Sweep sweep, const LaunchArgs& args) const;
  attention::Results ResultsOf(const LaunchArgs& args) const;
  // Whether the forward pass's out and lse are inputs.
  bool has_given_out() const { return out_ >= 0; }

 private:
  static void* Input(const LaunchArgs& args, int index) {
    return index < 0 ? nullptr : args.inputs[index];
  }

  Params params_;
  std::vector<Sweep> sweeps_;
  Cost forward_cost_;
  SharedInputs shared_;
  int out_, lse_, d_out_, num_targets_;  // The inputs of these names, or -1.
  bool lse_is_output_;
  BufferLayout layout_;
};

// On a GPU: reports a bad count of targets. It follows the check of the offsets, so that those are
// reported before the counts that they spoil.
Status LaunchTargetCheck(const Params& p, Stream* stream);

}  // namespace kernelserve::relatives
