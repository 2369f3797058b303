#include "kernels/lib/attention/testing/variant_reference.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/harness/fills.h"

namespace kernelserve::attention::reference {
namespace {

// Sums the requested rows of one sequence under one KV head.
class RowSums {
 public:
  RowSums(const ReferenceRequest& request, const MakeHead& make_head, double* results)
      : request_(request),
        make_head_(make_head),
        call_(request),
        round_(request),
        results_(results) {}

  void OfQueries(int64_t sequence, int64_t kv_head, const std::vector<Query>& queries) const {
    const auto head = make_head_(sequence, kv_head);
    const bool out = request_.result == "out";
    for (const Query& query : queries) {
      for (const Pair& pair : head->PairsOf(query)) {
        Add(query, out ? pair.probability : pair.gradient, (out ? head->v : head->k)[pair.key]);
      }
    }
  }

  // Adds what one query sequence gives to `keys`.
  void OfKeys(int64_t sequence, int64_t kv_head, const std::vector<Query>& keys) const {
    const auto head = make_head_(sequence, kv_head);
    const bool dv = request_.result == "dv";
    const int64_t group = call_.Heads("q") / call_.Heads("k");
    std::vector<bool> wanted(head->k.size());
    for (const Query& key : keys) {
      if (key.position < std::ssize(wanted)) wanted[key.position] = true;
    }
    for (int64_t row = 0; row < call_.Queries(sequence) * group; ++row) {
      const Query query = {sequence, row / group, kv_head * group + row % group};
      const Vector factor = call_.QueryVector(query, dv ? "d_out" : "q");
      const std::vector<Pair> pairs = head->PairsOf(query, wanted);
      for (const Query& key : keys) {
        const auto pair = std::ranges::lower_bound(pairs, key.position, {}, &Pair::key);
        if (pair == pairs.end() || pair->key != key.position) continue;
        Add(key, dv ? pair->probability : pair->gradient, factor);
      }
    }
  }

 private:
  void Add(const Query& to, double factor, const Vector& vector) const {
    double* sum = results_ + to.result;
    for (size_t c = 0; c < vector.size(); ++c) sum[c] = round_.F32(sum[c] + factor * vector[c]);
  }

  const ReferenceRequest& request_;
  const MakeHead& make_head_;
  Call call_;
  Rounding round_;
  double* results_;
};

}  // namespace

Head::Head(const ReferenceRequest& request, int64_t sequence, int64_t kv_head)
    : problem_(request.problem),
      call_(request),
      round_(request),
      queries_(call_.Queries(sequence)),
      keys_(call_.Keys(sequence)) {
  for (int64_t j = 0; j < keys_; ++j) {
    k.push_back(call_.KeyVector("k", sequence, j, kv_head));
    v.push_back(call_.KeyVector("v", sequence, j, kv_head));
  }
}

std::vector<Pair> Head::PairsOf(const Query& query, const std::vector<bool>& wanted) const {
  const bool every_key = wanted.empty() || Normalises(query);
  const Vector q = call_.QueryVector(query);
  const Vector d_out = call_.Has("d_out") ? call_.QueryVector(query, "d_out") : Vector();
  const std::vector<bool> seen = Seen(query.position);
  const double scale = Scale();
  std::vector<Pair> pairs;
  for (int64_t j = 0; j < keys_; ++j) {
    if (!seen[j] || (!every_key && !wanted[j])) continue;
    pairs.push_back(
        {j, round_.Stored(round_.Stored(Dot(q, k[j])) * scale), round_.Stored(Dot(d_out, v[j]))});
  }
  Apply(query, pairs);
  for (Pair& pair : pairs) pair.gradient = round_.Stored(round_.Stored(pair.gradient) * scale);
  return pairs;
}

double Head::Dot(const Vector& a, const Vector& b) const {
  double sum = 0;
  for (size_t c = 0; c < a.size(); ++c) sum = round_.F32(sum + double{a[c]} * b[c]);
  return sum;
}

double Head::HeadDim() const {
  return static_cast<double>(std::max<int64_t>(call_.Spec("q").dim(-1), 1));
}

void Head::ApplySoftmax(std::vector<Pair>& pairs) const {
  double max = -kInf;
  for (const Pair& pair : pairs) max = std::fmax(max, pair.probability);
  double sum = 0;
  for (Pair& pair : pairs) {
    pair.probability = round_.F32(std::exp(round_.F32(pair.probability - max)));
    sum = round_.F32(sum + pair.probability);
  }
  double delta = 0;
  for (Pair& pair : pairs) {
    pair.probability = round_.Stored(pair.probability / sum);
    delta = round_.F32(delta + pair.probability * pair.gradient);
  }
  for (Pair& pair : pairs) pair.gradient = pair.probability * round_.F32(pair.gradient - delta);
}

std::vector<double> Compute(const ReferenceRequest& request, const MakeHead& make_head) {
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
  const RowSums sums(request, make_head, results.data());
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

}  // namespace kernelserve::attention::reference
