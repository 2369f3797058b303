// What a stored model takes and gives, for tools that build their requests from a description.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/core/op.h"

namespace kernelserve::models {

struct ModelSignature {
  // The model as if it were an operator: its name, and the names of its inputs and outputs.
  OpDef schema;
  // In the schema's order. A size of -1 stands for any, and a shape that is not known is [-1].
  std::vector<TensorSpec> inputs = {};
  std::vector<TensorSpec> outputs = {};
};

using ModelSignatures = std::map<std::string, ModelSignature, std::less<>>;

}  // namespace kernelserve::models
