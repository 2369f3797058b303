// attention's inputs, attributes and shape rules, which other operators on sequences borrow.
#pragma once

#include <string>
#include <vector>

#include "kernels/core/op.h"
#include "kernels/lib/attention/params.h"

namespace kernelserve::attention {

// Plain attention, with its inputs in the order of `Input`.
const OpDef& Schema();

// The attention call on the inputs and attributes that `problem` shares with it by name, checked
// and with both outputs. `defaults` replace attention's own. An operator without cu_seqlens_k packs
// its keys as it does its queries.
Result<Problem> AsAttention(const Problem& problem, const Attrs& defaults = {});

// Bind for such an operator. It leaves the outputs alone.
class SharedInputs {
 public:
  explicit SharedInputs(const OpDef& op);
  Params Bind(const Params& params, const LaunchArgs& args) const {
    return attention::Bind(params, Reorder(args));
  }
  // The launch with its inputs in attention's order, and no outputs.
  LaunchArgs Reorder(const LaunchArgs& args) const;

 private:
  std::vector<int> sources_;  // For each input of attention: the operator's own, or -1.
};

// These pass for an attribute that is absent.
Status ExpectFinite(const Problem& problem, std::initializer_list<const char*> attrs);
Status ExpectAtLeast(const Problem& problem, std::initializer_list<const char*> attrs, int least);

// OpDef::describe_error, for the codes of attention::Error.
std::string DescribeSequenceError(const Problem& problem, const ErrorWord& word);

}  // namespace kernelserve::attention
