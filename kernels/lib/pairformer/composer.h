// Planning a sublayer as steps and inner calls, which take one slice of its rows after another.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "kernels/lib/inner_call.h"
#include "kernels/lib/pairformer/steps.h"

namespace kernelserve::pairformer {

// A tensor in the workspace.
struct Buffer {
  TensorSpec spec;
  int64_t offset = 0;

  TensorRef in(const LaunchArgs& args) const {
    return {args.workspace_at<void>(offset), spec.dtype};
  }
};

// Adds up a plan's workspace and time. Every buffer must be added before the first call.
class Composer {
 public:
  enum Use : uint8_t { kEachSlice, kOnce };

  Composer(const DeviceInfo& device, int64_t workspace_limit, int64_t slices)
      : device_(device), limit_(workspace_limit), slices_(slices) {}

  Result<Buffer> Add(const TensorSpec& spec, Use use = kEachSlice);
  // Its workspace starts at inner_at().
  Result<InnerCall> Call(std::string_view op, const NamedSpecs& inputs, const Attrs& attrs,
                         Use use = kEachSlice);
  int64_t inner_at() const { return buffers_.bytes(); }
  int64_t slice_bytes() const { return slice_bytes_; }
  Plan Finish(LaunchFn launch) const;

 private:
  const DeviceInfo& device_;
  int64_t limit_;
  int64_t slices_;
  int64_t slice_bytes_ = 0;
  BufferLayout buffers_;
  int64_t inner_bytes_ = 0;
  double seconds_ = 0;
};

// The attributes of a gemm with a weight [out,in].
Attrs LinearAttrs(DType out);

// Slices of one size. The last ends with the rows, so it may do some of them again.
struct Slices {
  int64_t rows = 0;
  int64_t size = 0;

  int64_t count() const { return CeilDiv(rows, size); }
  int64_t First(int64_t slice) const { return std::min(slice * size, rows - size); }
};

// The plan with the largest slices that fit the limit, or with single rows if none do.
Result<Plan> PlanInSlices(int64_t rows, const DeviceInfo& device, const PlanOptions& options,
                          const std::function<Result<Plan>(Composer&, Slices)>& plan);

// Converts weights to the dtype of the products, and stacks those that multiply the same rows.
class PackedWeights {
 public:
  PackedWeights(const Problem& problem, DType dtype) : operands_(problem), dtype_(dtype) {}

  // Stacks inputs of `elements` each, with zeros for -1. Returns the offset in bytes.
  int64_t Stack(std::initializer_list<int> inputs, int64_t elements);
  Packing Finish(StepRunner run) const;

  static void* At(const LaunchArgs& args, int64_t offset) {
    return static_cast<std::byte*>(args.packed) + offset;
  }

 private:
  struct Piece {
    int input;
    int64_t first;
    int64_t elements;
  };

  Operands operands_;
  DType dtype_;
  BufferLayout layout_;
  std::vector<Piece> pieces_;
};

}  // namespace kernelserve::pairformer
