// gdpa, straight from its definition.
#include "kernels/ops/gdpa/reference.h"

#include <cmath>
#include <numbers>

#include "kernels/lib/attention/testing/variant_reference.h"

namespace kernelserve::gdpa {
namespace {

using attention::reference::Head;
using attention::reference::Pair;
using attention::reference::Query;

class GeluHead : public Head {
 public:
  using Head::Head;

 private:
  double Scale() const override { return problem_.GetFloat("scale"); }
  std::vector<bool> Seen(int64_t /*position*/) const override {
    std::vector<bool> all(keys_, true);
    return all;
  }
  bool Normalises(const Query& /*query*/) const override { return false; }

  void Apply(const Query& /*query*/, std::vector<Pair>& pairs) const override {
    for (Pair& pair : pairs) {
      const double s = pair.probability;
      const double cubic = std::sqrt(2 / std::numbers::pi) * (s + 0.044715 * s * s * s);
      pair.probability = round_.Stored(s * round_.F32((1 + std::tanh(cubic)) / 2));
    }
  }
};

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  return attention::reference::ComputeWith<GeluHead>(request);
}

}  // namespace kernelserve::gdpa
