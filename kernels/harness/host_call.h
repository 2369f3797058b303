// A call of an operator with its inputs on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve {

// Owns its elements, which start uninitialised.
class HostTensor {
 public:
  explicit HostTensor(TensorSpec spec);

  const TensorSpec& spec() const { return spec_; }
  std::byte* data() const { return data_.get(); }

 private:
  TensorSpec spec_;
  std::unique_ptr<std::byte[]> data_;  // NOLINT(modernize-avoid-c-arrays): a vector would zero it.
};

using HostTensors = std::map<std::string, HostTensor, std::less<>>;
using NamedViews = std::map<std::string, TensorView, std::less<>>;

NamedViews ViewsOf(const HostTensors& tensors);

// The case's inputs, the same on every run. Their specs must be valid.
HostTensors MakeInputs(const Case& test);
Result<Problem> MakeProblem(const OpDef& op, const Case& test);

// Borrows the inputs.
struct HostCall {
  Problem problem;
  std::vector<const void*> inputs;  // In schema order.
};

// `inputs` are those that the problem was made from.
HostCall BindInputs(Problem problem, const NamedViews& inputs);
// Validates a call of an operator of the global registry.
Result<HostCall> MakeCall(std::string_view op, const NamedViews& inputs, const Attrs& attrs = {},
                          std::span<const std::string> wanted_outputs = {});

// Something that a call writes: an output, or an input that it changes in place.
struct ResultDef {
  std::string name;
  TensorSpec spec;
  bool in_place = false;
  int index = 0;  // Among the outputs, or among the inputs.
};

std::vector<ResultDef> ResultsOf(const Problem& problem);

// A row is a run along the last axis; a scalar is one row of one element.
inline int64_t RowLength(const TensorSpec& spec) { return spec.rank() == 0 ? 1 : spec.dim(-1); }

// "out[2,0,5]", for a flat index.
std::string ElementName(const ResultDef& result, int64_t index);

}  // namespace kernelserve
