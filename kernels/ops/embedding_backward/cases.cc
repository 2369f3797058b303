#include <algorithm>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/embedding_backward/op.h"

namespace kernelserve::embedding_backward {
namespace {

using enum DType;

std::vector<double> Reference(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const Rounding round(request);
  const int64_t width = problem.input(kDOut).dim(-1);
  std::vector<double> sums(request.rows.size() * width);
  for (int64_t token = 0; token < problem.input(kIds).elements(); ++token) {
    const auto id = static_cast<int64_t>(request.Load(kIds, token));
    const auto row = std::ranges::lower_bound(request.rows, id);
    if (row == request.rows.end() || *row != id) continue;
    if (problem.has_attr("padding_idx") && id == problem.GetInt("padding_idx")) continue;
    for (int64_t i = 0; i < width; ++i) {
      double& sum = sums[(row - request.rows.begin()) * width + i];
      sum = round.F32(sum + request.Load(kDOut, token * width + i));
    }
  }
  return sums;
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  const auto add = [&](const char* name, const TensorSpec& d_out, int64_t rows,
                       DType index = kI32) -> Case& {
    const TensorSpec ids = {index, {d_out.shape.begin(), d_out.shape.end() - 1}};
    return AddCase(cases, name,
                   {{"d_out", d_out}, {"ids", ids, Integers(1, 0, std::max<int64_t>(rows - 1, 0))}},
                   {{"num_embeddings", rows}});
  };
  for (const DType dtype : FloatDTypes()) {
    add("repeats", {dtype, {3, 37, 24}}, 50, kI64);
    add("few_rows", {dtype, {700, 13}}, 3);
  }
  add("several_runs", {kF32, {1100, 1}}, 40);
  add("wide", {kBF16, {5, 300}}, 4).attrs["out_dtype"] = "f32";
  add("narrowed", {kF32, {64, 8}}, 1).attrs["out_dtype"] = "bf16";
  add("one_token", {kF32, {9}}, 4);
  // What the padding's tokens hold has no effect, even where they fill a chunk of the sums.
  Case& padded = add("padding", {kF32, {90, 8}}, 5);
  padded.attrs["padding_idx"] = 2;
  padded.inputs[kIds].fill = [](int64_t i) { return i < 30 ? i % 2 * 3 : 2; };
  padded.inputs[kDOut].fill = NaNFrom(int64_t{30} * 8, Random({}));
  add("no_tokens", {kF32, {0, 8}}, 3);
  add("no_rows", {kF32, {0, 4}}, 0);
  add("no_columns", {kF32, {4, 0}}, 3);
  add("vocabulary", {kBF16, {4, 1500, 512}}, 70'000).tier = Tier::kMedium;
  add("pairs", {kBF16, {300, 300, 128}}, 66).tier = Tier::kMedium;
  add("long_table", {kBF16, {4096, 4096}}, 530'000).tier = Tier::kLarge;
  add("long_input", {kBF16, {530'000, 4096}}, 4096).tier = Tier::kLarge;

  for (const int64_t id : {int64_t{-1}, int64_t{3}, int64_t{1} << 40}) {
    Case& bad = add(StrCat("bad_id", id).c_str(), {kF32, {4, id < 0 ? 0 : 8}}, 3, kI64);
    bad.inputs[kIds].fill = Values({0, 1, static_cast<double>(id), 2});
    bad.error = StrCat("input 'ids' holds ", id, " at position 2; expected one of the 3 rows");
  }
  const auto add_bad = [&](const char* name, const char* error) -> Case& {
    Case& bad = add(name, {kF32, {4, 8}}, 3);
    bad.error = error;
    return bad;
  };
  add_bad("no_size", "attribute 'num_embeddings' must give").attrs.clear();
  add_bad("bad_padding", "attribute 'padding_idx' is 3").attrs["padding_idx"] = 3;
  add_bad("bad_shape", "input 'ids' is i32[5]").inputs[kIds].spec.shape = {5};
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "embedding_backward", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::embedding_backward
