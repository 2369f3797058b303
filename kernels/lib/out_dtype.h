#pragma once

#include "kernels/core/op.h"

namespace kernelserve {

// The attribute that chooses a floating dtype for the result.
inline AttrDef OutDTypeAttr(const char* doc = "The dtype of out; by default that of the inputs.") {
  return {"out_dtype", AttrType::kDType, std::nullopt, doc, {"f32", "f16", "bf16"}};
}

}  // namespace kernelserve
