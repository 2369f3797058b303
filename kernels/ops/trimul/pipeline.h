// The operator as a sequence of steps, in as little memory as it is given.
//
// A slice is a square of output pairs (i, j) in some batches. It needs the left projections of
// its rows and the right ones of its columns, kept channel-major so that each channel's sums are
// one matrix product. Normalised inputs and gates exist for only a chunk of pairs at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/ops/trimul/op.h"
#include "kernels/ops/trimul/steps.h"

namespace kernelserve::trimul {

class Pipeline {
 public:
  // Takes the largest slices that fit. Smaller ones repeat the right projections more often.
  static Result<Pipeline> Make(const Problem& problem, int64_t workspace_limit, int64_t max_chunk);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  // The problem's cost, with what slicing repeats and the intermediates' traffic.
  Cost cost() const { return cost_; }
  // About how many steps Run takes.
  double step_count() const { return step_count_; }

  Status Run(const LaunchArgs& args, Steps& steps) const;

 private:
  class Pass;

  void ChooseSlices(int64_t budget);
  void LayOut();
  void Estimate(const Cost& least);
  int64_t gate_width() const { return p_.gate_after ? std::max(p_.d, p_.h) : p_.h; }
  int64_t BytesPerChunkPair() const;
  double SliceBytes(int64_t side) const;  // For one batch.

  Params p_;
  std::vector<DType> dtypes_;  // Of each input; f32 where absent.
  int64_t batches_ = 1;        // Of a slice.
  int64_t side_ = 1;
  int64_t chunk_ = 1;
  struct {
    int64_t left, right, sums, z, gate, masks, pairs;
  } offsets_ = {};
  int64_t workspace_bytes_ = 0;
  Cost cost_;
  double step_count_ = 0;
};

}  // namespace kernelserve::trimul
