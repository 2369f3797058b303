// The float64 reference of attention's variants, one query at a time. An operator derives from Head
// to say which keys are seen and what becomes of their scores.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kernels/harness/reference_tools.h"
#include "kernels/lib/attention/testing/reference_call.h"

namespace kernelserve::attention::reference {

using Vector = std::vector<float>;

// What a key gets from one query: the factor of its value, and the gradient of their score.
struct Pair {
  int64_t key = 0;
  double probability = 0;
  double gradient = 0;
  double mask_gradient = 0;  // Set by an operator that takes a mask.
};

// One query sequence against one KV head.
class Head {
 public:
  Head(const ReferenceRequest& request, int64_t sequence, int64_t kv_head);
  Head(const Head&) = delete;
  Head& operator=(const Head&) = delete;
  virtual ~Head() = default;

  // One for each key that the query sees. Those that are not `wanted` may be left out.
  std::vector<Pair> PairsOf(const Query& query, const std::vector<bool>& wanted = {}) const;

  std::vector<Vector> k;
  std::vector<Vector> v;

 protected:
  virtual double Scale() const = 0;
  // For each key, whether the query at this position sees it.
  virtual std::vector<bool> Seen(int64_t position) const = 0;
  // Whether a pair depends on the query's other pairs.
  virtual bool Normalises(const Query& query) const = 0;
  // The pairs come with the scaled score as their probability, and d_out·v as their gradient.
  virtual void Apply(const Query& query, std::vector<Pair>& pairs) const = 0;

  double Dot(const Vector& a, const Vector& b) const;
  double HeadDim() const;  // At least 1.
  void ApplySoftmax(std::vector<Pair>& pairs) const;

  const Problem& problem_;
  Call call_;
  Rounding round_;
  int64_t queries_;
  int64_t keys_;
};

using MakeHead = std::function<std::unique_ptr<Head>(int64_t sequence, int64_t kv_head)>;

// The requested rows of out, dq, dk or dv.
std::vector<double> Compute(const ReferenceRequest& request, const MakeHead& make_head);

// An OpSuite::reference.
template <typename OperatorHead>
std::vector<double> ComputeWith(const ReferenceRequest& request) {
  return Compute(request, [&](int64_t sequence, int64_t kv_head) {
    return std::make_unique<OperatorHead>(request, sequence, kv_head);
  });
}

}  // namespace kernelserve::attention::reference
