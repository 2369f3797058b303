// Holds each operator's RowRule against its reference, on the operator's own cases.
#include "kernels/core/rows.h"

#include <gmock/gmock.h>

#include <cstring>
#include <numeric>
#include <set>

#include "kernels/harness/fills.h"
#include "kernels/harness/run_call.h"
#include "tests/kernels/devices.h"

namespace kernelserve {
namespace {

// A case whose inputs are cut into rows wherever its operator's rule allows.
struct Batch {
  const OpSuite* suite = nullptr;
  Case test;
  Problem problem;
  uint32_t batched = 0;
  int64_t rows = 0;

  bool is_batched(const std::string& input) const {
    return (batched >> problem.op->InputIndex(input) & 1U) != 0;
  }
};

std::optional<Batch> BatchOf(const OpSuite& suite, const OpDef& op, const Case& test) {
  constexpr double kMostWork = 3e7;
  if (test.tier != Tier::kSmall || !test.error.empty()) return std::nullopt;
  Batch batch = {&suite, test, *MakeProblem(op, test)};
  const Problem& problem = batch.problem;
  for (int i = 0; i < std::ssize(op.inputs); ++i) {
    if (!problem.has_input(i) || RowUseOf(problem, i) == RowUse::kWhole) continue;
    if (problem.input(i).dim(0) < 2) continue;
    batch.batched |= 1U << i;
    batch.rows = problem.input(i).dim(0);
  }
  if (batch.batched == 0 || problem.cost.flops + (30 * problem.cost.bytes) > kMostWork ||
      problem.output(0).elements() == 0 ||
      !CheckKeepsRowsApart(problem, batch.batched, batch.rows).ok()) {
    return std::nullopt;
  }
  return batch;
}

// Cases differ here by which inputs they have and their ranks, and by which attributes.
std::string FormOf(const Batch& batch) {
  std::string form = StrCat(batch.batched);
  for (const CaseInput& input : batch.test.inputs) form += StrCat(input.name, input.spec.rank());
  for (const auto& [name, value] : batch.test.attrs) {
    form += name + (std::holds_alternative<double>(value) ? "" : AttrToString(value));
  }
  return form + StrCat(batch.test.outputs.size());
}

// The cheapest case of each form, for every operator that has a rule.
std::vector<Batch> FindBatches() {
  std::vector<Batch> batches;
  for (const OpSuite& suite : Suites()) {
    const OpDef& op = **Registry::Global().FindOp(suite.op);
    if (!op.rows) continue;
    std::map<std::string, Batch> by_form;
    for (const Case& test : suite.cases()) {
      const std::optional<Batch> batch = BatchOf(suite, op, test);
      if (!batch) continue;
      Batch& known = by_form.try_emplace(FormOf(*batch), *batch).first->second;
      if (batch->problem.cost.bytes < known.problem.cost.bytes) known = *batch;
    }
    EXPECT_FALSE(by_form.empty()) << op.name << " has a row rule, but no small case that tries it";
    for (auto& [form, batch] : by_form) batches.push_back(std::move(batch));
  }
  return batches;
}

const std::vector<Batch>& AllBatches() {
  static const std::vector<Batch> batches = FindBatches();
  return batches;
}

// The batch's inputs, with only these rows, in this order.
HostTensors WithRows(const Batch& batch, const std::vector<int64_t>& rows) {
  HostTensors inputs = MakeInputs(batch.test);
  for (auto& [name, whole] : inputs) {
    if (!batch.is_batched(name)) continue;
    TensorSpec spec = whole.spec();
    const int64_t bytes = spec.bytes() / std::exchange(spec.shape[0], std::ssize(rows));
    HostTensor part(spec);
    for (size_t i = 0; i < rows.size(); ++i) {
      std::memcpy(part.data() + (i * bytes), whole.data() + (rows[i] * bytes), bytes);
    }
    whole = std::move(part);
  }
  return inputs;
}

Result<HostCall> CallOn(const Batch& batch, const HostTensors& inputs) {
  return MakeCall(batch.suite->op, ViewsOf(inputs), batch.test.attrs, batch.test.outputs);
}

// The reference's values of one row of the batch, in all outputs.
std::vector<double> ReferenceRow(const Batch& batch, const HostCall& call, int64_t row,
                                 int64_t rows) {
  std::vector<double> values;
  for (const ResultDef& result : ResultsOf(call.problem)) {
    const int64_t size = result.spec.elements() / rows;
    if (size == 0) continue;
    const int64_t run = RowLength(result.spec);
    std::vector<int64_t> runs(CeilDiv(size, run));
    std::iota(runs.begin(), runs.end(), row * size / run);
    const std::vector<double> found =
        batch.suite->reference({call.problem, call.inputs, Arithmetic::kExact, result.name, runs});
    const auto first = found.begin() + (row * size % run);
    values.insert(values.end(), first, first + size);
  }
  return values;
}

// A rule that refused an option would pass the other tests, since they would leave its cases out.
TEST(RowRules, HoldWithTheOptionsOfLanguageModels) {
  std::set<std::string> tried;
  for (const Batch& batch : AllBatches()) {
    const std::string op = batch.suite->op + " ";
    for (const CaseInput& input : batch.test.inputs) tried.insert(op + input.name);
    for (const auto& [name, value] : batch.test.attrs) tried.insert(op + name);
  }
  EXPECT_THAT(tried, ::testing::IsSupersetOf(
                         {"gemm b_scale", "gemm precision", "moe w_gate_up_scale", "moe down_bias",
                          "moe gate_up_bias", "moe shared_down_scale", "moe precision",
                          "attention sinks", "attention bias", "attention value_dim", "rope latent",
                          "topk_sigmoid bias", "topk_sigmoid topk_groups"}));
}

TEST(RowRules, ARowAloneGivesWhatItGivesAmongOthers) {
  for (const Batch& batch : AllBatches()) {
    SCOPED_TRACE(batch.suite->op + " " + batch.test.name);
    EXPECT_TRUE(CheckMayKeepRowsApart(*batch.problem.op, batch.test.attrs, batch.batched).ok());
    const HostTensors all = MakeInputs(batch.test);
    const int64_t last = batch.rows - 1;
    const std::vector<double> wanted = ReferenceRow(batch, *CallOn(batch, all), last, batch.rows);
    // Alone, and then in the middle of a batch of another size.
    for (const std::vector<int64_t>& rows : {std::vector{last}, {0, last, 0}}) {
      const HostTensors some = WithRows(batch, rows);
      const Result<HostCall> call = CallOn(batch, some);
      ASSERT_TRUE(call.ok()) << call.status();
      EXPECT_THAT(ReferenceRow(batch, *call, std::ssize(rows) / 2, std::ssize(rows)),
                  ::testing::Pointwise(::testing::NanSensitiveDoubleEq(), wanted));
    }
  }
}

class RowsOnDevice : public OnDevice {};

// A kernel that multiplied a neighbour's row by zero, to leave it out, would fail here.
TEST_P(RowsOnDevice, NanInOtherRowsChangesNothing) {
  for (const Batch& batch : AllBatches()) {
    SCOPED_TRACE(batch.suite->op + " " + batch.test.name);
    const HostTensors inputs = WithRows(batch, {0, batch.rows - 1, 0});
    const Result<HostCall> made = CallOn(batch, inputs);
    ASSERT_TRUE(made.ok()) << made.status();
    const HostCall& call = *made;
    const Result<CallResults> clean = RunCall(device(), call);
    ASSERT_TRUE(clean.ok()) << clean.status();
    for (const auto& [name, input] : inputs) {
      const TensorSpec& spec = input.spec();
      if (!batch.is_batched(name) || !IsFloat(spec.dtype)) continue;
      for (int64_t i = 0; i < spec.elements(); ++i) {
        if (i * 3 / spec.elements() != 1) StoreElement(input.data(), spec.dtype, i, kNaN);
      }
    }
    const Result<CallResults> poisoned = RunCall(device(), call);
    // The server runs each call alone after such a report.
    if (poisoned.status().code() == StatusCode::kInvalidArgument) continue;
    ASSERT_TRUE(poisoned.ok()) << poisoned.status();
    for (const auto& [name, output] : clean->results) {
      const int64_t bytes = output.spec().bytes() / 3;
      EXPECT_EQ(
          std::memcmp(output.data() + bytes, poisoned->results.at(name).data() + bytes, bytes), 0)
          << name << " of " << clean->kernel;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, RowsOnDevice, ::testing::Values("cpu", "gpu"), ParameterAsName);

TEST(RowRules, RefuseWhatMixesRows) {
  const auto check = [](const char* name, const NamedSpecs& inputs, const Attrs& attrs = {}) {
    const OpDef& op = **Registry::Global().FindOp(name);
    const Status early = CheckMayKeepRowsApart(op, attrs, 1);
    if (!early.ok()) return "at once: " + std::string(early.message());
    return std::string(CheckKeepsRowsApart(*MakeProblem(op, inputs, attrs), 1, 4).message());
  };
  const auto f32 = [](Shape shape) { return TensorSpec{DType::kF32, std::move(shape)}; };
  const NamedSpecs matrix = {{"x", f32({4, 6})}};
  using ::testing::HasSubstr;
  using ::testing::StartsWith;
  EXPECT_EQ(check("softmax", matrix), "");
  EXPECT_THAT(check("softmax", {{"x", f32({4})}}), StartsWith("softmax: it mixes the rows"));
  EXPECT_THAT(check("softmax", matrix, {{"axis", int64_t{0}}}), StartsWith("at once"));
  EXPECT_THAT(check("sum", matrix), StartsWith("at once"));
  EXPECT_THAT(check("dropout", matrix, {{"seed", int64_t{1}}}), StartsWith("at once"));
  EXPECT_THAT(check("batch_norm", matrix), StartsWith("at once"));
  EXPECT_THAT(check("reshape", matrix, {{"shape", "4,6"}}), HasSubstr("starts with -1"));
  EXPECT_EQ(check("reshape", matrix, {{"shape", "-1,3"}}), "");
  EXPECT_THAT(check("reshape", matrix, {{"shape", "-1,4"}}), HasSubstr("does not divide"));
  EXPECT_THAT(check("transpose", matrix), StartsWith("transpose: it mixes"));
  EXPECT_EQ(check("add", {{"a", f32({4, 6})}, {"b", f32({1, 6})}}), "");
  EXPECT_THAT(check("add", {{"a", f32({4, 6})}, {"b", f32({4, 6})}}), HasSubstr("axis too"));
  EXPECT_THAT(check("add", {{"a", f32({4})}, {"b", f32({3, 1})}}), HasSubstr("rows of input 'a'"));
  EXPECT_THAT(check("gemm", {{"a", f32({4, 6})}, {"b", f32({4, 6})}}, {{"trans_a", true}}),
              StartsWith("gemm: it mixes"));
  EXPECT_THAT(check("gemm", {{"a", f32({4, 6})},
                             {"b", f32({6, 2})},
                             {"c", f32({3, 4, 2})},
                             {"c_index", {DType::kI32, {}}}}),
              StartsWith("gemm: it mixes"));
  // The three axes of this b are those of one matrix.
  EXPECT_EQ(check("gemm",
                  {{"a", f32({4, 6, 32})},
                   {"b", {DType::kU8, {4, 1, 16}}},
                   {"b_scale", {DType::kU8, {4, 1}}}},
                  {{"trans_b", true}}),
            "");
  EXPECT_THAT(check("sample", {{"logits", f32({4, 6})}, {"seed", {DType::kI64, {1}}}}),
              HasSubstr("a seed for each row"));
}

}  // namespace
}  // namespace kernelserve
