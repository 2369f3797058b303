// Attention straight from its definition. It reads the problem by name, and uses nothing from
// op.h or sequence.h, so that a mistake there cannot hide in both.
#include "kernels/ops/attention/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "kernels/backends/cpu/parallel.h"

namespace kernelserve::attention {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Query {
  int64_t sequence = 0;
  int64_t position = 0;  // Inside the sequence.
  int64_t head = 0;
  int64_t result = 0;  // Where its values go in the reply.
};

// The call's inputs, addressed by meaning.
class Call {
 public:
  explicit Call(const ReferenceRequest& request)
      : request_(request), heads_first_(request.problem.GetString("layout") == "bhsd") {}

  bool Has(std::string_view input) const { return request_.problem.has_input(Index(input)); }
  const TensorSpec& Spec(std::string_view input) const {
    return request_.problem.input(Index(input));
  }
  int64_t Heads(std::string_view input) const {
    return Spec(input).dim(heads_first_ || Packed(input) ? 1 : 2);
  }
  int64_t Tokens(std::string_view input) const {
    if (Packed(input)) return Spec(input).dim(0);
    return Spec(input).dim(heads_first_ ? 2 : 1);
  }

  int64_t Queries(int64_t sequence) const {
    if (!Packed("q")) return Tokens("q");
    return Int("cu_seqlens_q", sequence + 1) - Int("cu_seqlens_q", sequence);
  }

  int64_t Keys(int64_t sequence) const {
    if (Has("kv_lens")) return Int("kv_lens", sequence);
    if (!Packed("k")) return Tokens("k");
    return Int("cu_seqlens_k", Source(sequence) + 1) - Int("cu_seqlens_k", Source(sequence));
  }

  // The query behind a row of `out`.
  Query OfOutRow(int64_t row) const {
    const int64_t heads = Heads("q");
    const int64_t tokens = Tokens("q");
    if (Packed("q")) return OfPackedToken(row / heads, row % heads);
    if (heads_first_) return {row / tokens / heads, row % tokens, row / tokens % heads};
    return {row / heads / tokens, row / heads % tokens, row % heads};
  }

  Query OfLseElement(int64_t row, int64_t token) const {
    if (Packed("q")) return OfPackedToken(token, row);
    return {row / Heads("q"), token, row % Heads("q")};
  }

  std::vector<float> QueryVector(const Query& query) const {
    const int64_t start = Packed("q") ? Int("cu_seqlens_q", query.sequence) : 0;
    return Vector("q", query.sequence, start + query.position, query.head);
  }

  // `input` is "k" or "v".
  std::vector<float> KeyVector(std::string_view input, int64_t sequence, int64_t key,
                               int64_t head) const {
    const int64_t source = Source(sequence);
    if (Packed(input)) return Vector(input, 0, Int("cu_seqlens_k", source) + key, head);
    if (!Has("block_table")) return Vector(input, source, key, head);
    const int64_t page_size = Tokens(input);
    const int64_t page = Int("block_table", source * Spec("block_table").dim(1) + key / page_size);
    return Vector(input, page, key % page_size, head);
  }

  // The mask's elements for one query.
  std::vector<double> MaskRow(const Query& query, int64_t keys) const {
    Shape shape = Spec("mask").shape;
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    const std::array<int64_t, 3> at = {query.sequence, query.head, query.position};
    int64_t row = 0;
    for (int axis = 0; axis < 3; ++axis) row = row * shape[axis] + at.at(axis) % shape[axis];
    const int mask = Index("mask");
    std::vector<double> values(keys);
    for (int64_t j = 0; j < keys; ++j)
      values[j] = request_.Load(mask, row * shape[3] + j % shape[3]);
    return values;
  }

 private:
  int Index(std::string_view input) const { return request_.problem.op->InputIndex(input); }
  bool Packed(std::string_view input) const { return Spec(input).rank() == 3; }
  int64_t Int(std::string_view input, int64_t i) const {
    return static_cast<int64_t>(request_.Load(Index(input), i));
  }
  int64_t Source(int64_t sequence) const {
    return Has("kv_index") ? Int("kv_index", sequence) : sequence;
  }

  Query OfPackedToken(int64_t token, int64_t head) const {
    const int offsets = Index("cu_seqlens_q");
    int64_t sequence = 0;
    while (request_.Load(offsets, sequence + 1) <= static_cast<double>(token)) ++sequence;
    return {sequence, token - Int("cu_seqlens_q", sequence), head};
  }

  std::vector<float> Vector(std::string_view input, int64_t outer, int64_t token,
                            int64_t head) const {
    int64_t row = token * Heads(input) + head;
    if (!Packed(input)) {
      if (heads_first_) row = head * Tokens(input) + token;
      row += outer * Heads(input) * Tokens(input);
    }
    const TensorSpec& spec = Spec(input);
    std::vector<float> values(spec.dim(-1));
    ToFloats(request_.inputs[Index(input)], spec.dtype, row * spec.dim(-1), spec.dim(-1),
             values.data());
    return values;
  }

  const ReferenceRequest& request_;
  bool heads_first_;
};

// One KV head of one sequence, and the queries that attend to it. `Real` is the type of sums.
template <typename Real>
class Head {
 public:
  Head(const ReferenceRequest& request, int64_t sequence, int64_t kv_head)
      : problem_(request.problem), call_(request), keys_(call_.Keys(sequence)) {
    columns_.resize(call_.Spec("k").dim(-1), std::vector<float>(keys_));
    for (int64_t j = 0; j < keys_; ++j) {
      const std::vector<float> key = call_.KeyVector("k", sequence, j, kv_head);
      for (size_t c = 0; c < key.size(); ++c) columns_[c][j] = key[c];
      if (request.result == "out") values_.push_back(call_.KeyVector("v", sequence, j, kv_head));
    }
  }

  void WriteLse(const Query& query, double* lse) const {
    const Weights weights = WeightsOf(query);
    *lse = weights.sum == 0 ? -kInfinity : weights.max + std::log(weights.sum);
  }

  void WriteOut(const Query& query, double* out) const {
    const Weights weights = WeightsOf(query);
    std::vector<Real> sums(call_.Spec("v").dim(-1));
    for (size_t j = 0; j < weights.of_key.size() && weights.sum != 0; ++j) {
      const Real probability = Round(weights.of_key[j] / weights.sum);
      const std::vector<float>& value = values_[weights.first + j];
      for (size_t c = 0; c < sums.size(); ++c) sums[c] += probability * value[c];
    }
    std::ranges::transform(sums, out, [this](Real sum) { return Round(sum); });
  }

 private:
  // exp(score - max) of the keys from `first` on that the window shows.
  struct Weights {
    int64_t first = 0;
    std::vector<Real> of_key;
    Real max = -std::numeric_limits<Real>::infinity();
    Real sum = 0;
  };

  Real Round(Real value) const {
    if constexpr (std::is_same_v<Real, double>) return value;
    return static_cast<Real>(RoundTo(problem_.input(0).dtype, value));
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
    const std::vector<float> q = call_.QueryVector(query);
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

  Weights WeightsOf(const Query& query) const {
    const auto [first, end] = Window(query);
    Weights weights = {.first = first, .of_key = Scores(query, first, end)};
    if (call_.Has("mask")) {
      const std::vector<double> mask = call_.MaskRow(query, keys_);
      const bool additive = IsFloat(call_.Spec("mask").dtype);
      for (int64_t j = first; j < end; ++j) {
        Real& score = weights.of_key[j - first];
        if (additive) score += static_cast<Real>(mask[j]);
        if (!additive && mask[j] == 0) score = -std::numeric_limits<Real>::infinity();
      }
    }
    for (const Real score : weights.of_key) weights.max = std::fmax(weights.max, score);
    if (weights.max == -kInfinity) weights.max = 0;
    for (Real& score : weights.of_key) {
      score = std::exp(score - weights.max);
      weights.sum += score;
    }
    return weights;
  }

  const Problem& problem_;
  Call call_;
  int64_t keys_;
  std::vector<std::vector<float>> columns_;  // The keys, transposed.
  std::vector<std::vector<float>> values_;
};

template <typename Real>
std::vector<double> Compute(const ReferenceRequest& request) {
  const Call call(request);
  const bool lse = request.result == "lse";
  const int64_t width = lse ? call.Tokens("q") : call.Spec("v").dim(-1);
  std::vector<double> results(request.rows.size() * width);

  std::map<std::pair<int64_t, int64_t>, std::vector<Query>> by_head;
  const auto add = [&](Query query, int64_t result) {
    query.result = result;
    by_head[{query.sequence, query.head / (call.Heads("q") / call.Heads("k"))}].push_back(query);
  };
  for (int64_t i = 0; i < std::ssize(request.rows); ++i) {
    if (!lse) add(call.OfOutRow(request.rows[i]), i * width);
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
