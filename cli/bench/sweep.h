// What a sweep goes through: values of variables, and variants of kernels.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernelserve/client/info.h"

namespace kernelserve::cli {

struct Sweep {
  // Each argument is NAME=VALUE,VALUE,... where FIRST..LAST stands for the doublings between them.
  // Every name must stand in one of `uses`.
  static Result<Sweep> Parse(std::span<const std::string> arguments,
                             std::span<const std::string> uses);

  // The arguments, each like a=f32[N,N] or causal=C, with that point's values for the names.
  std::vector<std::string> Apply(size_t point, std::vector<std::string> arguments) const;

  std::vector<std::string> names;
  // Every combination, with a value for each name. With no names there is one, which is empty.
  std::vector<std::vector<std::string>> points = {{}};
};

enum class Variants : uint8_t { kNamed, kAllKernels, kAllConfigs };

// What to ask the server for, as in "gemm.sm90:CONFIG". `named` is a list with commas, and limits
// the other two. If that is empty, kNamed gives one empty name, which leaves the choice to the
// server.
Result<std::vector<std::string>> ListVariants(const client::OpSchema& op, const std::string& named,
                                              Variants which);

}  // namespace kernelserve::cli
