#include "kernels/ops/attention/op.h"

#include "kernels/core/registry.h"

namespace kernelserve::attention {
namespace {

OpDef Attention() {
  OpDef op = Schema();
  op.doc = "softmax(scale * q * k^T) * v with grouped heads, over dense, packed or paged keys.";
  op.attrs.push_back({"precision",
                      AttrType::kString,
                      std::nullopt,
                      "mxfp8 rounds q, k, v and the probabilities to MXFP8 before each product.",
                      {"mxfp8"}});
  op.checks_only_indices = true;
  return op;
}

const bool kRegistered = RegisterOp(Attention());

}  // namespace

Variant Mxfp8Variant(const Problem& problem) {
  Variant variant(problem);
  variant.params.softmax_heads = variant.params.base.q_heads;
  variant.params.mxfp8 = true;
  return variant;
}

}  // namespace kernelserve::attention
