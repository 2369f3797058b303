// Lets an operator with attention's q, k, v and sequences borrow its shape rules and its Params.
#pragma once

#include <string>
#include <vector>

#include "kernels/ops/attention/op.h"

namespace kernelserve::relatives {

// The attention call on the inputs and attributes that `problem` shares with it by name, checked
// and with both outputs. An operator without cu_seqlens_k packs its keys as it does its queries.
Result<Problem> AsAttention(const Problem& problem);

// attention::Bind for such an operator. It leaves the outputs alone.
class SharedInputs {
 public:
  explicit SharedInputs(const OpDef& op);
  attention::Params Bind(const attention::Params& params, const LaunchArgs& args) const {
    return attention::Bind(params, Reorder(args));
  }
  // The launch with its inputs in attention's order, and no outputs.
  LaunchArgs Reorder(const LaunchArgs& args) const;

 private:
  std::vector<int> sources_;  // For each input of attention: the operator's own, or -1.
};

// OpDef::describe_error, for the codes of attention::Error.
std::string DescribeSequenceError(const Problem& problem, const ErrorWord& word);

}  // namespace kernelserve::relatives
