// Pieces for references and cases.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/harness/host_call.h"

namespace kernelserve {

// Lets one piece of float64 code be both the exact and the plain computation.
class Rounding {
 public:
  explicit Rounding(const ReferenceRequest& request)
      : plain_(request.arithmetic == Arithmetic::kPlain), dtype_(request.problem.input(0).dtype) {}

  // After a step that stays in f32, such as one addition of a sum.
  double F32(double value) const { return plain_ ? static_cast<float>(value) : value; }
  // After a step whose result is a tensor of the first input's dtype.
  double Stored(double value) const { return plain_ ? RoundTo(dtype_, value) : value; }

 private:
  bool plain_;
  DType dtype_;
};

inline const TensorSpec& ResultSpec(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const int output = problem.op->OutputIndex(request.result);
  return output >= 0 ? problem.output(output)
                     : problem.input(problem.op->InputIndex(request.result));
}

// The requested rows, from each element's value as a function of its flat index.
inline std::vector<double> ComputeElements(const ReferenceRequest& request,
                                           const std::function<double(int64_t index)>& element) {
  const int64_t length = RowLength(ResultSpec(request));
  std::vector<double> values(request.rows.size() * length);
  ParallelRanges(std::ssize(values), 1 << 12, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      values[i] = element(request.rows[i / length] * length + i % length);
    }
  });
  return values;
}

// The requested rows, each `width` wide and filled by compute(row, out), in parallel.
inline std::vector<double> ComputeRows(
    const ReferenceRequest& request, int64_t width,
    const std::function<void(int64_t, std::span<double>)>& compute) {
  std::vector<double> values(request.rows.size() * width);
  ParallelFor(std::ssize(request.rows), [&](int64_t i, int /*worker*/) {
    compute(request.rows[i], std::span(values).subspan(i * width, width));
  });
  return values;
}

// "3x5" and "bf16_3x5", for a case's name.
inline std::string ShapeName(const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += StrCat(sizes.empty() ? "" : "x", size);
  return sizes.empty() ? "scalar" : sizes;
}
inline std::string SpecName(const TensorSpec& spec) {
  return StrCat(spec.dtype, "_", ShapeName(spec.shape));
}

// Appends a case that is named after its first input, and returns it for adjustments.
inline Case& AddCase(std::vector<Case>& cases, std::string_view name, std::vector<CaseInput> inputs,
                     Attrs attrs = {}) {
  Case& added = cases.emplace_back();
  added.name = std::string(name) + "_" + SpecName(inputs[0].spec);
  added.inputs = std::move(inputs);
  added.attrs = std::move(attrs);
  return added;
}

// The input of that name, which the case must have.
inline CaseInput& InputOf(Case& test, std::string_view name) {
  return *std::ranges::find(test.inputs, name, &CaseInput::name);
}

}  // namespace kernelserve
