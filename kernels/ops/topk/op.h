// topk and topk_softmax: each row's k largest values, as their kernels see them.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/core/op.h"

namespace kernelserve::topk {

inline constexpr std::array kOperators = {"topk", "topk_softmax"};

// What comes with each index.
enum class Value : uint8_t { kElement, kSoftmaxOfChosen, kSoftmaxOfRow };

struct Params {
  int64_t rows = 0;
  int64_t length = 0;
  int64_t k = 0;
  Value value = Value::kElement;
  DType dtype = DType::kF32;
  DType value_dtype = DType::kF32;
  DType index_dtype = DType::kI32;
  int value_output = 0;
  int index_output = 1;
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::topk
