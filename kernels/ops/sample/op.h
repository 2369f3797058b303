// sample: one token from each row of logits, as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/core/op.h"

namespace kernelserve::sample {

enum Input : uint8_t { kLogits, kSeed, kOffset, kTemperature, kTopK, kTopP, kInputs };

// ErrorWord::code is the input at fault, plus 1. The position is the row. The value is a setting's
// bits, or else a token, or this for a row that is all -inf.
inline constexpr int64_t kNoToken = -1;

// An input after the logits, or what stands in for it.
struct Setting {
  bool given = false;
  int words = 1;       // Of 32 bits, in each element.
  int stride = 0;      // In words, from one row to the next.
  int64_t absent = 0;  // An integer, or the bits of an f32.
};

struct Params {
  int64_t rows = 0;
  int64_t length = 0;
  DType dtype = DType::kF32;
  DType out_dtype = DType::kI64;
  Setting settings[kInputs];  // NOLINT(modernize-avoid-c-arrays): also device code.
  // False when the attributes alone show that no row does.
  bool may_draw = true;
  bool may_filter = true;
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::sample
