// What the grouped GEMMs have in common: x's rows are sorted by expert, and an input of split sizes
// says how many each expert has.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/core/device.h"
#include "kernels/core/index.h"
#include "kernels/core/op.h"

namespace kernelserve::grouped {

// ErrorWord::code for a size outside [0, rows]. The position is the first such expert, and the
// value its size. It comes before kBadSum, so that a reported sum cannot have wrapped around.
inline constexpr uint32_t kBadSize = 1;
// ErrorWord::code for sizes that add up to more than `rows`. The value is their sum.
inline constexpr uint32_t kBadSum = 2;

// Keeps the sum of sizes that are each at most kMaxElements below 2^63.
inline constexpr int64_t kMaxGroups = int64_t{1} << 18;

// Plain data, which device code can take by value. x is [rows,k], w is [groups,n,k] and the
// output is [rows,n].
struct Params {
  int64_t groups = 0;
  int64_t rows = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t num_sms = 0;        // The most multiprocessors to occupy; 0 for all.
  DType dtype = DType::kF32;  // Of x and w.
  DType out_dtype = DType::kF32;
  DType index_dtype = DType::kI32;

  // Not yet checked. Without `split_sizes`, a single expert has all the rows.
  KS_HOST_DEVICE int64_t SizeOfGroup(const void* split_sizes, int64_t group) const {
    return split_sizes == nullptr ? rows : LoadIndex(split_sizes, index_dtype, group);
  }
};

// The multiprocessors that a GPU kernel may occupy. INVALID_ARGUMENT if num_sms is too many.
Result<int> UsableSms(const Params& params, const DeviceInfo& device);

// Checks num_sms and the shapes of the inputs at these three places. It leaves the dtypes of x, w
// and the output to the caller.
Result<Params> GroupedShapes(const Problem& problem, int x, int w, int split_sizes);
AttrDef NumSmsAttr();
// OpDef::describe_error, for an operator whose first input is x.
std::string DescribeSplitError(const Problem& problem, const ErrorWord& word);

}  // namespace kernelserve::grouped
