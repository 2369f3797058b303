// attention's gradients, straight from their definition.
#include "kernels/ops/attention_backward/reference.h"

#include <cmath>

#include "kernels/harness/fills.h"
#include "kernels/lib/attention/testing/variant_reference.h"

namespace kernelserve::attention_backward {
namespace {

using attention::reference::Head;
using attention::reference::Pair;
using attention::reference::Query;

class SoftmaxHead : public Head {
 public:
  using Head::Head;

 private:
  double Scale() const override {
    return problem_.has_attr("scale") ? problem_.GetFloat("scale") : 1 / std::sqrt(HeadDim());
  }

  std::vector<bool> Seen(int64_t i) const override {
    const bool top_left = problem_.GetString("causal_align") == "top_left";
    const int64_t diagonal = top_left ? i : i + keys_ - queries_;
    const int64_t left = problem_.GetInt("window_left");
    const int64_t right = problem_.GetBool("causal") ? 0 : problem_.GetInt("window_right");
    std::vector<bool> seen(keys_);
    for (int64_t j = 0; j < keys_; ++j) {
      seen[j] = (left < 0 || diagonal - j <= left) && (right < 0 || j - diagonal <= right);
    }
    return seen;
  }

  // Most cases make up a small lse and any out, and so stand for a softmax over further keys that
  // the call does not have. A large lse is the query's own, and the gradients are then those of its
  // softmax, whatever rounding has left of `lse` and `out`.
  bool Normalises(const Query& query) const override {
    constexpr double kLargeLse = 16;
    return call_.Lse(query) != -kInf && std::abs(call_.Lse(query)) >= kLargeLse;
  }

  void Apply(const Query& query, std::vector<Pair>& pairs) const override {
    const std::vector<double> cap_slopes = Cap(pairs);
    if (call_.Has("mask")) Mask(query, pairs);
    Normalises(query) ? ApplySoftmax(pairs) : ApplyGivenSoftmax(query, pairs);
    for (Pair& pair : pairs) pair.gradient *= cap_slopes[pair.key];
  }

  // Returns the softcap's derivative at each key.
  std::vector<double> Cap(std::vector<Pair>& pairs) const {
    const double cap = problem_.GetFloat("softcap");
    std::vector<double> slopes(keys_, 1);
    if (cap == 0) return slopes;
    for (Pair& pair : pairs) {
      const double squashed = round_.Stored(std::tanh(pair.probability / cap));
      pair.probability = round_.Stored(cap * squashed);
      slopes[pair.key] = 1 - squashed * squashed;
    }
    return slopes;
  }

  void Mask(const Query& query, std::vector<Pair>& pairs) const {
    const std::vector<double> mask = call_.MaskRow(query, keys_);
    if (IsFloat(call_.Spec("mask").dtype)) {
      for (Pair& pair : pairs) pair.probability = round_.F32(pair.probability + mask[pair.key]);
    } else {
      std::erase_if(pairs, [&](const Pair& pair) { return mask[pair.key] == 0; });
    }
  }

  void ApplyGivenSoftmax(const Query& query, std::vector<Pair>& pairs) const {
    const double lse = call_.Lse(query);
    const double delta = Dot(call_.QueryVector(query, "d_out"), call_.QueryVector(query, "out"));
    if (lse == -kInf) pairs.clear();
    for (Pair& pair : pairs) {
      pair.probability = round_.Stored(std::exp(round_.F32(pair.probability - lse)));
      pair.gradient = pair.probability * round_.F32(pair.gradient - delta);
    }
  }
};

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  return attention::reference::ComputeWith<SoftmaxHead>(request);
}

}  // namespace kernelserve::attention_backward
