#include "kernels/lib/backward/testing/tape.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "kernels/harness/fills.h"

namespace kernelserve::backward {
namespace {

bool AllHidden(const Tape::Heads& heads, int64_t head) {
  return std::ranges::all_of(std::views::iota(int64_t{0}, heads.keys),
                             [&](int64_t key) { return heads.hidden(head, key); });
}

// Calls body(row, column) for a whole matrix, on every thread.
void ForEachElement(int64_t rows, int64_t width,
                    const std::function<void(int64_t, int64_t)>& body) {
  ParallelRanges(rows * width, 1 << 12, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i / width, i % width);
  });
}

}  // namespace

double Tape::Rounded(double value) const {
  return request_.arithmetic == Arithmetic::kPlain ? RoundTo(product_, value) : value;
}

double Tape::Dot(const double* a, int64_t a_step, const double* b, int64_t b_step,
                 int64_t count) const {
  double sum = 0;
  if (request_.arithmetic == Arithmetic::kPlain && product_ == DType::kF32) {
    for (int64_t i = 0; i < count; ++i) Add(sum, a[i * a_step] * b[i * b_step]);
  } else {
    for (int64_t i = 0; i < count; ++i) sum += a[i * a_step] * b[i * b_step];
  }
  return sum;
}

Tape::Var Tape::Make(int64_t rows, int64_t width) {
  const std::vector<double> zeros(rows * width);
  return &nodes_.emplace_back(Node{width, rows, zeros, zeros});
}

Tape::Var Tape::Input(int input) {
  if (input < 0 || !request_.problem.has_input(input)) return nullptr;
  Var& x = inputs_[input];
  if (x != nullptr) return x;
  const TensorSpec& spec = request_.problem.input(input);
  x = Make(Product(std::span(spec.shape).first(std::max(spec.rank() - 1, 0))), RowLength(spec));
  for (int64_t i = 0; i < spec.elements(); ++i) x->value[i] = request_.Load(input, i);
  return x;
}

Tape::Var Tape::Cast(Var x) {
  if (x == nullptr || request_.arithmetic == Arithmetic::kExact) return x;
  Var out = Make(x->rows, x->width);
  for (size_t i = 0; i < x->value.size(); ++i) out->value[i] = Rounded(x->value[i]);
  steps_.emplace_back([=, this] {
    for (size_t i = 0; i < x->value.size(); ++i) Add(x->gradient[i], Rounded(out->gradient[i]));
  });
  return out;
}

Tape::Var Tape::Norm(Var x, int64_t width, Var weight, Var bias, bool centered) {
  const auto mean_of = [=, this](const std::function<double(int64_t)>& term) {
    double sum = 0;
    for (int64_t i = 0; i < width; ++i) Add(sum, round_.F32(term(i)));
    return round_.F32(sum / static_cast<double>(width));
  };
  const auto weight_at = [=](int64_t i) { return weight != nullptr ? weight->value[i] : 1; };
  Var out = Make(x->rows, x->width);
  std::vector<double> normal(x->value.size());
  std::vector<double> deviations;
  for (int64_t row = 0; row < std::ssize(normal); row += width) {
    const double* in = &x->value[row];
    const double mean = centered ? mean_of([&](int64_t i) { return in[i]; }) : 0;
    const double variance = mean_of([&](int64_t i) { return (in[i] - mean) * (in[i] - mean); });
    deviations.push_back(round_.F32(std::sqrt(variance + request_.problem.GetFloat("eps"))));
    for (int64_t i = 0; i < width; ++i) {
      normal[row + i] = round_.F32(round_.F32(in[i] - mean) / deviations.back());
      out->value[row + i] = round_.F32(normal[row + i] * weight_at(i));
      if (bias != nullptr) Add(out->value[row + i], bias->value[i]);
    }
  }
  steps_.emplace_back([=, this] {
    for (int64_t row = 0; row < std::ssize(normal); row += width) {
      const double* d = &out->gradient[row];
      const auto g = [&](int64_t i) { return round_.F32(d[i] * weight_at(i)); };
      const double mean = centered ? mean_of(g) : 0;
      const double slope = mean_of([&](int64_t i) { return g(i) * normal[row + i]; });
      for (int64_t i = 0; i < width; ++i) {
        const double rest =
            round_.F32(round_.F32(g(i) - mean) - round_.F32(normal[row + i] * slope));
        Add(x->gradient[row + i], round_.F32(rest / deviations[row / width]));
        if (weight != nullptr) Add(weight->gradient[i], round_.F32(d[i] * normal[row + i]));
        if (bias != nullptr) Add(bias->gradient[i], d[i]);
      }
    }
  });
  return out;
}

Tape::Var Tape::LayerNorm(Var x, int weight) {
  return Input(weight) == nullptr ? x : Norm(x, x->width, Input(weight), Input(weight + 1));
}

Tape::Var Tape::Linear(Var x, int weight, int bias) {
  Var in = Cast(x);
  Var w = Cast(Input(weight));
  Var b = Cast(Input(bias));
  const int64_t depth = in->width;
  const int64_t width = w->rows;
  Var out = Make(in->rows, width);
  ForEachElement(in->rows, width, [&](int64_t row, int64_t i) {
    out->value[row * width + i] =
        Dot(in->value.data() + row * depth, 1, w->value.data() + i * depth, 1, depth) +
        (b != nullptr ? b->value[i] : 0);
  });
  steps_.emplace_back([=, this] {
    const double* d = out->gradient.data();
    if (out->gradient.empty()) return;
    ForEachElement(in->rows, depth, [&](int64_t row, int64_t i) {
      in->gradient[row * depth + i] += Dot(d + row * width, 1, &w->value[i], depth, width);
    });
    ForEachElement(width, depth, [&](int64_t row, int64_t i) {
      w->gradient[row * depth + i] += Dot(d + row, width, &in->value[i], depth, in->rows);
    });
    const double one = 1;
    for (int64_t i = 0; b != nullptr && i < width; ++i) {
      b->gradient[i] += Dot(d + i, width, &one, 0, in->rows);
    }
  });
  return Cast(out);
}

Tape::Var Tape::Gate(Var value, Var logits, bool silu) {
  const auto sigmoid = [=, this](size_t i) {
    return round_.F32(1 / round_.F32(1 + round_.F32(std::exp(-logits->value[i]))));
  };
  const auto gate = [=, this](size_t i) {
    return Rounded(sigmoid(i) * (silu ? logits->value[i] : 1));
  };
  Var out = Make(value->rows, value->width);
  for (size_t i = 0; i < out->value.size(); ++i) out->value[i] = value->value[i] * gate(i);
  steps_.emplace_back([=, this] {
    for (size_t i = 0; i < out->value.size(); ++i) {
      const double y = silu ? sigmoid(i) : gate(i);
      const double slope = round_.F32(silu ? y + logits->value[i] * y * (1 - y) : y * (1 - y));
      Add(value->gradient[i], Rounded(out->gradient[i] * gate(i)));
      Add(logits->gradient[i], Rounded(Rounded(out->gradient[i] * value->value[i]) * slope));
    }
  });
  return Cast(out);
}

Tape::Var Tape::Masked(Var x, int mask) {
  Var factors = Input(mask);
  if (factors == nullptr) return x;
  Var out = Make(x->rows, x->width);
  for (size_t i = 0; i < x->value.size(); ++i) {
    out->value[i] = round_.F32(x->value[i] * factors->value[i / x->width]);
  }
  steps_.emplace_back([=, this] {
    for (size_t i = 0; i < x->value.size(); ++i) {
      Add(x->gradient[i], out->gradient[i] * factors->value[i / x->width]);
    }
  });
  return out;
}

Tape::Var Tape::Contract(Var a, Var b, int64_t n, bool incoming) {
  Var left = Cast(a);
  Var right = Cast(b);
  const int64_t h = a->width;
  // The strides of a factor's free index and of its summed one.
  const int64_t free = incoming ? h : n * h;
  const int64_t summed = incoming ? n * h : h;
  Var out = Make(a->rows, h);
  const auto for_each = [=](const std::function<void(int64_t, int64_t, int64_t)>& body) {
    ForEachElement(out->rows, h, [&](int64_t pair, int64_t channel) {
      body(pair / (n * n) * n * n * h + channel, pair / n % n, pair % n);
    });
  };
  for_each([&](int64_t at, int64_t i, int64_t j) {
    out->value[at + (i * n + j) * h] =
        Dot(&left->value[at + i * free], summed, &right->value[at + j * free], summed, n);
  });
  steps_.emplace_back([=, this] {
    for_each([&](int64_t at, int64_t i, int64_t k) {
      const double* d = &out->gradient[at];
      const int64_t own = at + i * free + k * summed;
      left->gradient[own] += Dot(d + i * n * h, h, &right->value[at + k * summed], free, n);
      right->gradient[own] += Dot(d + i * h, n * h, &left->value[at + k * summed], free, n);
    });
  });
  return Cast(out);
}

std::vector<double> Tape::Probabilities(Var q, Var k, Var bias, const Heads& heads, int64_t head,
                                        int64_t query) const {
  const bool empty = AllHidden(heads, head);
  std::vector<double> p(heads.keys);
  for (int64_t j = 0; j < heads.keys && (!empty || heads.unmask_empty); ++j) {
    const double product =
        Dot(&q->value[heads.query(head, query)], 1, &k->value[heads.key(head, j)], 1, heads.size);
    const double score =
        Rounded(Rounded(Rounded(product) * heads.scale) + bias->value[heads.bias(head, query, j)]);
    p[j] = !empty && heads.hidden(head, j) ? -kInf : score;
  }
  const double max = std::ranges::max(p);
  double sum = 0;
  for (double& value : p) {
    value = round_.F32(std::exp(round_.F32(value - max)));
    Add(sum, value);
  }
  for (double& value : p) value = Rounded(value / sum);
  return p;
}

Tape::Var Tape::Attend(Var q, Var k, Var v, Var bias, const Heads& heads) {
  Var out = Make(q->rows, q->width);
  const auto add_scaled = [this, size = heads.size](double* sum, double factor, const double* of) {
    for (int64_t c = 0; c < size; ++c) Add(sum[c], factor * of[c]);
  };
  const auto for_each_query = [=, this](const auto& body) {
    for (int64_t n = 0; n < heads.count * heads.queries; ++n) {
      const int64_t head = n / heads.queries;
      const int64_t query = n % heads.queries;
      body(head, query, heads.query(head, query), Probabilities(q, k, bias, heads, head, query));
    }
  };
  for_each_query([&](int64_t head, int64_t /*query*/, int64_t at, const std::vector<double>& p) {
    for (int64_t j = 0; j < heads.keys; ++j) {
      add_scaled(&out->value[at], p[j], &v->value[heads.key(head, j)]);
    }
  });
  steps_.emplace_back([=, this] {
    for_each_query([&](int64_t head, int64_t query, int64_t at, const std::vector<double>& p) {
      std::vector<double> dp(heads.keys);
      double delta = 0;
      for (int64_t j = 0; j < heads.keys; ++j) {
        const int64_t key = heads.key(head, j);
        add_scaled(&v->gradient[key], p[j], &out->gradient[at]);
        dp[j] = Rounded(Dot(&out->gradient[at], 1, &v->value[key], 1, heads.size));
        Add(delta, p[j] * dp[j]);
      }
      if (!heads.unmask_empty && !heads.additive_mask && AllHidden(heads, head)) return;
      for (int64_t j = 0; j < heads.keys; ++j) {
        const int64_t key = heads.key(head, j);
        const double ds = Rounded(p[j] * round_.F32(dp[j] - delta));
        Add(bias->gradient[heads.bias(head, query, j)], ds);
        add_scaled(&q->gradient[at], Rounded(ds * heads.scale), &k->value[key]);
        add_scaled(&k->gradient[key], Rounded(ds * heads.scale), &q->value[at]);
      }
    });
  });
  return Cast(out);
}

void Tape::Seed(Var x, int input) {
  Var gradient = Input(input);
  for (size_t i = 0; gradient != nullptr && i < x->gradient.size(); ++i) {
    Add(x->gradient[i], gradient->value[i]);
  }
}

void Tape::PlayBackwards() {
  for (const auto& step : std::views::reverse(steps_)) step();
}

std::vector<double> Tape::Rows(const std::vector<double>& whole) const {
  return ComputeElements(request_, [&](int64_t i) { return whole[i]; });
}

std::vector<double> Tape::SublayerGradient(Var update) {
  const Problem& problem = request_.problem;
  const int d_out = problem.op->InputIndex("d_out");
  Seed(update, d_out);
  if (const int dropout = problem.op->InputIndex("dropout"); Input(dropout) != nullptr) {
    const Shape& shape = problem.input(0).shape;
    const Shape& given = problem.input(dropout).shape;
    for (int64_t i = 0; i < std::ssize(update->gradient); ++i) {
      int64_t at = 0;
      int64_t stride = 1;
      int64_t rest = i;
      for (size_t axis = 1; axis <= given.size(); ++axis) {
        at += rest % given[given.size() - axis] * stride;
        stride *= given[given.size() - axis];
        rest /= shape[shape.size() - axis];
      }
      update->gradient[i] = round_.F32(update->gradient[i] * Input(dropout)->value[at]);
    }
  }
  PlayBackwards();
  if (problem.GetBool("residual")) Seed(Input(0), d_out);
  if (request_.result != "d_weights") {
    return Rows(Input(problem.op->InputIndex(request_.result.substr(1)))->gradient);
  }
  std::vector<double> all;
  for (int input = 0; input < d_out; ++input) {
    if (Input(input) == nullptr || problem.op->inputs[input].name.find('.') == std::string::npos) {
      continue;
    }
    all.insert(all.end(), Input(input)->gradient.begin(), Input(input)->gradient.end());
  }
  return Rows(all);
}

}  // namespace kernelserve::backward
