// What holds for every registered operator.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "kernels/harness/rng.h"
#include "tests/kernels/devices.h"

namespace kernelserve {
namespace {

// "cpu_add", "gpu_add" and so on.
std::vector<std::string> DevicesAndOperators() {
  std::vector<std::string> names;
  for (const char* device : {"cpu_", "gpu_"}) {
    for (const OpDef* op : Registry::Global().Ops()) names.push_back(device + op->name);
  }
  return names;
}

class Operator : public OnDevice {
 protected:
  static const OpDef& op() { return **Registry::Global().FindOp(GetParam().substr(4)); }
  static const OpSuite& suite() { return **FindSuite(op().name); }
};

INSTANTIATE_TEST_SUITE_P(All, Operator, ::testing::ValuesIn(DevicesAndOperators()),
                         ParameterAsName);

TEST_P(Operator, PassesItsSelftest) {
  ASSERT_TRUE(FindSuite(op().name).ok());
  ExpectSuitePasses(suite());
}

int64_t OddSize(Rng& rng) {
  constexpr int64_t kOne = 1;
  return rng.Pick<int64_t>({0, 1, 2, 3, 64, 65'537, -1, kOne << 20, kOne << 22, (kOne << 31) + 1,
                            kOne << 32, kOne << 40, kOne << 44, kOne << 62,
                            std::numeric_limits<int64_t>::max(),
                            std::numeric_limits<int64_t>::min()});
}

template <typename Items>
auto& AnyOf(Rng& rng, Items& items) {
  return items[rng.Between(0, std::ssize(items) - 1)];
}

AttrValue OddValue(Rng& rng, const AttrDef& attr) {
  if (!attr.choices.empty() && !rng.OneIn(4)) return AnyOf(rng, attr.choices);
  return rng.Pick<AttrValue>({rng.OneIn(2), OddSize(rng), OddSize(rng), -0.5, 1e300, 1e-300,
                              std::nan(""), "", "i64", "\xff\n"});
}

// The same change wherever a size occurs, so that the call often stays valid.
void ReplaceSize(int64_t from, int64_t to, Case& test) {
  for (CaseInput& input : test.inputs) std::ranges::replace(input.spec.shape, from, to);
}

void Damage(Rng& rng, const OpDef& op, Case& test) {
  if (test.inputs.empty()) return;
  CaseInput& input = AnyOf(rng, test.inputs);
  Shape& shape = input.spec.shape;
  const int64_t kind = rng.Between(0, 11);
  if (kind == 0) {
    input.spec.dtype = static_cast<DType>(rng.Between(0, 10));
  } else if (kind == 1) {
    input.name = AnyOf(rng, op.inputs).name;
  } else if (kind == 2) {
    const InputDef& other = AnyOf(rng, op.inputs);
    test.inputs.push_back({other.name, {AnyOf(rng, other.dtypes), shape}});
  } else if (kind <= 4 && !op.attrs.empty()) {
    const AttrDef& attr = AnyOf(rng, op.attrs);
    test.attrs[attr.name] = OddValue(rng, attr);
  } else if (kind == 5 || shape.empty()) {
    shape.resize(rng.Between(0, kMaxRank + 1), 1);
  } else if (kind == 6) {
    AnyOf(rng, shape) = OddSize(rng);
  } else {
    ReplaceSize(AnyOf(rng, shape), OddSize(rng), test);
  }
}

bool IsAmount(double value) { return std::isfinite(value) && value >= 0; }

void ExpectSoundPlan(const Kernel& kernel, const Problem& problem, const DeviceInfo& device,
                     int64_t workspace_limit) {
  const Result<Plan> plan =
      PlanKernel(kernel, problem, device, {.workspace_limit = workspace_limit});
  if (plan.ok()) {
    EXPECT_TRUE(plan->launch && plan->workspace_bytes >= 0 && IsAmount(plan->estimated_seconds) &&
                (!plan->packing || plan->packing->bytes >= 0))
        << kernel.name << " plans " << plan->workspace_bytes << " bytes and "
        << plan->estimated_seconds << " s for " << problem.ToString();
    return;
  }
  const StatusCode code = plan.status().code();
  EXPECT_TRUE(code == StatusCode::kInvalidArgument || code == StatusCode::kResourceExhausted ||
              (code == StatusCode::kUnimplemented && kernel.priority != kPortablePriority))
      << kernel.name << " gives " << plan.status() << " for " << problem.ToString();
}

TEST_P(Operator, RefusesOrPlansDamagedCalls) {
  const std::vector<Case> cases = suite().cases();
  // An operator with few cases has few ways to go wrong.
  const int64_t calls = std::clamp<int64_t>(200 * std::ssize(cases), 4'000, 20'000);
  const DeviceInfo& info = device().info();
  Rng rng(1);
  int accepted = 0;
  for (int call = 0; call < calls && !HasFailure(); ++call) {
    Case test = AnyOf(rng, cases);
    for (int64_t n = rng.Between(1, 3); n > 0; --n) Damage(rng, op(), test);
    const Result<Problem> problem = MakeProblem(op(), test);
    if (!problem.ok()) {
      EXPECT_EQ(problem.status().code(), StatusCode::kInvalidArgument) << problem.status();
      EXPECT_TRUE(problem.status().message().starts_with(op().name + ": ")) << problem.status();
      continue;
    }
    ++accepted;
    EXPECT_TRUE(IsAmount(problem->cost.flops) && IsAmount(problem->cost.bytes))
        << problem->ToString();
    for (const Kernel* kernel : Registry::Global().Kernels(op().name, info)) {
      ExpectSoundPlan(*kernel, *problem, info,
                      rng.Pick<int64_t>({0, 1 << 20, PlanOptions().workspace_limit}));
    }
  }
  // Otherwise one side of the property goes untested.
  EXPECT_GT(accepted, calls / 50);
  EXPECT_LT(accepted, calls - calls / 50);
}

TEST(Suites, NameEachCaseOnce) {
  for (const OpSuite& suite : Suites()) {
    std::set<std::string> names;
    for (const Case& test : suite.cases()) {
      EXPECT_TRUE(names.insert(test.name).second) << suite.op << " repeats " << test.name;
    }
  }
}

}  // namespace
}  // namespace kernelserve
