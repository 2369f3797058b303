// HSTU's operators, straight from their definitions.
#include "kernels/ops/hstu/reference.h"

#include <algorithm>
#include <cmath>

#include "kernels/lib/attention/testing/variant_reference.h"

namespace kernelserve::hstu {
namespace {

using attention::reference::Head;
using attention::reference::Pair;
using attention::reference::Query;

class HstuHead : public Head {
 public:
  HstuHead(const ReferenceRequest& request, int64_t sequence, int64_t kv_head)
      : Head(request, sequence, kv_head),
        cross_(problem_.has_attr("num_softmax_heads")),
        targets_(call_.Has("num_targets") ? call_.Int("num_targets", sequence) : 0) {}

 private:
  double Scale() const override {
    if (problem_.has_attr("alpha")) return problem_.GetFloat("alpha");
    return 1 / (cross_ ? std::sqrt(HeadDim()) : HeadDim());
  }

  std::vector<bool> Seen(int64_t position) const override {
    return cross_ ? SeenByCrossAttention(position) : SeenBySelfAttention(position);
  }

  std::vector<bool> SeenByCrossAttention(int64_t i) const {
    const bool causal =
        problem_.has_attr("causal") ? problem_.GetBool("causal") : call_.Has("num_targets");
    const int64_t history = queries_ - targets_;
    std::vector<bool> seen(keys_);
    for (int64_t j = 0; j < keys_; ++j)
      seen[j] = !causal || i >= history || j <= i + keys_ - history;
    return seen;
  }

  std::vector<bool> SeenBySelfAttention(int64_t i) const {
    const int64_t context = problem_.GetInt("contextual_len");
    const int64_t reach = problem_.GetInt("max_attn_len");
    const bool has_targets = call_.Has("num_targets");
    const int64_t m = (context > 0 ? keys_ - context + 1 : keys_) - targets_;
    const auto id = [&](int64_t p) {
      if (context > 0) p = std::max<int64_t>(p - context + 1, 0);
      return has_targets ? std::min(p, m) : p;
    };
    std::vector<bool> seen(keys_);
    for (int64_t j = 0; j < keys_; ++j) {
      const int64_t d = id(i) - id(j);
      seen[j] = ((i == j || d > 0) && (reach == 0 || d <= reach)) ||
                (context > 0 && id(i) == 0 && id(j) < m);
    }
    return seen;
  }

  bool Normalises(const Query& query) const override {
    return cross_ && query.head < problem_.GetInt("num_softmax_heads");
  }

  void Apply(const Query& query, std::vector<Pair>& pairs) const override {
    Normalises(query) ? ApplySoftmax(pairs) : ApplySilu(pairs);
  }

  void ApplySilu(std::vector<Pair>& pairs) const {
    const double gain = problem_.GetFloat("attn_scale");
    for (Pair& pair : pairs) {
      const double s = pair.probability;
      const double gate = round_.F32(1 / (1 + std::exp(-s)));
      pair.probability = round_.Stored(gain * round_.Stored(s * gate));
      pair.gradient = round_.Stored(gain * pair.gradient) *
                      round_.F32(gate + round_.F32(s * gate) * round_.F32(1 - gate));
    }
  }

  bool cross_;
  int64_t targets_;
};

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  return attention::reference::ComputeWith<HstuHead>(request);
}

}  // namespace kernelserve::hstu
