#include "kernels/lib/pairformer/testing/reference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/lib/pairformer/schema.h"

namespace kernelserve::pairformer {

double Layers::Rounded(double value) const {
  return request_.arithmetic == Arithmetic::kPlain ? RoundTo(product_, value) : value;
}

double Layers::Dot(std::span<const double> a, std::span<const double> b) const {
  // Beside the rounding of 16-bit factors, that of an f32 sum does not count.
  if (request_.arithmetic == Arithmetic::kExact || product_ != DType::kF32) {
    return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
  }
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum = static_cast<float>(sum + a[i] * b[i]);
  return sum;
}

Doubles Layers::Row(int input, int64_t row) const {
  const int64_t width = request_.problem.input(input).dim(-1);
  Doubles values(width);
  for (int64_t i = 0; i < width; ++i) values[i] = request_.Load(input, row * width + i);
  return values;
}

Doubles Layers::Weight(int input) const {
  if (input < 0 || !request_.problem.has_input(input)) return {};
  Doubles values(request_.problem.input(input).elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = Rounded(request_.Load(input, i));
  return values;
}

Doubles Layers::Normal(int input, int64_t row, int norm) const {
  const Problem& problem = request_.problem;
  const Rounding r(request_);
  Doubles x = Row(input, row);
  if (problem.has_input(norm)) {
    const auto count = static_cast<double>(x.size());
    double sum = 0;
    for (const double value : x) sum = r.F32(sum + value);
    for (double& value : x) value = r.F32(value - r.F32(sum / count));
    const double deviation = r.F32(std::sqrt(Dot(x, x) / count + problem.GetFloat("eps")));
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      x[i] = r.F32(r.F32(x[i] / deviation) * request_.Load(norm, i));
      if (problem.has_input(norm + 1)) x[i] += request_.Load(norm + 1, i);
    }
  }
  for (double& value : x) value = Rounded(value);
  return x;
}

Doubles Layers::Linear(const Doubles& weight, const Doubles& x, const Doubles& bias) const {
  Doubles out(weight.size() / x.size());
  for (size_t i = 0; i < out.size(); ++i) {
    const double sum = Dot(x, std::span(weight).subspan(i * x.size(), x.size()));
    out[i] = Rounded(sum + (bias.empty() ? 0 : bias[i]));
  }
  return out;
}

Doubles Layers::Attend(std::span<const double> q, const std::vector<Key>& keys,
                       double scale) const {
  const Rounding r(request_);
  const bool alike = std::ranges::all_of(keys, &Key::hidden);
  Doubles weights;
  for (const Key& key : keys) {
    const double logit = Rounded(Rounded(Rounded(Dot(q, key.k)) * scale) + key.bias);
    const double hidden = alike ? 0 : -kInf;
    weights.push_back(key.hidden ? hidden : logit);
  }
  const double top = std::ranges::max(weights);
  double total = 0;
  for (double& weight : weights) {
    weight = r.F32(std::exp(weight - top));
    total = r.F32(total + weight);
  }
  Doubles out(q.size());
  for (size_t k = 0; k < keys.size(); ++k) {
    const double share = Rounded(weights[k] / total);
    for (size_t i = 0; i < out.size(); ++i) out[i] = r.F32(out[i] + share * keys[k].v[i]);
  }
  for (double& value : out) value = Rounded(value);
  return out;
}

Doubles GatedAttentionReference(const ReferenceRequest& request, const Neighbours& neighbours) {
  const Problem& problem = request.problem;
  const Options options = OptionsOf(problem);
  const Layers layers(request, options.product);
  std::map<int, Doubles> weights;
  for (int input = kQWeight; input <= kToOutWeight; ++input) weights[input] = layers.Weight(input);
  if (neighbours.z >= 0) weights[kBiasWeight] = layers.Weight(kBiasWeight);
  const Doubles q_bias = layers.Weight(neighbours.q_bias);
  const int64_t heads = problem.input(kBiasWeight).dim(neighbours.z >= 0 ? 0 : -3);
  const int64_t size = problem.input(kQWeight).dim(0) / heads;

  // Many queries share a key, so each is projected once.
  std::map<int64_t, std::pair<Doubles, Doubles>> projected;
  std::vector<int64_t> needed;
  for (const int64_t row : request.rows) {
    if (projected.contains(neighbours.key(row, 0))) continue;
    for (int64_t k = 0; k < neighbours.keys; ++k) {
      projected[needed.emplace_back(neighbours.key(row, k))];
    }
  }
  ParallelFor(std::ssize(needed), [&](int64_t i, int /*worker*/) {
    const Doubles y = layers.Normal(kX, needed[i], kNormWeight);
    projected.at(needed[i]) = {layers.Linear(weights.at(kKWeight), y),
                               layers.Linear(weights.at(kVWeight), y)};
  });

  // So is each bias, which the queries of all rows share.
  std::map<int64_t, Doubles> biases;
  needed.clear();
  for (const int64_t row : request.rows) {
    if (biases.contains(neighbours.bias(row, 0))) continue;
    for (int64_t k = 0; k < neighbours.keys; ++k) {
      biases[needed.emplace_back(neighbours.bias(row, k))];
    }
  }
  ParallelFor(std::ssize(needed), [&](int64_t i, int /*worker*/) {
    Doubles& bias = biases.at(needed[i]);
    if (neighbours.z >= 0) {
      bias = layers.Linear(weights.at(kBiasWeight),
                           layers.Normal(neighbours.z, needed[i], neighbours.pair_norm));
    }
    const int64_t plane = neighbours.keys * neighbours.keys;
    for (int64_t h = std::ssize(bias); h < heads; ++h) {
      const int64_t at = (needed[i] / plane * heads + h) * plane + needed[i] % plane;
      bias.push_back(request.Load(kBiasWeight, at));
    }
  });

  return ComputeRows(request, problem.input(kX).dim(-1), [&](int64_t row, std::span<double> out) {
    std::vector<std::vector<Layers::Key>> keys(heads);
    const auto masked = [&](int64_t k) {
      return problem.has_input(kMask) && request.Load(kMask, neighbours.key(row, k)) == 0;
    };
    bool unmask = neighbours.unmask_empty;
    for (int64_t k = 0; k < neighbours.keys; ++k) unmask = unmask && masked(k);
    for (int64_t k = 0; k < neighbours.keys; ++k) {
      const auto& [key, value] = projected.at(neighbours.key(row, k));
      const Doubles& bias = biases.at(neighbours.bias(row, k));
      for (int64_t h = 0; h < heads; ++h) {
        keys[h].push_back({std::span(key).subspan(h * size, size),
                           std::span(value).subspan(h * size, size), bias[h],
                           masked(k) && !unmask});
      }
    }
    const Doubles y = layers.Normal(kX, row, kNormWeight);
    const Doubles q = layers.Linear(weights.at(kQWeight), y, q_bias);
    Doubles gated = layers.Linear(weights.at(kGateWeight), y);
    for (int64_t h = 0; h < heads; ++h) {
      const Doubles o =
          layers.Attend(std::span(q).subspan(h * size, size), keys[h], 1 / std::sqrt(size));
      for (int64_t i = 0; i < size; ++i) {
        double& value = gated[h * size + i];
        value = layers.Rounded(o[i] * layers.Rounded(1 / (1 + std::exp(-value))));
      }
    }
    const Doubles update = layers.Linear(weights.at(kToOutWeight), gated);
    const Doubles x = layers.Row(kX, row);
    for (size_t i = 0; i < out.size(); ++i) out[i] = update[i] + (options.residual ? x[i] : 0);
  });
}

}  // namespace kernelserve::pairformer
