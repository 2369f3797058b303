// What the cases and references of the Pairformer's backward operators share.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "kernels/lib/pairformer/testing/case_parts.h"

namespace kernelserve::backward {

// The small cases of the operator `forward`.
std::vector<Case> SmallCasesOf(std::string_view forward);

// Makes cases of a forward operator into those of its backward one. d_out is like x or q.
std::vector<Case> WithDOut(std::vector<Case> cases);

// Gives a case the input `dropout`, with some zeros.
void AddDropout(Case& test, const TensorSpec& spec);

// Which rows of x attend to each other, and which row of z holds the bias of two of them.
struct Groups {
  int64_t count = 0;
  int64_t tokens = 0;
  std::function<int64_t(int64_t group, int64_t token)> row;
  std::function<int64_t(int64_t group, int64_t query, int64_t key)> bias;
  int z = 0;
  int pair_norm = 0;
  int q_bias = -1;
  bool unmask_empty = false;
};

std::vector<double> GatedAttentionGradient(const ReferenceRequest& request, const Groups& groups);

}  // namespace kernelserve::backward
