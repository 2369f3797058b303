#include "kernels/ops/trimul/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/harness/sampling.h"
#include "kernels/ops/trimul/op.h"

namespace kernelserve::trimul {
namespace {

using Doubles = std::vector<double>;

Doubles LoadRange(const ReferenceRequest& request, int input, int64_t first, int64_t count) {
  Doubles values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = request.Load(input, first + i);
  return values;
}

// Several running sums, because one would wait on each addition.
double Dot(const double* a, const double* b, size_t count) {
  std::array<double, 4> sums = {};
  size_t i = 0;
  for (; i + sums.size() <= count; i += sums.size()) {
    for (size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; ++i) sums[0] += a[i] * b[i];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// A weight and the bias that follows it, as a LayerNorm or as a linear layer.
class Layer {
 public:
  Layer(const ReferenceRequest& request, int weight) {
    const TensorSpec& spec = request.problem.input(weight);
    weight_ = LoadRange(request, weight, 0, spec.elements());
    bias_ = request.problem.has_input(weight + 1) ? LoadRange(request, weight + 1, 0, spec.dim(0))
                                                  : Doubles(spec.dim(0));
  }

  Doubles Normalize(Doubles v, double eps) const {
    const auto count = static_cast<double>(v.size());
    double sum = 0;
    for (const double value : v) sum += value;
    for (double& value : v) value -= sum / count;
    const double deviation = std::sqrt(Dot(v.data(), v.data(), v.size()) / count + eps);
    for (size_t i = 0; i < v.size(); ++i) v[i] = v[i] / deviation * weight_[i] + bias_[i];
    return v;
  }

  Doubles Linear(const Doubles& v) const {
    Doubles out = bias_;
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] += Dot(weight_.data() + i * v.size(), v.data(), v.size());
    }
    return out;
  }

 private:
  Doubles weight_;
  Doubles bias_;
};

Doubles Gated(Doubles values, const Doubles& logits) {
  for (size_t i = 0; i < values.size(); ++i) values[i] /= 1 + std::exp(-logits[i]);
  return values;
}

class Model {
 public:
  explicit Model(const ReferenceRequest& request)
      : request_(request),
        p_(ParamsOf(request.problem)),
        eps_(request.problem.GetFloat("eps")),
        norm_(request, kNormWeight),
        out_gate_(request, kOutGateWeight),
        out_norm_(request, kToOutNormWeight),
        to_out_(request, kToOutWeight) {}

  Doubles Rows() const {
    Lines left;
    Lines right;
    for (const int64_t pair : request_.rows) {
      left[LeftLine(pair)];
      right[RightLine(pair)];
    }
    Project(kLeftProjWeight, kLeftGateWeight, left);
    Project(kRightProjWeight, kRightGateWeight, right);
    Doubles out(request_.rows.size() * p_.d);
    ParallelRanges(std::ssize(request_.rows), 8, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t pair = request_.rows[row];
        const Doubles t = Contract(left.at(LeftLine(pair)), right.at(RightLine(pair)));
        std::ranges::copy(Finish(pair, t), out.begin() + row * p_.d);
      }
    });
    return out;
  }

 private:
  // The [H,N] projections that index i of batch b sums over, under the key b * N + i.
  using Lines = std::map<int64_t, Doubles>;

  int64_t LeftLine(int64_t pair) const { return pair / p_.n; }
  int64_t RightLine(int64_t pair) const { return pair / (p_.n * p_.n) * p_.n + pair % p_.n; }

  Doubles X(int64_t pair) const { return LoadRange(request_, kX, pair * p_.d, p_.d); }

  void Project(int projection_weight, int gate_weight, Lines& lines) const {
    const Layer projection(request_, projection_weight);
    const Layer gate(request_, gate_weight);
    std::vector<Lines::value_type*> entries;
    for (auto& entry : lines) {
      entry.second.resize(p_.h * p_.n);
      entries.push_back(&entry);
    }
    ParallelRanges(std::ssize(entries) * p_.n, 32, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        auto& [key, line] = *entries[item / p_.n];
        const int64_t batch = key / p_.n;
        const int64_t i = key % p_.n;
        const int64_t k = item % p_.n;
        const int64_t pair = batch * p_.n * p_.n + (p_.incoming ? k * p_.n + i : i * p_.n + k);
        const Doubles z = norm_.Normalize(X(pair), eps_);
        const Doubles gated = Gated(projection.Linear(z), gate.Linear(z));
        const double mask = request_.problem.has_input(kMask) ? request_.Load(kMask, pair) : 1;
        for (int64_t c = 0; c < p_.h; ++c) line[c * p_.n + k] = gated[c] * mask;
      }
    });
  }

  Doubles Contract(const Doubles& a, const Doubles& b) const {
    Doubles t(p_.h);
    for (int64_t c = 0; c < p_.h; ++c) t[c] = Dot(&a[c * p_.n], &b[c * p_.n], p_.n);
    return t;
  }

  Doubles Finish(int64_t pair, const Doubles& t) const {
    const Doubles x = X(pair);
    const Doubles logits = out_gate_.Linear(norm_.Normalize(x, eps_));
    const Doubles normal = out_norm_.Normalize(t, eps_);
    Doubles out = p_.gate_after ? Gated(to_out_.Linear(normal), logits)
                                : to_out_.Linear(Gated(normal, logits));
    for (int64_t i = 0; p_.residual && i < p_.d; ++i) out[i] += x[i];
    return out;
  }

  const ReferenceRequest& request_;
  Params p_;
  double eps_;
  Layer norm_;
  Layer out_gate_;
  Layer out_norm_;
  Layer to_out_;
};

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) { return Model(request).Rows(); }

std::vector<int64_t> SamplePairs(const Problem& problem, int64_t effort) {
  const Params p = ParamsOf(problem);
  const int64_t side = std::max<int64_t>(effort / 4, 2);
  // Short sides leave effort for more batches.
  const int64_t batches = std::max<int64_t>(3, side * side / p.n);
  std::vector<int64_t> pairs;
  for (const int64_t batch : SampleAxis(p.batch, batches, 0)) {
    const std::vector<int64_t> columns = SampleAxis(p.n, side, 2 * batch + 1);
    for (const int64_t i : SampleAxis(p.n, side, 2 * batch + 2)) {
      for (const int64_t j : columns) pairs.push_back((batch * p.n + i) * p.n + j);
    }
  }
  return pairs;
}

}  // namespace kernelserve::trimul
