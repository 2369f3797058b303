// Reductions, softmax, the norms and the losses, straight from their definitions.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::reduction::reference {

// The first input as [before, along, after]. A set is the elements that share one result: those
// that differ only in `along`, or for batch_norm those that agree in it.
class Sets {
 public:
  explicit Sets(const ReferenceRequest& request)
      : request_(request), by_channel_(request.problem.op->name == "batch_norm") {
    const Problem& problem = request.problem;
    const std::string& op = problem.op->name;
    const Shape& shape = problem.input(0).shape;
    const int64_t rank = std::ssize(shape);
    int64_t first = 0;
    int64_t last = rank - 1;
    if (op == "layer_norm" || op == "rms_norm") {
      first = problem.has_input(1) ? rank - problem.input(1).rank() : last;
      if (problem.has_attr("axis")) first = (problem.GetInt("axis") + rank) % rank;
    } else if (by_channel_ || op == "cross_entropy") {
      first = last = std::min<int64_t>(1, rank - 1);
    } else if (problem.has_attr("axis") && rank > 0) {
      first = last = (problem.GetInt("axis") + rank) % rank;
    }
    for (int64_t axis = 0; axis < rank; ++axis) {
      (axis < first ? before_ : (axis > last ? after_ : along_)) *= shape[axis];
    }
  }

  int64_t count() const { return by_channel_ ? along_ : before_ * after_; }
  int64_t size() const { return by_channel_ ? before_ * after_ : along_; }
  // Of an element, by its flat index.
  int64_t Position(int64_t index) const { return index / after_ % along_; }
  int64_t SetOf(int64_t index) const {
    return by_channel_ ? Position(index) : index / after_ / along_ * after_ + index % after_;
  }

  double Member(int64_t set, int64_t i, int input = 0) const {
    if (by_channel_) std::swap(set, i);
    return request_.Load(input, (set / after_ * along_ + i) * after_ + set % after_);
  }

 private:
  const ReferenceRequest& request_;
  bool by_channel_;
  int64_t before_ = 1;
  int64_t along_ = 1;
  int64_t after_ = 1;
};

class Reference {
 public:
  explicit Reference(const ReferenceRequest& request)
      : request_(request),
        problem_(request.problem),
        op_(problem_.op->name),
        sets_(request),
        r_(request) {}

  std::vector<double> Compute() {
    if (op_ == "mse_loss") return SquaredError();
    if (op_ == "cross_entropy") return CrossEntropy();
    if (op_ == "softmax") {
      return FromSets([&](int64_t set) { return Exponentials(set); },
                      [&](int64_t i, Pair sums) { return Probability(i, sums); });
    }
    if (op_.ends_with("_norm")) return Norm();
    return ComputeElements(request_, [&](int64_t set) {
      if (op_ == "max") return Max(set);
      const double sum = Sum(set, [](double x) { return x; });
      return op_ == "sum" ? sum : sum / static_cast<double>(sets_.size());
    });
  }

 private:
  using Pair = std::pair<double, double>;

  template <typename Term>
  double Sum(int64_t set, const Term& term) const {
    double sum = 0;
    for (int64_t i = 0; i < sets_.size(); ++i)
      sum = r_.F32(sum + r_.F32(term(sets_.Member(set, i))));
    return sum;
  }

  double Max(int64_t set) const {
    double max = -kInf;
    for (int64_t i = 0; i < sets_.size(); ++i) {
      if (std::isnan(sets_.Member(set, i))) return kNaN;
      max = std::max(max, sets_.Member(set, i));
    }
    return max;
  }

  // The maximum, and the sum of exp(x - maximum).
  Pair Exponentials(int64_t set) const {
    const double max = Max(set);
    return {max, Sum(set, [&](double x) { return std::exp(r_.F32(x - max)); })};
  }

  double Probability(int64_t i, Pair sums) const {
    return r_.F32(r_.F32(std::exp(r_.F32(request_.Load(0, i) - sums.first))) / sums.second);
  }

  // A result shaped like x, from two numbers for each set that the requested rows touch.
  std::vector<double> FromSets(const std::function<Pair(int64_t set)>& summary,
                               const std::function<double(int64_t index, Pair)>& element) const {
    const int64_t width = RowLength(problem_.input(0));
    std::map<int64_t, Pair> summaries;
    for (const int64_t row : request_.rows) {
      for (int64_t i = 0; i < width; ++i) summaries.try_emplace(sets_.SetOf(row * width + i));
    }
    std::vector<std::pair<const int64_t, Pair>*> wanted;
    for (auto& entry : summaries) wanted.push_back(&entry);
    ParallelFor(std::ssize(wanted),
                [&](int64_t i, int /*worker*/) { wanted[i]->second = summary(wanted[i]->first); });
    return ComputeElements(request_,
                           [&](int64_t i) { return element(i, summaries.at(sets_.SetOf(i))); });
  }

  double Optional(const char* input, int64_t index, double absent) const {
    const int at = problem_.op->InputIndex(input);
    return at >= 0 && problem_.has_input(at) ? request_.Load(at, index) : absent;
  }

  bool UsesRunning() const {
    if (problem_.has_attr("training")) return !problem_.GetBool("training");
    return op_ == "batch_norm" && problem_.has_input(problem_.op->InputIndex("running_mean"));
  }

  // The mean, and the biased variance.
  Pair Moments(int64_t set) const {
    if (UsesRunning()) return {Optional("running_mean", set, 0), Optional("running_var", set, 0)};
    const auto size = static_cast<double>(sets_.size());
    const double mean = op_ == "rms_norm" ? 0 : r_.F32(Sum(set, [](double x) { return x; }) / size);
    return {mean, r_.F32(Sum(set, [&](double x) { return std::pow(r_.F32(x - mean), 2); }) / size)};
  }

  std::vector<double> Norm() const {
    const std::string& result = request_.result;
    const auto rstd = [&](Pair moments) {
      return r_.F32(1 / r_.F32(std::sqrt(r_.F32(moments.second + problem_.GetFloat("eps")))));
    };
    if (result == "out") {
      return FromSets([&](int64_t set) { return Moments(set); },
                      [&](int64_t i, Pair moments) {
                        const double y =
                            r_.F32(r_.F32(request_.Load(0, i) - moments.first) * rstd(moments));
                        return r_.F32(y * Optional("weight", sets_.Position(i), 1)) +
                               Optional("bias", sets_.Position(i), 0);
                      });
    }
    return ComputeElements(request_, [&](int64_t set) {
      const Pair moments = Moments(set);
      if (!result.starts_with("new_")) return result == "mean" ? moments.first : rstd(moments);
      const double old = Optional(result.substr(4).c_str(), set, 0);
      const auto size = static_cast<double>(sets_.size());
      if (UsesRunning() || size == 0) return old;
      const double own =
          result == "new_running_mean" ? moments.first : moments.second * size / (size - 1);
      const double share = problem_.GetFloat("momentum");
      return r_.F32(r_.F32(1 - share) * old) + r_.F32(share * own);
    });
  }

  std::vector<double> SquaredError() const {
    const std::string& reduction = problem_.GetString("reduction");
    const int64_t count = problem_.input(0).elements();
    const double divisor = reduction == "mean" ? static_cast<double>(count) : 1;
    const auto gap = [&](int64_t i) { return r_.F32(request_.Load(0, i) - request_.Load(1, i)); };
    return ComputeElements(request_, [&](int64_t i) {
      if (request_.result == "grad") return gap(i) * r_.F32(2 / divisor);
      if (reduction == "none") return gap(i) * gap(i);
      double sum = 0;
      for (int64_t j = 0; j < count; ++j) sum = r_.F32(sum + r_.F32(gap(j) * gap(j)));
      return sum / divisor;
    });
  }

  std::vector<double> CrossEntropy() const {
    const std::string& reduction = problem_.GetString("reduction");
    const auto target = [&](int64_t set) { return static_cast<int64_t>(request_.Load(1, set)); };
    const auto ignored = [&](int64_t set) {
      return target(set) == problem_.GetInt("ignore_index");
    };
    double divisor = reduction == "mean" ? 0 : 1;
    for (int64_t set = 0; reduction == "mean" && set < sets_.count(); ++set)
      divisor += ignored(set) ? 0 : 1;
    if (request_.result == "grad") {
      return FromSets([&](int64_t set) { return Exponentials(set); },
                      [&](int64_t i, Pair sums) {
                        if (ignored(sets_.SetOf(i))) return 0.0;
                        const double hit = sets_.Position(i) == target(sets_.SetOf(i)) ? 1 : 0;
                        return r_.F32(Probability(i, sums) - hit) * r_.F32(1 / divisor);
                      });
    }
    const auto loss = [&](int64_t set) {
      if (ignored(set)) return 0.0;
      const auto [max, sum] = Exponentials(set);
      return r_.F32(r_.F32(std::log(sum)) - r_.F32(sets_.Member(set, target(set)) - max));
    };
    if (reduction == "none") return ComputeElements(request_, loss);
    double sum = 0;
    for (int64_t set = 0; set < sets_.count(); ++set) sum = r_.F32(sum + loss(set));
    return {sum / divisor};
  }

  const ReferenceRequest& request_;
  const Problem& problem_;
  const std::string& op_;
  Sets sets_;
  Rounding r_;
};

}  // namespace kernelserve::reduction::reference
