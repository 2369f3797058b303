#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <span>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/kda/op.h"

namespace kernelserve::kda {
namespace {

using enum DType;
using Lengths = std::vector<double>;

// The recurrence, a token at a time, for one sequence and head.
class Recurrence {
 public:
  Recurrence(const ReferenceRequest& request, int64_t sequence_head)
      : request_(request),
        r_(request),
        dim_(request.problem.input(kQ).dim(-1)),
        width_(request.problem.input(kV).dim(-1)),
        state_(dim_ * width_) {
    if (!request.problem.has_input(kInitialState)) return;
    for (int64_t i = 0; i < dim_ * width_; ++i)
      state_[i] = request.Load(kInitialState, sequence_head * dim_ * width_ + i);
  }

  // Takes the token and head in row `row` of q, and gives their output.
  std::vector<double> Step(int64_t row) {
    for (int64_t c = 0; c < dim_; ++c) {
      const double decay = r_.F32(std::exp(request_.Load(kG, row * dim_ + c)));
      for (double& value : StateRow(c)) value = r_.F32(value * decay);
    }
    std::vector<double> update = Read(kK, row);
    for (int64_t j = 0; j < width_; ++j) {
      update[j] = r_.F32(request_.Load(kBeta, row) *
                         r_.F32(request_.Load(kV, row * width_ + j) - update[j]));
    }
    for (int64_t c = 0; c < dim_; ++c) {
      const double k = request_.Load(kK, row * dim_ + c);
      for (int64_t j = 0; j < width_; ++j)
        StateRow(c)[j] = r_.F32(StateRow(c)[j] + r_.F32(k * update[j]));
    }
    std::vector<double> out = Read(kQ, row);
    for (double& value : out) value *= request_.problem.GetFloat("scale");
    return out;
  }

  std::span<double> StateRow(int64_t c) { return std::span(state_).subspan(c * width_, width_); }

 private:
  std::vector<double> Read(int input, int64_t row) {
    std::vector<double> sums(width_);
    for (int64_t c = 0; c < dim_; ++c) {
      const double factor = request_.Load(input, row * dim_ + c);
      for (int64_t j = 0; j < width_; ++j) sums[j] = r_.F32(sums[j] + factor * StateRow(c)[j]);
    }
    return sums;
  }

  const ReferenceRequest& request_;
  Rounding r_;
  int64_t dim_;
  int64_t width_;
  std::vector<double> state_;
};

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& q = request.problem.input(kQ);
  const int64_t heads = q.dim(-2);
  const int64_t width = request.problem.input(kV).dim(-1);
  const bool out = request.result == "out";
  std::vector<int64_t> starts(request.problem.output(kFinalState).dim(0) + 1);
  for (int64_t i = 0; i < std::ssize(starts); ++i) {
    starts[i] = q.rank() == 3 ? static_cast<int64_t>(request.Load(kCuSeqlens, i)) : i * q.dim(1);
  }
  std::vector<double> results(request.rows.size() * width);
  // For each sequence and head: its requested rows, and where each goes.
  std::map<int64_t, std::map<int64_t, double*>> wanted;
  for (int64_t i = 0; i < std::ssize(request.rows); ++i) {
    const int64_t row = request.rows[i];
    if (out && row / heads >= starts.back()) continue;  // Padding gives zeros.
    const int64_t sequence = std::ranges::upper_bound(starts, row / heads) - starts.begin() - 1;
    wanted[out ? sequence * heads + row % heads : row / q.dim(-1)][row] = &results[i * width];
  }
  const std::vector<decltype(wanted)::value_type> tasks(wanted.begin(), wanted.end());
  ParallelFor(std::ssize(tasks), [&](int64_t task, int /*worker*/) {
    const auto& [sequence_head, rows] = tasks[task];
    Recurrence recurrence(request, sequence_head);
    for (int64_t token = starts[sequence_head / heads]; token < starts[sequence_head / heads + 1];
         ++token) {
      const int64_t row = token * heads + sequence_head % heads;
      const std::vector<double> values = recurrence.Step(row);
      if (out && rows.contains(row)) std::ranges::copy(values, rows.at(row));
    }
    if (out) return;
    for (const auto& [row, to] : rows) std::ranges::copy(recurrence.StateRow(row % q.dim(-1)), to);
  });
  return results;
}

// Packed sequences with keys of about unit length, and an initial state.
Case& Add(std::vector<Case>& cases, const char* name, DType dtype, const Lengths& lengths,
          int64_t heads, int64_t dim, int64_t width) {
  Lengths offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  const auto tokens = static_cast<int64_t>(offsets.back());
  const float unit = 1 / std::sqrt(static_cast<float>(dim + 2));
  return AddCase(
      cases, name,
      {{"q", {dtype, {tokens, heads, dim}}},
       {"k", {dtype, {tokens, heads, dim}}, Pooled({.scale = unit, .seed = 1})},
       {"v", {dtype, {tokens, heads, width}}},
       {"g", {kF32, {tokens, heads, dim}}, Pooled({Distribution::kUniform, -0.2F, 0, 2})},
       {"beta", {dtype, {tokens, heads}}, Random({Distribution::kUniform})},
       {"cu_seqlens_q", {kI32, {std::ssize(offsets)}}, Values(offsets)},
       {"initial_state", {kF32, {std::ssize(lengths), heads, dim, width}}}});
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  for (const DType dtype : {kF32, kF16, kBF16})
    Add(cases, "ragged", dtype, {37, 0, 1, 16}, 2, 24, 21);
  Add(cases, "widest_keys", kBF16, {20}, 1, 256, 40);
  Add(cases, "wide_keys", kF16, {20}, 1, 188, 40).attrs = {{"scale", 0.25}};
  Add(cases, "odd_keys", kF32, {33}, 1, 131, 16).attrs = {{"scale", 0.25}};
  Add(cases, "from_zero", kF16, {50}, 2, 32, 32).inputs.pop_back();
  Case& dense = Add(cases, "dense", kBF16, {19, 19}, 2, 16, 16);
  for (int input = kQ; input <= kBeta; ++input) {
    Shape& shape = dense.inputs[input].spec.shape;
    shape[0] = 19;
    shape.insert(shape.begin(), 2);
  }
  dense.inputs[kG].spec.dtype = dense.inputs[kInitialState].spec.dtype = kBF16;
  dense.inputs.erase(dense.inputs.begin() + kCuSeqlens);
  for (const DType dtype : {kF32, kBF16}) {
    Add(cases, "fast_decay", dtype, {100}, 2, 32, 32).inputs[kG].fill =
        Random({.scale = 0.1F, .offset = -5});
    Add(cases, "no_decay", dtype, {100}, 2, 32, 32).inputs[kG].fill = Constant(0);
    Add(cases, "resets", dtype, {40}, 2, 16, 32).inputs[kG].fill = [](int64_t i) {
      return i % 7 == 0 ? -kInf : (i % 5 == 0 ? -100 : -0.01);
    };
  }
  // With a beta of 0 a token writes nothing, but beta still has a gradient.
  Add(cases, "zero_beta", kBF16, {20}, 1, 8, 8).inputs[kBeta].fill =
      Except(Random({Distribution::kUniform}), {{0, 0}, {7, 0}, {16, 0}});
  // A NaN reaches neither another sequence nor an earlier token.
  Add(cases, "nan", kBF16, {5, 14, 6}, 1, 8, 8).inputs[kV].fill =
      Except(Random({}), {{9 * 8 + 2, kNaN}});
  Add(cases, "nan_key", kBF16, {5, 14, 6}, 1, 8, 8).inputs[kK].fill =
      Except(Random({.scale = 0.3F}), {{9 * 8 + 2, kNaN}});
  // The last length is padding, which holds NaN.
  for (const DType dtype : {kF32, kBF16}) {
    for (const Lengths& lengths : {Lengths{21, 4, 37}, Lengths{5}}) {
      Case& padded = Add(cases, "padding", dtype, lengths, 3, 8, 7);
      --padded.inputs[kCuSeqlens].spec.shape[0];
      --padded.inputs[kInitialState].spec.shape[0];
      for (CaseInput& input : std::span(padded.inputs).first(kCuSeqlens)) {
        const int64_t tokens = input.spec.dim(0);
        const int64_t used =
            (tokens - std::llround(lengths.back())) * input.spec.elements() / tokens;
        input.fill = NaNFrom(used, input.fill ? input.fill : Random({}));
      }
    }
  }
  Add(cases, "no_sequences", kF32, {}, 2, 8, 8);
  Add(cases, "no_tokens", kF32, {0, 0}, 2, 8, 8);
  Add(cases, "no_key_channels", kF32, {5}, 2, 0, 8);
  Add(cases, "no_value_channels", kF32, {5}, 2, 8, 0);

  const auto add_bad = [&](const char* name, const Lengths& offsets, const char* error) {
    Case& bad = Add(cases, name, kBF16, {20, 20, 20}, 1, 8, 8);
    bad.inputs[kCuSeqlens].fill = Values(offsets);
    bad.error = error;
  };
  add_bad("falling_offset", {0, 40, 20, 60}, "cu_seqlens_q[2] is 20");
  add_bad("huge_offset", {0, 20, 1e9, 60}, "cu_seqlens_q[2] is 1000000000");
  Add(cases, "keys_too_wide", kBF16, {2}, 1, 257, 8).error = "a head size of at most 256";

  Add(cases, "waves", kBF16, {2000, 33, 1100}, 16, 128, 128).tier = Tier::kMedium;
  Add(cases, "wide_state", kBF16, {300, 33}, 2, 128, 128).tier = Tier::kMedium;
  Case& lasting = Add(cases, "long_memory", kF16, {3000}, 2, 128, 64);
  lasting.inputs[kG].fill = Pooled({Distribution::kUniform, -0.001F, 0, 2});
  lasting.tier = Tier::kMedium;
  Add(cases, "many_sequences", kF32, Lengths(66'000, 2), 1, 4, 4).tier = Tier::kMedium;
  Case& repeated = Add(cases, "repeats", kF16, Lengths(100, 40), 4, 16, 32);
  repeated.tier = Tier::kMedium;
  repeated.repeats = 500;
  Add(cases, "long_offsets", kBF16, Lengths(257, 1024), 8, 8, 1024).tier = Tier::kLarge;
  return cases;
}

const bool kRegistered = RegisterSuite({.op = "kda", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::kda
