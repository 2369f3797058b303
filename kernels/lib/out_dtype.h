#pragma once

#include "kernels/core/op.h"

namespace kernelserve {

// The attribute that chooses a floating dtype for the result.
inline AttrDef OutDTypeAttr() {
  return {"out_dtype",
          AttrType::kDType,
          std::nullopt,
          "The dtype of out; by default that of the inputs.",
          {"f32", "f16", "bf16"}};
}

}  // namespace kernelserve
