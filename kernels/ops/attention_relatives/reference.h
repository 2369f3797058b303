// These operators straight from their definitions, one query at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/attention/reference_call.h"

namespace kernelserve::relatives::reference {

using attention::reference::Call;
using attention::reference::Query;
using Vector = std::vector<float>;

// One query sequence against one KV head.
class Head {
 public:
  // What a key gets from one query: its weight, and the gradient of their product.
  struct Pair {
    int64_t key = 0;
    double weight = 0;
    double gradient = 0;
    double cap_slope = 1;
  };

  Head(const ReferenceRequest& request, int64_t sequence, int64_t kv_head)
      : problem_(request.problem),
        op_(problem_.op->name),
        call_(request),
        round_(request),
        queries_(call_.Queries(sequence)),
        keys_(call_.Keys(sequence)),
        targets_(call_.Has("num_targets") ? call_.Int("num_targets", sequence) : 0) {
    for (int64_t j = 0; j < keys_; ++j) {
      k.push_back(call_.KeyVector("k", sequence, j, kv_head));
      v.push_back(call_.KeyVector("v", sequence, j, kv_head));
    }
  }

  // One for each key that the query sees. Those that are not `wanted` may be left out.
  std::vector<Pair> PairsOf(const Query& query, const std::vector<bool>& wanted = {}) const {
    const bool attention = op_ == "attention_backward";
    const bool normalised = attention ? !IsGiven(query) : query.head < Int("num_softmax_heads");
    const bool every_key = normalised || wanted.empty();
    const Vector q = call_.QueryVector(query);
    const Vector d_out = call_.Has("d_out") ? call_.QueryVector(query, "d_out") : Vector();
    const std::vector<bool> seen = Seen(query.position);
    const double scale = Scale();
    std::vector<Pair> pairs;  // For now with the score, and d_out·v.
    for (int64_t j = 0; j < keys_; ++j) {
      if (!seen[j] || (!every_key && !wanted[j])) continue;
      pairs.push_back(
          {j, round_.Stored(round_.Stored(Dot(q, k[j])) * scale), round_.Stored(Dot(d_out, v[j]))});
    }
    if (attention) CapAndMask(query, pairs);
    if (normalised) {
      ApplySoftmax(pairs);
    } else if (attention) {
      ApplyGivenSoftmax(query, d_out, pairs);
    } else {
      ApplyActivation(pairs);
    }
    for (Pair& pair : pairs)
      pair.gradient = round_.Stored(round_.Stored(pair.gradient * pair.cap_slope) * scale);
    return pairs;
  }

  std::vector<Vector> k;
  std::vector<Vector> v;

 private:
  int64_t Int(const char* attr) const {
    return problem_.has_attr(attr) ? problem_.GetInt(attr) : 0;
  }

  double Dot(const Vector& a, const Vector& b) const {
    double sum = 0;
    for (size_t c = 0; c < a.size(); ++c) sum = round_.F32(sum + double{a[c]} * b[c]);
    return sum;
  }

  double Scale() const {
    for (const char* attr : {"scale", "alpha"}) {
      if (problem_.has_attr(attr)) return problem_.GetFloat(attr);
    }
    const auto dim = static_cast<double>(std::max<int64_t>(call_.Spec("q").dim(-1), 1));
    return op_.starts_with("hstu_attn") ? 1 / dim : 1 / std::sqrt(dim);
  }

  std::vector<bool> Seen(int64_t i) const {
    std::vector<bool> seen(keys_, true);
    if (op_ == "attention_backward") {
      const bool top_left = problem_.GetString("causal_align") == "top_left";
      const int64_t diagonal = top_left ? i : i + keys_ - queries_;
      const int64_t left = Int("window_left");
      const int64_t right = problem_.GetBool("causal") ? 0 : Int("window_right");
      for (int64_t j = 0; j < keys_; ++j) {
        seen[j] = (left < 0 || diagonal - j <= left) && (right < 0 || j - diagonal <= right);
      }
    } else if (op_.starts_with("hstu_attn")) {
      SeenByHstu(i, seen);
    } else if (problem_.has_attr("causal") ? problem_.GetBool("causal")
                                           : call_.Has("num_targets")) {
      const int64_t history = queries_ - targets_;
      for (int64_t j = 0; j < keys_; ++j) seen[j] = i >= history || j <= i + keys_ - history;
    }
    return seen;
  }

  void SeenByHstu(int64_t i, std::vector<bool>& seen) const {
    const int64_t context = Int("contextual_len");
    const int64_t reach = Int("max_attn_len");
    const bool has_targets = call_.Has("num_targets");
    const int64_t m = (context > 0 ? keys_ - context + 1 : keys_) - targets_;
    const auto id = [&](int64_t p) {
      if (context > 0) p = std::max<int64_t>(p - context + 1, 0);
      return has_targets ? std::min(p, m) : p;
    };
    for (int64_t j = 0; j < keys_; ++j) {
      const int64_t d = id(i) - id(j);
      seen[j] = ((i == j || d > 0) && (reach == 0 || d <= reach)) ||
                (context > 0 && id(i) == 0 && id(j) < m);
    }
  }

  // Most cases make up a small lse and any out, and so stand for a softmax over further keys that
  // the call does not have. A large lse is the query's own, and the gradients are then those of its
  // softmax, whatever rounding has left of `lse` and `out`.
  bool IsGiven(const Query& query) const {
    constexpr double kLargeLse = 16;
    return call_.Lse(query) == -kInf || std::abs(call_.Lse(query)) < kLargeLse;
  }

  void CapAndMask(const Query& query, std::vector<Pair>& pairs) const {
    const double cap = problem_.GetFloat("softcap");
    const std::vector<double> mask =
        call_.Has("mask") ? call_.MaskRow(query, keys_) : std::vector<double>();
    const bool additive = !mask.empty() && IsFloat(call_.Spec("mask").dtype);
    std::erase_if(
        pairs, [&](const Pair& pair) { return !mask.empty() && !additive && mask[pair.key] == 0; });
    for (Pair& pair : pairs) {
      if (cap > 0) {
        const double squashed = round_.Stored(std::tanh(pair.weight / cap));
        pair.weight = round_.Stored(cap * squashed);
        pair.cap_slope = 1 - squashed * squashed;
      }
      if (additive) pair.weight = round_.F32(pair.weight + mask[pair.key]);
    }
  }

  void ApplyGivenSoftmax(const Query& query, const Vector& d_out, std::vector<Pair>& pairs) const {
    const double lse = call_.Lse(query);
    const double delta = Dot(d_out, call_.QueryVector(query, "out"));
    if (lse == -kInf) pairs.clear();
    for (Pair& pair : pairs) {
      pair.weight = round_.Stored(std::exp(round_.F32(pair.weight - lse)));
      pair.gradient = pair.weight * round_.F32(pair.gradient - delta);
    }
  }

  void ApplySoftmax(std::vector<Pair>& pairs) const {
    double max = -kInf;
    for (const Pair& pair : pairs) max = std::fmax(max, pair.weight);
    double sum = 0;
    for (Pair& pair : pairs) {
      pair.weight = round_.F32(std::exp(round_.F32(pair.weight - max)));
      sum = round_.F32(sum + pair.weight);
    }
    double delta = 0;
    for (Pair& pair : pairs) {
      pair.weight = round_.Stored(pair.weight / sum);
      delta = round_.F32(delta + pair.weight * pair.gradient);
    }
    for (Pair& pair : pairs) pair.gradient = pair.weight * round_.F32(pair.gradient - delta);
  }

  void ApplyActivation(std::vector<Pair>& pairs) const {
    const bool gelu = op_ == "gdpa";
    const double gain = gelu ? 1 : problem_.GetFloat("attn_scale");
    for (Pair& pair : pairs) {
      const double s = pair.weight;
      const double cubic = std::sqrt(2 / std::numbers::pi) * (s + 0.044715 * s * s * s);
      const double gate = round_.F32(gelu ? (1 + std::tanh(cubic)) / 2 : 1 / (1 + std::exp(-s)));
      pair.weight = round_.Stored(gain * round_.Stored(s * gate));
      pair.gradient = round_.Stored(gain * pair.gradient) *
                      round_.F32(gate + round_.F32(s * gate) * round_.F32(1 - gate));
    }
  }

  const Problem& problem_;
  const std::string& op_;
  Call call_;
  Rounding round_;
  int64_t queries_;
  int64_t keys_;
  int64_t targets_;
};

// Sums the requested rows of one sequence under one KV head.
class Sums {
 public:
  Sums(const ReferenceRequest& request, double* results)
      : request_(request), call_(request), round_(request), results_(results) {}

  void OfQueries(int64_t sequence, int64_t kv_head, const std::vector<Query>& queries) const {
    const Head head(request_, sequence, kv_head);
    const bool out = request_.result == "out";
    for (const Query& query : queries) {
      for (const Head::Pair& pair : head.PairsOf(query)) {
        Add(query, out ? pair.weight : pair.gradient, (out ? head.v : head.k)[pair.key]);
      }
    }
  }

  // Adds what one query sequence gives to `keys`.
  void OfKeys(int64_t sequence, int64_t kv_head, const std::vector<Query>& keys) const {
    const Head head(request_, sequence, kv_head);
    const bool dv = request_.result == "dv";
    const int64_t group = call_.Heads("q") / call_.Heads("k");
    std::vector<bool> wanted(head.k.size());
    for (const Query& key : keys) {
      if (key.position < std::ssize(wanted)) wanted[key.position] = true;
    }
    for (int64_t row = 0; row < call_.Queries(sequence) * group; ++row) {
      const Query query = {sequence, row / group, kv_head * group + row % group};
      const Vector factor = call_.QueryVector(query, dv ? "d_out" : "q");
      const std::vector<Head::Pair> pairs = head.PairsOf(query, wanted);
      for (const Query& key : keys) {
        const auto pair = std::ranges::lower_bound(pairs, key.position, {}, &Head::Pair::key);
        if (pair == pairs.end() || pair->key != key.position) continue;
        Add(key, dv ? pair->weight : pair->gradient, factor);
      }
    }
  }

 private:
  void Add(const Query& to, double factor, const Vector& vector) const {
    double* sum = results_ + to.result;
    for (size_t c = 0; c < vector.size(); ++c) sum[c] = round_.F32(sum[c] + factor * vector[c]);
  }

  const ReferenceRequest& request_;
  Call call_;
  Rounding round_;
  double* results_;
};

inline std::vector<double> Compute(const ReferenceRequest& request) {
  const Call call(request);
  const bool of_keys = request.result == "dk" || request.result == "dv";
  const int64_t width = RowLength(ResultSpec(request));
  const int64_t group = of_keys ? 1 : call.Heads("q") / call.Heads("k");
  std::map<std::pair<int64_t, int64_t>, std::vector<Query>> by_head;
  for (int64_t i = 0; i < std::ssize(request.rows); ++i) {
    Query row = call.OfRow(of_keys ? "k" : "q", request.rows[i]);
    if (row.sequence == Query::kPadding) continue;
    row.result = i * width;
    by_head[{row.sequence, row.head / group}].push_back(row);
  }
  std::vector<double> results(request.rows.size() * width);
  const Sums sums(request, results.data());
  const std::vector<decltype(by_head)::value_type> heads(by_head.begin(), by_head.end());
  ParallelFor(std::ssize(heads), [&](int64_t task, int /*worker*/) {
    const auto [sequence, kv_head] = heads[task].first;
    const std::vector<Query>& rows = heads[task].second;
    if (!of_keys) {
      sums.OfQueries(sequence, kv_head, rows);
    } else if (!call.Has("kv_index")) {
      sums.OfKeys(sequence, kv_head, rows);
    } else {
      for (int64_t reader = 0; reader < call.Spec("kv_index").dim(0); ++reader) {
        if (call.Source(reader) == sequence) sums.OfKeys(reader, kv_head, rows);
      }
    }
  });
  return results;
}

}  // namespace kernelserve::relatives::reference
