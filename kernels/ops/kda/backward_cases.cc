#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/kda/op.h"

namespace kernelserve::kda::gradients {
namespace {

using enum DType;
using Vector = std::vector<double>;

// The recurrence of one sequence and head as autograd differentiates it, with every state kept.
class Unrolled {
 public:
  // `rows` are those of its tokens in q.
  Unrolled(const ReferenceRequest& request, int64_t sequence_head, const std::vector<int64_t>& rows)
      : request_(request),
        r_(request),
        dim_(request.problem.input(kQ).dim(-1)),
        width_(request.problem.input(kV).dim(-1)) {
    std::vector<Vector> states = {Run(kInitialState, sequence_head, dim_ * width_)};
    for (const int64_t row : rows) {
      Vector state = Decayed(states.back(), row);
      AddOuter(state, Run(kK, row, dim_), Scaled(Residual(state, row), Beta(row)));
      states.push_back(std::move(state));
    }
    Vector gradient = Run(kDFinalState, sequence_head, dim_ * width_);
    for (int64_t t = std::ssize(rows) - 1; t >= 0; --t) {
      gradient = Back(rows[t], states[t], states[t + 1], std::move(gradient));
    }
    for (int64_t c = 0; c < dim_; ++c) {
      const auto first = gradient.begin() + c * width_;
      Give("d_initial_state", sequence_head * dim_ + c, {first, first + width_});
    }
  }

  // The rows of the requested result. For d_beta they are its elements.
  std::map<int64_t, Vector> results;

 private:
  // From the gradient of the state after a token to that of the state before it.
  Vector Back(int64_t row, const Vector& before, const Vector& after, Vector gradient) {
    const Vector k = Run(kK, row, dim_);
    const Vector decayed = Decayed(before, row);
    const Vector residual = Residual(decayed, row);
    const Vector d_read = Scaled(Run(kDOut, row, width_), request_.problem.GetFloat("scale"));
    AddOuter(gradient, Run(kQ, row, dim_), d_read);
    const Vector d_update = Read(gradient, k);
    const Vector dv = Scaled(d_update, Beta(row));
    const Vector update = Scaled(residual, Beta(row));
    Vector dq(dim_);
    Vector dk(dim_);
    Vector dg(dim_);
    for (int64_t c = 0; c < dim_; ++c) {
      dq[c] = Dot(after, c, d_read, 0);
      dk[c] = r_.F32(Dot(gradient, c, update, 0) - Dot(decayed, c, dv, 0));
    }
    AddOuter(gradient, k, Scaled(dv, -1));
    for (int64_t c = 0; c < dim_; ++c) dg[c] = r_.F32(Dot(gradient, c, before, c) * Decay(row, c));
    Give("dq", row, dq);
    Give("dk", row, dk);
    Give("dv", row, dv);
    Give("dg", row, dg);
    Give("d_beta", row, {Dot(d_update, 0, residual, 0)});
    return Decayed(std::move(gradient), row);
  }

  void Give(std::string_view result, int64_t row, const Vector& values) {
    if (request_.result == result) results[row] = values;
  }

  // Zeros for an input that is absent.
  Vector Run(int input, int64_t index, int64_t length) const {
    Vector values(length);
    for (int64_t i = 0; i < length && request_.problem.has_input(input); ++i) {
      values[i] = request_.Load(input, index * length + i);
    }
    return values;
  }

  double Beta(int64_t row) const { return request_.Load(kBeta, row); }
  double Decay(int64_t row, int64_t c) const {
    return r_.F32(std::exp(request_.Load(kG, row * dim_ + c)));
  }

  Vector Scaled(Vector values, double factor) const {
    for (double& value : values) value = r_.F32(value * factor);
    return values;
  }

  Vector Decayed(Vector matrix, int64_t row) const {
    for (int64_t c = 0; c < dim_; ++c) {
      const double decay = Decay(row, c);
      for (int64_t i = c * width_; i < (c + 1) * width_; ++i) matrix[i] = r_.F32(matrix[i] * decay);
    }
    return matrix;
  }

  Vector Residual(const Vector& state, int64_t row) const {
    Vector values = Run(kV, row, width_);
    const Vector read = Read(state, Run(kK, row, dim_));
    for (int64_t j = 0; j < width_; ++j) values[j] = r_.F32(values[j] - read[j]);
    return values;
  }

  // The matrix's transpose times `by`.
  Vector Read(const Vector& matrix, const Vector& by) const {
    Vector sums(width_);
    for (int64_t c = 0; c < dim_; ++c) {
      for (int64_t j = 0; j < width_; ++j) {
        sums[j] = r_.F32(sums[j] + r_.F32(by[c] * matrix[c * width_ + j]));
      }
    }
    return sums;
  }

  void AddOuter(Vector& matrix, const Vector& left, const Vector& right) const {
    for (int64_t c = 0; c < dim_; ++c) {
      for (int64_t j = 0; j < width_; ++j) {
        matrix[c * width_ + j] = r_.F32(matrix[c * width_ + j] + r_.F32(left[c] * right[j]));
      }
    }
  }

  // Of a row of each.
  double Dot(const Vector& a, int64_t a_row, const Vector& b, int64_t b_row) const {
    double sum = 0;
    for (int64_t j = 0; j < width_; ++j) {
      sum = r_.F32(sum + r_.F32(a[a_row * width_ + j] * b[b_row * width_ + j]));
    }
    return sum;
  }

  const ReferenceRequest& request_;
  Rounding r_;
  int64_t dim_;
  int64_t width_;
};

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& q = request.problem.input(kQ);
  const int64_t heads = q.dim(-2);
  std::vector<int64_t> starts(q.rank() == 3 ? request.problem.input(kCuSeqlens).dim(0)
                                            : q.dim(0) + 1);
  for (int64_t i = 0; i < std::ssize(starts); ++i) {
    starts[i] = q.rank() == 3 ? static_cast<int64_t>(request.Load(kCuSeqlens, i)) : i * q.dim(1);
  }
  // For each sequence and head: its requested rows, and where each goes. Padding gives zeros.
  const int64_t length = RowLength(ResultSpec(request));
  const int64_t parts = request.result == "d_beta" ? heads : 1;
  std::vector<double> results(request.rows.size() * length);
  std::map<int64_t, std::map<int64_t, double*>> wanted;
  for (int64_t i = 0; length > 0 && i < std::ssize(request.rows) * parts; ++i) {
    const int64_t row = request.rows[i / parts] * parts + i % parts;
    double* to = &results[i * length / parts];
    if (request.result == "d_initial_state") {
      wanted[row / q.dim(-1)][row] = to;
    } else if (row / heads < starts.back()) {
      const int64_t sequence = std::ranges::upper_bound(starts, row / heads) - starts.begin() - 1;
      wanted[sequence * heads + row % heads][row] = to;
    }
  }
  const std::vector<decltype(wanted)::value_type> tasks(wanted.begin(), wanted.end());
  ParallelFor(std::ssize(tasks), [&](int64_t task, int /*worker*/) {
    const auto& [sequence_head, places] = tasks[task];
    std::vector<int64_t> rows;
    for (int64_t t = starts[sequence_head / heads]; t < starts[sequence_head / heads + 1]; ++t) {
      rows.push_back(t * heads + sequence_head % heads);
    }
    const Unrolled unrolled(request, sequence_head, rows);
    for (const auto& [row, to] : places) std::ranges::copy(unrolled.results.at(row), to);
  });
  return results;
}

// The forward pass's cases, but for those with more states in a head than the reference can keep.
std::vector<Case> Cases() {
  std::vector<Case> cases = (*FindSuite("kda"))->cases();
  std::erase_if(cases, [](const Case& test) {
    return test.name.starts_with("waves") || test.name.starts_with("long_memory");
  });
  for (Case& test : cases) {
    test.repeats = 2;
    // The reference keeps every token's state, and is slow on a long sequence of wide ones.
    if (test.name.starts_with("wide_state")) {
      test.name = "wide_state";
      for (const int input : {kQ, kK, kV, kG, kBeta}) test.inputs[input].spec.shape[0] = 55;
      InputOf(test, "cu_seqlens_q").fill = Values({0, 38, 55});
    }
    const TensorSpec q = InputOf(test, "q").spec;
    if (q.dtype != kF32 && q.dim(-1) <= 192) test.must_run = {"kda_backward.sm80"};
    const bool padded = test.name.starts_with("padding");
    const CaseInput v = InputOf(test, "v");
    test.inputs.push_back({"d_out", v.spec, padded ? v.fill : Pooled({.seed = 100})});
    const auto start = std::ranges::find(test.inputs, "initial_state", &CaseInput::name);
    if (start == test.inputs.end()) continue;
    test.inputs.push_back({"d_final_state", start->spec});
    test.outputs = {"d_initial_state"};
  }
  // The first cases are the same but for their dtype.
  const auto add = [&](const char* name, const char* error, DType dtype = kF32) -> Case& {
    const auto like = std::ranges::find_if(
        cases, [&](const Case& test) { return test.inputs[kQ].spec.dtype == dtype; });
    Case& test = cases.emplace_back(Case(*like));
    test.name = name;
    test.error = error;
    return test;
  };
  add("head_by_head", "").workspace_limit = 60'000;
  add("head_by_head_bf16", "", kBF16).workspace_limit = 90'000;
  // On the way back, a NaN reaches no later token.
  InputOf(add("nan_d_out", "", kBF16), "d_out").fill =
      Except(Random({}), {{21 * 2 * 21 + 3, kNaN}});
  InputOf(add("bad_d_out", "input 'd_out' is bf16"), "d_out").spec.dtype = kBF16;
  InputOf(add("bad_d_final_state", "input 'd_final_state' is"), "d_final_state").spec.shape[0] = 1;
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "kda_backward", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::kda::gradients
