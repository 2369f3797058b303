// What the references of the reductions share. None of it is used by a kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::reduction {

// The first input as [before, along, after]. A row is the elements that differ only in `along`.
class ReferenceRows {
 public:
  using Pair = std::pair<double, double>;

  // `along` is the axes from `first` to `last`.
  ReferenceRows(const ReferenceRequest& request, int64_t first, int64_t last)
      : request_(request), r_(request) {
    const Shape& shape = request.problem.input(0).shape;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      (axis < first ? before_ : (axis > last ? after_ : along_)) *= shape[axis];
    }
  }

  // Along the attribute `axis`, or along all axes without it.
  static ReferenceRows AlongAxis(const ReferenceRequest& request) {
    const int64_t rank = request.problem.input(0).rank();
    if (!request.problem.has_attr("axis") || rank == 0) return {request, 0, rank - 1};
    const int64_t axis = (request.problem.GetInt("axis") + rank) % rank;
    return {request, axis, axis};
  }

  // For batch_norm, where a row is the elements that agree in axis 1.
  static ReferenceRows Channels(const ReferenceRequest& request) {
    ReferenceRows rows(request, 1, 1);
    rows.channels_ = true;
    return rows;
  }

  int64_t count() const { return channels_ ? along_ : before_ * after_; }
  int64_t length() const { return channels_ ? before_ * after_ : along_; }
  // Of an element, by its flat index.
  int64_t Along(int64_t index) const { return index / after_ % along_; }
  int64_t RowOf(int64_t index) const {
    return channels_ ? Along(index) : index / after_ / along_ * after_ + index % after_;
  }

  double At(int64_t row, int64_t i) const {
    if (channels_) std::swap(row, i);
    return Element((row / after_ * along_ + i) * after_ + row % after_);
  }

  // With a norm's residual added.
  double Element(int64_t index) const {
    const double x = request_.Load(0, index);
    const bool adds = residual_ >= 0 && request_.problem.has_input(residual_);
    return adds ? r_.Stored(x + request_.Load(residual_, index)) : x;
  }

  template <typename Term>
  double Sum(int64_t row, const Term& term) const {
    double sum = 0;
    for (int64_t i = 0; i < length(); ++i) sum = r_.F32(sum + r_.F32(term(At(row, i))));
    return sum;
  }

  double Max(int64_t row) const {
    double max = -kInf;
    for (int64_t i = 0; i < length(); ++i) {
      if (std::isnan(At(row, i))) return kNaN;
      max = std::max(max, At(row, i));
    }
    return max;
  }

  // The maximum, and the sum of exp(x - maximum).
  Pair MaxAndSum(int64_t row) const {
    const double max = Max(row);
    return {max, Sum(row, [&](double x) { return std::exp(r_.F32(x - max)); })};
  }

  double Probability(int64_t index, Pair max_and_sum) const {
    const auto [max, sum] = max_and_sum;
    return r_.F32(r_.F32(std::exp(r_.F32(request_.Load(0, index) - max))) / sum);
  }

  // A result shaped like x, from two statistics of each row that the request touches.
  std::vector<double> Map(const std::function<Pair(int64_t row)>& statistics,
                          const std::function<double(int64_t index, Pair)>& element) const {
    const int64_t width = RowLength(request_.problem.input(0));
    std::map<int64_t, Pair> of_rows;
    for (const int64_t row : request_.rows) {
      for (int64_t i = 0; i < width; ++i) of_rows.try_emplace(RowOf(row * width + i));
    }
    std::vector<std::pair<const int64_t, Pair>*> wanted;
    for (auto& entry : of_rows) wanted.push_back(&entry);
    ParallelFor(std::ssize(wanted), [&](int64_t i, int /*worker*/) {
      wanted[i]->second = statistics(wanted[i]->first);
    });
    return ComputeElements(request_, [&](int64_t i) { return element(i, of_rows.at(RowOf(i))); });
  }

 private:
  const ReferenceRequest& request_;
  Rounding r_;
  int residual_ = request_.problem.op->InputIndex("residual");
  bool channels_ = false;
  int64_t before_ = 1;
  int64_t along_ = 1;
  int64_t after_ = 1;
};

}  // namespace kernelserve::reduction
