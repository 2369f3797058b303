#include <algorithm>
#include <array>
#include <utility>

#include "kernels/harness/fills.h"
#include "kernels/ops/elementwise/integer_cases.h"
#include "kernels/ops/elementwise/op.h"
#include "kernels/ops/elementwise/reference.h"

namespace kernelserve::elementwise {
namespace {

using enum DType;
using Cases = std::vector<Case>;

// The first kModest keep every step of a derivative within f32's range.
constexpr std::array kSpecial = {0.0, 1.0, -1.0, 2.0, -30.0, kNaN, kInf, -kInf, 6e4, 3e38, 1e-39};
constexpr int64_t kModest = 6;

Fill Positive() { return Random({Distribution::kUniform, 3, 0.1F, 7}); }

// Calls on inputs of one shape: every dtype, empty and odd sizes, and the bigger tiers.
void AddSizes(Cases& cases, const std::vector<CaseInput>& inputs, const Attrs& attrs = {}) {
  const auto add = [&](DType dtype, const Shape& shape, Tier tier = Tier::kSmall) {
    Case& test = AddCase(cases, "same", inputs, attrs);
    for (CaseInput& input : test.inputs) input.spec = {dtype, shape};
    test.name = "same_" + SpecName({dtype, shape});
    test.tier = tier;
  };
  for (const DType dtype : {kF32, kF16, kBF16}) add(dtype, {67, 37});
  add(kF32, {});
  add(kBF16, {3, 0, 5});
  add(kBF16, {2051, 4099}, Tier::kMedium);
  add(kF32, {1024, 2048}, Tier::kMedium);
  cases.back().repeats = 500;
  add(kBF16, {65'539, 32'771}, Tier::kLarge);
}

// Each special value of the first input with each of the second.
void AddSpecial(Cases& cases, const std::vector<CaseInput>& inputs, const char* name, int64_t count,
                const Attrs& attrs = {}) {
  for (const DType dtype : {kF32, kF16}) {
    std::vector<CaseInput> special = inputs;
    for (CaseInput& input : special) input.spec = {dtype, {count, count}};
    special.back().fill = [=](int64_t i) { return kSpecial.at(i % count); };
    special.front().fill = [=](int64_t i) { return kSpecial.at(i / count); };
    AddCase(cases, StrCat("special_", name), special, attrs);
  }
}

Cases BinaryCases(const std::string& op) {
  Cases cases;
  const Fill a = op == "pow" ? Positive() : nullptr;
  const Fill b = op == "div" ? Positive() : nullptr;
  AddSizes(cases, {{"a", {}, a}, {"b", {}, b}});
  AddSpecial(cases, {{"a"}, {"b"}}, "values", kSpecial.size());
  const auto add = [&](const char* name, DType dtype, const Shape& left,
                       const Shape& right) -> Case& {
    return AddCase(cases, name, {{"a", {dtype, left}, a}, {"b", {dtype, right}, b}});
  };
  add("bias", kBF16, {37, 64}, {64});
  add("odd_bias", kF32, {37}, {5, 37});
  add("outer", kF16, {19, 1}, {1, 23});
  add("scalar_left", kF32, {}, {1031});
  add("scalar_right", kBF16, {1031}, {});
  add("empty", kF32, {1, 5}, {0, 1});
  add("every_axis", kF32, {2, 1, 3, 1, 2, 1, 3, 1}, {1, 3, 1, 2, 1, 3, 1, 8});
  add("to_f32", kBF16, {9, 8}, {8}).attrs = {{"out_dtype", "f32"}};
  add("long_batch", kF32, {70'001, 1, 1}, {2}).tier = Tier::kMedium;
  add("bias", kBF16, {65'539, 32'771}, {32'771}).tier = Tier::kLarge;
  add("mismatch", kF32, {2, 3}, {4}).error = "input 'b' is f32[4]; expected a shape that";
  if (op != "div" && op != "pow") AddIntegerCases(cases, op);
  if (op == "equal" || op == "less") {
    std::erase_if(cases, [](const Case& test) { return test.attrs.contains("out_dtype"); });
    for (const DType dtype : {kBF16, kU8, kBool}) {
      const Fill few = Values({-0.0, 0, 1, 200, -1, kNaN, -kInf});
      AddCase(cases, "few", {{"a", {dtype, {7, 1}}, few}, {"b", {dtype, {7}}, few}});
    }
  }
  if (op == "pow") {
    AddCase(cases, "whole_powers", {{"a", {kF32, {9, 9}}}, {"b", {kF32, {9}}, Integers(1, 0, 3)}});
  }
  return cases;
}

Cases DivisionCases(const std::string& op) {
  Cases cases;
  AddIntegerCases(cases, op);
  AddCase(cases, "by_zero",
          {{"a", {kI32, {3, 600}}}, {"b", {kI32, {600}}, Except(Constant(2), {{333, 0}})}})
      .error = "input 'b' holds 0 at position 333";
  return cases;
}

Cases WhereCases() {
  Cases cases;
  const auto add = [&](const char* name, DType dtype, const Shape& condition, const Shape& a,
                       const Shape& b) -> Case& {
    return AddCase(cases, StrCat(name, "_", dtype),
                   {{"condition", {kBool, condition}, Integers(1, 0, 1)},
                    {"a", {dtype, a}, Except(Integers(2, -250, 250), {{3, kNaN}})},
                    {"b", {dtype, b}, Integers(3, -250, 250)}});
  };
  for (const DType dtype : {kU8, kBF16, kF32, kI64}) {
    add("same", dtype, {67, 37}, {67, 37}, {67, 37});
    add("scalar", dtype, {33}, {}, {33});
    add("each_its_own", dtype, {5, 1, 1}, {7, 1}, {12});
  }
  add("odd_rows", kI32, {9, 7}, {7}, {9, 1});
  add("empty", kF32, {1, 5}, {}, {0, 1});
  add("mismatch", kF32, {2, 1}, {3}, {4}).error = "with that of 'condition' and 'a', [2,3]";
  add("waves", kBF16, {4099}, {4100, 4099}, {}).tier = Tier::kMedium;
  add("long_offsets", kU8, {32'771}, {65'539, 32'771}, {}).tier = Tier::kLarge;
  return cases;
}

Cases IsInCases() {
  Cases cases;
  const auto add = [&](DType dtype, const Shape& x, const TensorSpec& values) -> Case& {
    return AddCase(cases, SpecName(values),
                   {{"x", {dtype, x}, Integers(1, -2, 6)}, {"values", values, Integers(2, -2, 6)}});
  };
  for (const DType dtype : IndexDTypes()) {
    for (const Shape& values : std::vector<Shape>{{}, {0}, {3}})
      add(dtype, {67, 5}, {kI64, values});
    add(dtype, {}, {kI32, {2, 2}});
  }
  add(kI32, {0}, {kI32, {3}});
  add(kI32, {67}, {kI64, {1}}).inputs[1].fill = Constant(0x1p32 + 1);
  add(kI32, {4100, 4099}, {kI32, {3}}).tier = Tier::kMedium;
  return cases;
}

Cases ClampCases() {
  Cases cases;
  const Attrs bounds = {{"min", -0.3}, {"max", 1}};
  AddSizes(cases, {{"x"}}, bounds);
  AddSpecial(cases, {{"x"}}, "values", kSpecial.size(), bounds);
  AddSpecial(cases, {{"x"}}, "above", kSpecial.size(), {{"min", 0}});
  AddCase(cases, "to_f32", {{"x", {kBF16, {99}}}}, {{"max", 0.1}, {"out_dtype", "f32"}});
  for (const DType dtype : {kF32, kI32, kI64}) {
    const CaseInput x = {"x", {dtype, {9, 31}}, Integers(1, -9, 9)};
    AddCase(cases, "both", {x}, {{"min", -1}, {"max", 5}});
    AddCase(cases, "below", {x}, {{"max", -2}});
    AddCase(cases, "crossed", {x}, {{"min", 3}, {"max", 2}});
  }
  const CaseInput x = {"x", {kI32, {4}}};
  AddCase(cases, "no_bound", {x}).error = "attribute 'min' is missing; expected it, 'max' or both";
  AddCase(cases, "fraction", {x}, {{"min", 0.5}}).error = "'min' is 0.5; expected a whole number";
  AddCase(cases, "too_far", {x}, {{"max", 0x1p31}}).error = "to 2147483647, as 'x' is i32";
  return cases;
}

// Where the 16-bit forms are weakest, with no large result to hide behind.
void AddApproximationCases(Cases& cases, const std::string& op, const std::string& prefix = "",
                           const Attrs& attrs = {}) {
  const auto add = [&](const char* name, const TensorSpec& spec, const Fill& fill) {
    AddCase(cases, prefix + name, {{"x", spec, fill}}, attrs);
  };
  for (const auto& [dtype, step] : {std::pair{kF16, 0x1p-11}, {kBF16, 0x1p-8}}) {
    if (op == "log") add("near_one", {dtype, {3}}, Values({1 - step, 1, 1 + (2 * step)}));
    if (op == "gelu" || op == "sigmoid" || op == "silu") {
      add("tail", {dtype, {200}}, Random({Distribution::kUniform, 3, -6, 7}));
    }
  }
  add("extremes", {kBF16, {7}}, Values({0, -1, kNaN, kInf, 1e-39, -88, -3e38}));
}

Cases UnaryCases(const std::string& op) {
  Cases cases;
  const Fill x = op == "log" || op == "sqrt" ? Positive() : nullptr;
  AddSizes(cases, {{"x", {}, x}});
  AddSpecial(cases, {{"x"}}, "values", kSpecial.size());
  AddApproximationCases(cases, op);
  if (op == "gelu") AddApproximationCases(cases, op, "tanh_", {{"approximate", "tanh"}});
  AddCase(cases, "to_f32", {{"x", {kBF16, {9, 31}}, x}}, {{"out_dtype", "f32"}});
  AddCase(cases, "integers", {{"x", {kI32, {4}}}}).error = "input 'x' has dtype i32";
  if (op == "gelu") AddCase(cases, "tanh", {{"x", {kF32, {500}}}}, {{"approximate", "tanh"}});
  return cases;
}

Cases BackwardCases() {
  Cases cases;
  AddSizes(cases, {{"x"}, {"d_out"}}, {{"activation", "relu"}});
  const std::vector<CaseInput> inputs = {{"x", {kF32, {1001}}}, {"d_out", {kF32, {1001}}}};
  for (const char* name : {"relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"}) {
    AddCase(cases, name, inputs, {{"activation", name}});
    AddSpecial(cases, inputs, name, kModest, {{"activation", name}});
  }
  AddCase(cases, "unnamed", inputs).error = "attribute 'activation' is missing";
  return cases;
}

Cases CastCases() {
  Cases cases;
  AddSizes(cases, {{"x"}}, {{"out_dtype", "f16"}});
  const Fill floats = Values({0, -0.5, 1.9, -1.9, 255.5, 300, 7e4, 3e9, -3e9, 1e30, kNaN, -kInf});
  // 2^24 + 1 and 2^40 + 1 would not survive a trip through f32.
  const Fill integers =
      Values({0, 1, -1, 255, 256, 257, -129, 7e4, 0x1p24 + 1, 0x1p31, 0x1p40 + 1, -0x1p40});
  for (const DType from : MaskDTypes()) {
    for (const DType to : MaskDTypes()) {
      AddCase(cases, StrCat("to_", to), {{"x", {from, {12}}, IsFloat(from) ? floats : integers}},
              {{"out_dtype", StrCat(to)}});
    }
  }
  AddCase(cases, "to_nothing", {{"x", {kF32, {4}}}}).error = "attribute 'out_dtype' is missing";
  return cases;
}

Cases DropoutCases() {
  Cases cases;
  AddSizes(cases, {{"x"}}, {{"p", 0.3}, {"seed", 12345}});
  AddSpecial(cases, {{"x"}}, "values", kSpecial.size(), {{"seed", 0}});
  const CaseInput x = {"x", {kF32, {301}}};
  const CaseInput seed = {"seed", {kI64, {}}, Constant(0x1p40 + 7)};
  AddCase(cases, "i64_seed", {x, seed});
  AddCase(cases, "i32_seed", {{"x", {kBF16, {9, 64}}}, {"seed", {kI32, {1}}, Constant(-3)}});
  AddCase(cases, "unused_seed", {x, seed}, {{"training", false}});
  AddCase(cases, "no_seed", {x}).error = "'seed' is missing";
  AddCase(cases, "two_seeds", {x, seed}, {{"seed", 1}}).error = "expected only one";
  AddCase(cases, "long_seed", {x, {"seed", {kI64, {2}}}}).error = "expected one element";
  AddCase(cases, "none", {x}, {{"p", 0.0}});
  AddCase(cases, "all", {x}, {{"p", 1.0}, {"seed", -1}});
  AddCase(cases, "not_training", {x}, {{"training", false}});
  AddCase(cases, "bad_p", {x}, {{"p", 1.5}}).error = "'p' is 1.5; expected a probability";
  return cases;
}

Cases UpdateCases(bool adam) {
  Cases cases;
  const TensorSpec spec = {kF32, {9, 31}};
  std::vector<CaseInput> inputs = {
      {"param", spec}, {"grad", spec}, {adam ? "exp_avg" : "momentum_buffer", spec}};
  if (adam) inputs.push_back({"exp_avg_sq", spec, Positive()});
  const Attrs usual =
      adam ? Attrs{{"lr", 0.1}, {"step", 3}} : Attrs{{"lr", 0.1}, {"momentum", 0.9}};
  AddSizes(cases, inputs, usual);
  const auto add = [&](const char* name, Attrs attrs = {}) -> Case& {
    attrs.insert(usual.begin(), usual.end());
    return AddCase(cases, name, inputs, attrs);
  };
  add("decay", {{"weight_decay", 0.25}});
  add("mixed_dtypes").inputs[kParam].spec.dtype = kBF16;
  add("nan").inputs[kGrad].fill = Except(Random({}), {{7, kNaN}});
  add("negative_rate", {{"lr", -1.0}}).error = "attribute 'lr' is -1";
  Case& mismatch = add("mismatch");
  mismatch.inputs[kGrad].spec.shape = {31};
  mismatch.error = "input 'grad' is f32[31]; expected shape that of param = [9,31]";
  if (adam) {
    add("decoupled", {{"weight_decay", 0.25}, {"decoupled_weight_decay", true}});
    Case& first = add("first_step", {{"step", 1}});
    first.inputs[kFirstMoment].fill = first.inputs[kSecondMoment].fill = Constant(0);
    add("step_zero", {{"step", 0}}).error = "attribute 'step' is 0";
    add("bad_beta", {{"beta2", 1.0}}).error = "attribute 'beta2' is 1";
    return cases;
  }
  add("nesterov", {{"nesterov", true}});
  add("plain", {{"momentum", 0.0}}).inputs.pop_back();
  Case& missing = add("no_buffer");
  missing.inputs.pop_back();
  missing.error = "input 'momentum_buffer' is missing";
  return cases;
}

OpSuite SuiteOf(const std::string& op) {
  const auto exact = [](const Problem&) { return Tolerance(); };
  if (op == "cast") return {op, CastCases, reference::Cast, exact};
  if (op == "where") return {op, WhereCases, reference::Where, exact};
  if (op == "isin") return {op, IsInCases, reference::IsIn};
  if (op == "clamp") return {op, ClampCases, reference::Clamp, exact};
  if (op == "floor_div" || op == "remainder") {
    return {op, [=] { return DivisionCases(op); }, reference::Pointwise};
  }
  if (op == "minimum" || op == "maximum" || op == "equal" || op == "less") {
    return {op, [=] { return BinaryCases(op); }, reference::Pointwise, exact};
  }
  if (op == "dropout") return {op, DropoutCases, reference::Dropout};
  if (op == "activation_backward") return {op, BackwardCases, reference::Pointwise};
  if (op == "sgd_step") return {op, [] { return UpdateCases(false); }, reference::Sgd};
  if (op == "adam_step") return {op, [] { return UpdateCases(true); }, reference::Adam};
  const bool binary = op == "sub" || op == "mul" || op == "div" || op == "pow";
  return {op, [=] { return binary ? BinaryCases(op) : UnaryCases(op); }, reference::Pointwise};
}

const bool kRegistered =
    std::ranges::all_of(kOperators, [](const char* op) { return RegisterSuite(SuiteOf(op)); });

}  // namespace
}  // namespace kernelserve::elementwise
