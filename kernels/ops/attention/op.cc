#include "kernels/ops/attention/op.h"

#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::attention {
namespace {

Status CheckValues(const Problem& problem) {
  if (!problem.has_attr("value_dim")) {
    if (problem.has_input(kV)) return {};
    return InvalidArgument("input 'v' is missing; expected it, or the attribute 'value_dim'");
  }
  if (problem.has_input(kV) || WantsMxfp8(problem)) {
    return InvalidArgument("attribute 'value_dim' goes with neither input 'v' nor a precision");
  }
  const TensorSpec& k = problem.input(kK);
  const int64_t size = problem.GetInt("value_dim");
  if (k.rank() > 0 && size >= 0 && size <= k.dim(-1)) return {};
  return InvalidArgument("attribute 'value_dim' is ", size,
                         "; expected 0 to the head size of 'k', which is ", k);
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(CheckValues(problem));
  if (problem.has_input(kBias) && WantsMxfp8(problem)) {
    return InvalidArgument("input 'bias' does not go with a precision; add it into 'mask'");
  }
  KS_ASSIGN_OR_RETURN(Inferred inferred, Schema().infer(problem));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kSinks, {inferred.outputs[kLse].dim(-2)}, "[Hq]"));
  return inferred;
}

bool HasDenseBatch(const Problem& problem) {
  return !problem.has_input(kCuSeqlensQ) && !problem.has_input(kCuSeqlensK);
}

// Keys that are found through an index belong to all sequences.
RowUse UseOfRows(const Problem& problem, int input) {
  if (input == kMask || input == kBias) return BroadcastUse(problem, input);
  const bool is_indexed = problem.has_input(kKvIndex);
  if (input == kK || input == kV) {
    return is_indexed || problem.has_input(kBlockTable) ? RowUse::kWhole : RowUse::kRows;
  }
  return input == kBlockTable && is_indexed ? RowUse::kWhole : RowUse::kRows;
}

OpDef Attention() {
  OpDef op = Schema();
  op.doc = "softmax(scale * q * k^T) * v with grouped heads, over dense, packed or paged keys.";
  op.attrs.push_back({"precision",
                      AttrType::kString,
                      std::nullopt,
                      "mxfp8 rounds q, k, v and the probabilities to MXFP8 before each product.",
                      {"mxfp8"}});
  op.inputs[kV].optional = op.inputs[kV].usual = true;
  op.inputs.push_back({"sinks", FloatDTypes(),
                       "[Hq]: for each head, a logit that joins the softmax and has no value.",
                       true});
  op.inputs.push_back({"bias", FloatDTypes(),
                       "Broadcasts to [G,Hq,Sq,Sk], where G divides B and sequence i reads entry "
                       "i/(B/G). Added to the scores, before the mask.",
                       true});
  op.attrs.push_back(
      {"value_dim", AttrType::kInt, std::nullopt,
       "In place of v: the values are this many of each key's first, as in a latent cache."});
  op.infer = Infer;
  op.checks_only_indices = true;
  op.rows = {{"q", "k", "v", "mask", "kv_lens", "block_table", "kv_index", "bias"},
             HasDenseBatch,
             "sequences that are not packed",
             UseOfRows};
  return op;
}

const bool kRegistered = RegisterOp(Attention());

bool IsWholeRows(const TensorSpec& spec, const Shape& strides) {
  constexpr int64_t kMostElements = int64_t{1} << 31;  // Kernels count rows in 32 bits.
  const int64_t row = spec.dim(-1);
  if (spec.elements() == 0 || (row > 1 && strides.back() != 1)) return false;
  int64_t span = row;
  for (int axis = 0; axis + 1 < spec.rank(); ++axis) {
    const int64_t steps = spec.dim(axis) - 1;
    if (steps == 0) continue;
    const int64_t stride = strides[axis];
    if (stride == 0 || stride % row != 0 || stride > kMostElements / steps) return false;
    span += stride * steps;
  }
  return span < kMostElements;
}

}  // namespace

bool ViewsAreWholeRows(const Problem& problem) {
  return std::ranges::all_of(problem.strides, [&](const auto& view) {
    return view.first <= kV && IsWholeRows(problem.input(view.first), view.second);
  });
}

bool ViewsShareRows(const Problem& problem) {
  if (!ViewsAreWholeRows(problem)) return false;
  const Params p = ParamsOf(problem);
  const auto is_shared = [&](int64_t Strides::* axis) {
    return p.k_strides.*axis * p.value_dim == p.v_strides.*axis * p.head_dim;
  };
  return is_shared(&Strides::outer) && is_shared(&Strides::token) && is_shared(&Strides::head);
}

Status DeclineOptions(const Problem& problem) {
  if (problem.has_input(kBias)) return Decline("it takes no bias");
  return DeclineOptionsButBias(problem);
}

Status DeclineOptionsButBias(const Problem& problem) {
  if (WantsMxfp8(problem)) return Decline("it does not round to MXFP8");
  if (problem.has_input(kSinks)) return Decline("it takes no sinks");
  return problem.has_input(kV) ? Status() : Decline("it needs v apart from k");
}

Variant Mxfp8Variant(const Problem& problem) {
  Variant variant(problem);
  variant.params.softmax_heads = variant.params.base.q_heads;
  variant.params.mxfp8 = true;
  return variant;
}

}  // namespace kernelserve::attention
