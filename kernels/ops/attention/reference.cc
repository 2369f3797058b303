// Attention straight from its definition.
#include "kernels/ops/attention/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/harness/fills.h"
#include "kernels/lib/attention/testing/reference_call.h"

namespace kernelserve::attention {
namespace {

using reference::Call;
using reference::Query;

// Quantises at(begin) to at(end - 1) and back, in blocks that start at the multiples of 32.
template <typename At>
void ThroughMxfp8(int64_t begin, int64_t end, const At& at) {
  while (begin < end) {
    const int64_t stop = std::min(end, begin / 32 * 32 + 32);
    double largest = 0;
    for (int64_t i = begin; i < stop; ++i) {
      largest = std::isnan(at(i)) ? kInf : std::max<double>(largest, std::fabs(at(i)));
    }
    const double scale = std::exp2(std::max(std::ceil(std::log2(largest / 448)), -127.0));
    for (; begin < stop; ++begin) at(begin) = RoundTo(DType::kE4M3, at(begin) / scale) * scale;
  }
}

int64_t ValueSize(const ReferenceRequest& request) { return request.problem.output(0).dim(-1); }

// One KV head of one sequence, and the queries that attend to it. `Real` is the type of sums.
template <typename Real>
class Head {
 public:
  Head(const ReferenceRequest& request, int64_t sequence, int64_t kv_head)
      : request_(request),
        problem_(request.problem),
        call_(request),
        keys_(call_.Keys(sequence)),
        mxfp8_(problem_.has_attr("precision")) {
    columns_.resize(call_.Spec("k").dim(-1), std::vector<float>(keys_));
    for (int64_t j = 0; j < keys_; ++j) {
      const std::vector<float> key = Quantized(call_.KeyVector("k", sequence, j, kv_head));
      for (size_t c = 0; c < key.size(); ++c) columns_[c][j] = key[c];
      if (request.result != "out") continue;
      values_.push_back(call_.Has("v") ? call_.KeyVector("v", sequence, j, kv_head) : key);
    }
    for (int64_t c = 0; mxfp8_ && c < ValueSize(request); ++c) {
      ThroughMxfp8(0, std::ssize(values_), [&](int64_t j) -> float& { return values_[j][c]; });
    }
  }

  void WriteLse(const Query& query, double* lse) const {
    const SoftmaxRow row = SoftmaxOf(query);
    *lse = row.sum == 0 ? -kInf : row.max + std::log(row.sum);
  }

  void WriteOut(const Query& query, double* out) const {
    SoftmaxRow row = SoftmaxOf(query);
    Real share = 1;  // Of the keys, beside the sink. MXFP8 rounds the probabilities without it.
    if (call_.Has("sinks") && row.sum != 0) {
      const double sink = request_.Load(problem_.op->InputIndex("sinks"), query.head);
      const Real total = row.sum + std::exp(static_cast<Real>(sink) - row.max);
      if (mxfp8_) {
        share = row.sum / total;
      } else {
        row.sum = total;
      }
    }
    std::vector<Real>& probabilities = row.exps;
    for (Real& probability : probabilities) probability = Round(probability / row.sum);
    if (mxfp8_) {
      ThroughMxfp8(row.first, row.first + std::ssize(probabilities),
                   [&](int64_t j) -> Real& { return probabilities[j - row.first]; });
    }
    std::vector<Real> sums(ValueSize(request_));
    for (size_t j = 0; j < probabilities.size() && row.sum != 0; ++j) {
      const Real probability = probabilities[j];
      const std::vector<float>& value = values_[row.first + j];
      for (size_t c = 0; c < sums.size(); ++c) sums[c] += probability * value[c];
    }
    std::ranges::transform(sums, out, [&](Real sum) { return Round(sum * share); });
  }

 private:
  // exp(score - max) of the keys from `first` on that the window shows.
  struct SoftmaxRow {
    int64_t first = 0;
    std::vector<Real> exps;
    Real max = -std::numeric_limits<Real>::infinity();
    Real sum = 0;
  };

  Real Round(Real value) const {
    if constexpr (std::is_same_v<Real, double>) return value;
    return static_cast<Real>(RoundTo(problem_.input(0).dtype, value));
  }

  std::vector<float> Quantized(std::vector<float> vector) const {
    if (mxfp8_) ThroughMxfp8(0, std::ssize(vector), [&](int64_t c) -> float& { return vector[c]; });
    return vector;
  }

  // The first key that the query sees, and the one after the last.
  std::pair<int64_t, int64_t> Window(const Query& query) const {
    int64_t diagonal = query.position;
    if (problem_.GetString("causal_align") == "bottom_right") {
      diagonal += keys_ - call_.Queries(query.sequence);
    }
    const bool causal = problem_.GetBool("causal");
    const int64_t left = problem_.GetInt("window_left");
    const int64_t right = problem_.GetInt("window_right");
    const auto hidden = [&](int64_t j) {
      return (causal && j > diagonal) || (left >= 0 && diagonal - j > left) ||
             (right >= 0 && j - diagonal > right);
    };
    int64_t first = 0;
    while (first < keys_ && hidden(first)) ++first;
    int64_t end = first;
    while (end < keys_ && !hidden(end)) ++end;
    return {first, end};
  }

  std::vector<Real> Scores(const Query& query, int64_t first, int64_t end) const {
    const std::vector<float> q = Quantized(call_.QueryVector(query));
    std::vector<Real> scores(end - first);
    for (size_t c = 0; c < q.size(); ++c) {
      const Real factor = q[c];
      const float* column = columns_[c].data() + first;
      for (size_t j = 0; j < scores.size(); ++j) scores[j] += factor * column[j];
    }
    const auto scale = static_cast<Real>(problem_.has_attr("scale")
                                             ? problem_.GetFloat("scale")
                                             : 1 / std::sqrt(std::max<size_t>(q.size(), 1)));
    const auto cap = static_cast<Real>(problem_.GetFloat("softcap"));
    for (Real& score : scores) {
      score = Round(Round(score) * scale);
      if (cap > 0) score = Round(cap * Round(std::tanh(score / cap)));
    }
    return scores;
  }

  SoftmaxRow SoftmaxOf(const Query& query) const {
    const auto [first, end] = Window(query);
    SoftmaxRow row = {.first = first, .exps = Scores(query, first, end)};
    for (const char* input : {"bias", "mask"}) {
      if (!call_.Has(input)) continue;
      const std::vector<double> mask = call_.MaskRow(query, keys_, input);
      const bool additive = IsFloat(call_.Spec(input).dtype);
      for (int64_t j = first; j < end; ++j) {
        Real& score = row.exps[j - first];
        if (additive) score += static_cast<Real>(mask[j]);
        if (!additive && mask[j] == 0) score = -std::numeric_limits<Real>::infinity();
      }
    }
    for (const Real score : row.exps) row.max = std::fmax(row.max, score);
    if (row.max == -kInf) row.max = 0;
    for (Real& score : row.exps) {
      score = std::exp(score - row.max);
      row.sum += score;
    }
    return row;
  }

  const ReferenceRequest& request_;
  const Problem& problem_;
  Call call_;
  int64_t keys_;
  bool mxfp8_;
  std::vector<std::vector<float>> columns_;  // The keys, transposed.
  std::vector<std::vector<float>> values_;
};

template <typename Real>
std::vector<double> Compute(const ReferenceRequest& request) {
  const Call call(request);
  const bool lse = request.result == "lse";
  const int64_t width = lse ? call.Tokens("q") : ValueSize(request);
  std::vector<double> results(request.rows.size() * width, lse ? -kInf : 0);

  std::map<std::pair<int64_t, int64_t>, std::vector<Query>> by_head;
  const auto add = [&](Query query, int64_t result) {
    if (query.sequence == Query::kPadding) return;
    query.result = result;
    by_head[{query.sequence, query.head / (call.Heads("q") / call.Heads("k"))}].push_back(query);
  };
  for (int64_t i = 0; i < std::ssize(request.rows); ++i) {
    if (!lse) add(call.OfRow("q", request.rows[i]), i * width);
    for (int64_t token = 0; lse && token < width; ++token) {
      add(call.OfLseElement(request.rows[i], token), i * width + token);
    }
  }

  const std::vector<typename decltype(by_head)::value_type> heads(by_head.begin(), by_head.end());
  ParallelFor(std::ssize(heads), [&](int64_t task, int /*worker*/) {
    const Head<Real> head(request, heads[task].first.first, heads[task].first.second);
    const std::vector<Query>& queries = heads[task].second;
    ParallelRanges(std::ssize(queries), 16, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        double* result = results.data() + queries[i].result;
        lse ? head.WriteLse(queries[i], result) : head.WriteOut(queries[i], result);
      }
    });
  });
  return results;
}

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  return request.arithmetic == Arithmetic::kExact ? Compute<double>(request)
                                                  : Compute<float>(request);
}

}  // namespace kernelserve::attention
