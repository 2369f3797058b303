// Every operator's validation, planning and CPU kernel. An input chooses one of the selftest's
// cases, and changes to its shapes, dtypes, attributes and elements.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/core/registry.h"
#include "kernels/harness/run_call.h"
#include "tests/fuzz/fuzzer.h"

namespace kernelserve::fuzz {
namespace {

// Larger calls are planned, and not run.
constexpr double kMaxRunBytes = 1 << 16;
constexpr double kMaxRunFlops = 1 << 20;
constexpr int64_t kMaxRunWorkspace = 1 << 24;

const std::vector<OpCase>& Cases() {
  static const std::vector<OpCase> cases = SmallestCases(64);
  return cases;
}

class Changer {
 public:
  explicit Changer(std::string_view input)
      : rng_(reinterpret_cast<const uint8_t*>(input.data()), input.size()) {}

  OpCase MakeCase() {
    OpCase call = Cases()[rng_.ConsumeIntegral<uint16_t>() % Cases().size()];
    for (int left = rng_.ConsumeIntegralInRange(0, 6); left > 0; --left) Change(call);
    return call;
  }

  // Indices, lengths and offsets are data too.
  void ChangeElements(const HostTensors& inputs) {
    for (const auto& [name, tensor] : inputs) {
      const int64_t elements = tensor.spec().elements();
      if (elements == 0 || !rng_.ConsumeBool()) continue;
      const int64_t size = SizeOf(tensor.spec().dtype);
      const int64_t value = Integer();
      std::memcpy(tensor.data() + (Below(elements) * size), &value, size);
    }
  }

 private:
  size_t Below(size_t bound) { return rng_.ConsumeIntegralInRange<size_t>(0, bound - 1); }
  auto& Pick(auto& list) { return list[Below(list.size())]; }

  // Mostly small, else beside a power of two.
  int64_t Integer() {
    if (Below(4) != 3) return rng_.ConsumeIntegralInRange(-2, 40);
    return static_cast<int64_t>((uint64_t{1} << Below(64)) + Below(3) - 1);
  }

  AttrValue Value(const AttrDef& attr) {
    if (!attr.choices.empty()) return Pick(attr.choices);
    if (attr.type == AttrType::kBool) return rng_.ConsumeBool();
    if (attr.type == AttrType::kInt) return Integer();
    if (attr.type != AttrType::kFloat) return rng_.ConsumeRandomLengthString(24);
    using Range = std::numeric_limits<double>;
    return rng_.PickValueInArray({0.0, -1.0, 0.5, 3.0, 1e-300, 1e30, 1e300, Range::infinity(),
                                  -Range::infinity(), Range::quiet_NaN()});
  }

  void Change(OpCase& call) {
    const OpDef& op = *call.op;
    Case& test = call.test;
    const size_t kind = Below(10);
    if (kind < 2 && !op.attrs.empty()) {
      const AttrDef& attr = Pick(op.attrs);
      test.attrs[attr.name] = Value(attr);
    } else if (kind == 2 && !op.outputs.empty()) {
      test.outputs.push_back(Pick(op.outputs).name);
    } else if (kind == 3 && !op.inputs.empty()) {
      const InputDef& def = Pick(op.inputs);
      const Shape shape = test.inputs.empty() ? Shape() : Pick(test.inputs).spec.shape;
      const auto is_it = [&](const CaseInput& input) { return input.name == def.name; };
      if (std::erase_if(test.inputs, is_it) == 0) {
        test.inputs.push_back({def.name, {Pick(def.dtypes), shape}});
      }
    } else if (!test.inputs.empty()) {
      ChangeSpec(op, test, Pick(test.inputs));
    }
  }

  void ChangeSpec(const OpDef& op, Case& test, CaseInput& input) {
    Shape& shape = input.spec.shape;
    const size_t kind = Below(8);
    if (kind == 0) {
      input.spec.dtype = Pick(op.inputs[op.InputIndex(input.name)].dtypes);
    } else if (kind == 1 || shape.empty()) {
      shape.insert(shape.begin() + static_cast<int>(Below(shape.size() + 1)), Integer());
    } else if (kind == 2) {
      shape.erase(shape.begin() + static_cast<int>(Below(shape.size())));
    } else if (kind == 3) {
      Pick(shape) = Integer();
    } else {
      // Sizes that were equal stay so, which gets past the checks that they match.
      const int64_t before = Pick(shape);
      const int64_t after = Integer();
      for (CaseInput& each : test.inputs) std::ranges::replace(each.spec.shape, before, after);
    }
  }

  FuzzedDataProvider rng_;
};

// A case's own values, such as page tables, suit its own shapes alone.
void RefillChangedInputs(Case& test, const OpDef& op) {
  const auto original = std::ranges::find_if(
      Cases(), [&](const OpCase& each) { return each.op == &op && each.test.name == test.name; });
  for (CaseInput& input : test.inputs) {
    const auto is_same = [&](const CaseInput& was) {
      return was.name == input.name && was.spec == input.spec;
    };
    if (std::ranges::none_of(original->test.inputs, is_same)) {
      input.fill = [](int64_t index) { return static_cast<double>(index % 3); };
    }
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  static const std::unique_ptr<Device> device = MakeCpuDevice();
  Changer changer(input);
  OpCase call = changer.MakeCase();
  const Result<Problem> problem = MakeProblem(*call.op, call.test);
  RequirePlainAnswer(problem.status());
  if (!problem.ok()) return;
  double bytes = InputBytes(call.test);
  for (const std::optional<TensorSpec>& output : problem->outputs) {
    if (!output) continue;
    Require(output->Validate().ok(), problem->ToString() + ": an output is not valid");
    bytes += static_cast<double>(output->bytes());
  }

  const Result<PlannedKernel> planned = Registry::Global().Select(*problem, device->info());
  RequirePlainAnswer(planned.status().WithContext(problem->ToString()));
  if (!planned.ok()) return;
  const Plan& plan = planned->plan;
  Require(plan.workspace_bytes >= 0 && std::isfinite(plan.estimated_seconds),
          problem->ToString() + ": the plan's workspace or estimate is absurd");
  if (bytes > kMaxRunBytes || problem->cost.flops > kMaxRunFlops ||
      plan.workspace_bytes > kMaxRunWorkspace || plan.estimated_seconds > 1) {
    return;
  }

  RefillChangedInputs(call.test, *call.op);
  const HostTensors inputs = MakeInputs(call.test);
  changer.ChangeElements(inputs);
  const Status ran = RunCall(*device, BindInputs(*problem, ViewsOf(inputs))).status();
  RequirePlainAnswer(ran.WithContext(problem->ToString()));
}

// Each operator's smallest case, as it is and changed. The provider takes numbers from the input's
// end.
std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (size_t i = 0; i < Cases().size(); ++i) {
    if (i > 0 && Cases()[i].op == Cases()[i - 1].op) continue;
    for (const char changes : {'\0', '\2'}) {
      seeds.push_back(std::string(10, '\5') + changes + static_cast<char>(i) +
                      static_cast<char>(i >> 8));
    }
  }
  return seeds;
}

}  // namespace kernelserve::fuzz
