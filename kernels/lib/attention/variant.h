// A variant is an operator that gives every (query, key) pair a score as attention does, but has
// another function of the scores, another mask, or gradients for results. An operator describes
// itself as a Variant, and the main loops in tile_loop/ and in lib/sm90/attention/ run it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "kernels/lib/attention/check.h"
#include "kernels/lib/attention/schema.h"
#include "kernels/lib/attention/statistics.h"

namespace kernelserve::attention {

enum class Activation : uint8_t { kSilu, kGeluTanh };

// In a backward operator that takes a mask, this output follows dq, dk and dv.
inline constexpr int kDMask = 3;

struct VariantParams {
  Params base;  // Its `out` is not used. Its `lse` is written, unless null.

  // Heads below this take a softmax of the scores. The others take gain·activation(score).
  int64_t softmax_heads = 0;
  Activation activation = Activation::kSilu;
  float gain = 1;
  bool mxfp8 = false;  // Every operand is rounded to MXFP8.
  bool backward = false;
  bool mask_gradient = false;  // The output kDMask is asked for.

  bool hstu_mask = false;  // hstu_attn's mask says which keys are seen, in place of the windows.
  int64_t contextual_len = 0;
  int64_t max_attn_len = kUnbounded;
  IndexArray num_targets;

  const void* d_out = nullptr;
  // The forward pass's outputs, if the call has them. The statistics then come from those, and
  // only those whose lse has lost its sum are computed again.
  const void* given_out = nullptr;
  const float* given_lse = nullptr;
  RowStatistics* statistics = nullptr;  // The tile loop's, laid out like attention's lse.
};

// One problem of a variant. The constructor fills in what it finds under the usual names of inputs,
// and the operator then sets the rest of `params`.
class Variant {
 public:
  // `defaults` are for AsAttention.
  explicit Variant(const Problem& problem, const Attrs& defaults = {});

  const Problem& as_attention() const { return as_attention_; }
  // Whether the forward pass's out and lse are inputs.
  bool has_given_out() const { return out_ >= 0; }

  // `params` with the pointers of one launch.
  VariantParams Bind(const LaunchArgs& args) const;
  LaunchArgs AttentionArgs(const LaunchArgs& args) const { return shared_.Reorder(args); }
  Results ResultsOf(const LaunchArgs& args) const;

  VariantParams params;

 private:
  Problem as_attention_;
  SharedInputs shared_;
  int out_, lse_, d_out_, num_targets_;  // The inputs of these names, or -1.
};

struct VariantOp {
  using PlanVariant = Result<Plan> (*)(const Variant&, const DeviceInfo&, const PlanOptions&);

  std::string name;
  bool backward;
  Variant (*make)(const Problem&);
  bool on_hopper;  // Whether the main loops in lib/sm90/attention/ have its arithmetic.

  // The Kernel::plan that runs this operator on one of the main loops.
  decltype(Kernel::plan) On(PlanVariant plan) const;
};

// Registers the operator and OP.cpu. A GPU back end adds its kernels for Variants() as it loads.
bool RegisterVariant(OpDef op, Variant (*make)(const Problem&), bool on_hopper = true);
std::vector<VariantOp>& Variants();

// q, k and v, dense or packed. Without `separate_keys`, cu_seqlens_q packs all three.
std::vector<InputDef> PackedInputs(bool separate_keys);

// `attrs`, followed by attention's own attributes of these names.
std::vector<AttrDef> WithAttentionAttrs(std::vector<AttrDef> attrs,
                                        std::initializer_list<std::string_view> names);

// The operator that takes the inputs of `forward` and d_out, and gives dq, dk and dv.
OpDef BackwardOf(OpDef forward);

// The outputs of a forward or a backward pass, whose forward pass has the FLOPs of `as_attention`.
// It checks the inputs out, lse and d_out, where the operator has them.
Result<Inferred> InferVariant(const Problem& problem, const Problem& as_attention);

// The same, for an operator that has nothing more to check than attention has.
Result<Inferred> InferAsAttention(const Problem& problem);

// Passes for an input that the operator does not have.
Status ExpectLike(const Problem& problem, std::string_view input, const TensorSpec& like,
                  std::string_view meaning);

}  // namespace kernelserve::attention
