#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "kernels/harness/suite.h"
#include "kernels/ops/trimul/op.h"

namespace kernelserve::trimul {

// A case in short. By default it has the GPU MODE task's form and weights: norms of N(0,1),
// matrices of N(0,1) over the root of their rows, and no linear biases.
struct Recipe {
  std::string name;  // The sizes and the options are appended.
  int64_t n = 0;
  int64_t d = 128;
  int64_t h = 128;
  std::optional<int64_t> batch = 1;  // Without one, x has rank 3.
  DType dtype = DType::kF32;
  std::optional<DType> mask = std::nullopt;  // Each pair 0 or 1, at random.
  bool incoming = false;
  bool gate_after = false;
  bool biases = false;
  bool residual = false;
  bool exact = false;
  DType weight_dtype = DType::kF32;
  double projection_scale = 1;  // Multiplies left_proj and right_proj.
  std::map<Input, Fill> fills = {};
  Attrs attrs = {};
  Tier tier = Tier::kSmall;
};

Case MakeCase(const Recipe& recipe);

}  // namespace kernelserve::trimul
