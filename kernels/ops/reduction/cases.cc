#include <algorithm>

#include "kernels/ops/reduction/op.h"
#include "kernels/ops/reduction/reference.h"

namespace kernelserve::reduction {
namespace {

using enum DType;

// The cases of one operator. Each call gets the inputs and outputs that suit its x.
class Cases {
 public:
  explicit Cases(std::string op) : op_(std::move(op)) {}

  bool Is(std::string_view op) const { return op_ == op; }
  bool IsRowNorm() const { return Is("layer_norm") || Is("rms_norm"); }
  bool HasAxis() const { return Is("sum") || Is("mean") || Is("max") || Is("softmax"); }
  const std::string& op() const { return op_; }
  std::vector<Case> Take() { return std::move(cases_); }

  // Each operator works along axis 1 of `shape`, but for batch_norm and mse_loss.
  Case& Add(std::string_view name, DType dtype, const Shape& shape, Attrs attrs = {}) {
    if (HasAxis()) attrs.insert({"axis", 1});
    Case& test = AddCase(cases_, name, {{"x", {dtype, shape}}}, std::move(attrs));
    if (Is("sum") || Is("mean") || Is("mse_loss")) test.inputs[0].fill = Integers(1, -8, 8);
    if (IsRowNorm()) {
      const Shape along(shape.begin() + 1, shape.end());
      test.inputs.push_back({"weight", {dtype, along}});
      if (Is("layer_norm")) test.inputs.push_back({"bias", {kF32, along}});
    } else if (Is("batch_norm")) {
      test.attrs.insert({"training", true});
      for (const char* input : {"weight", "bias", "running_mean", "running_var"}) {
        test.inputs.push_back({input, {kF32, {shape[1]}}});
      }
      test.inputs.back().fill = Random({Distribution::kUniform, 2, 0.1F});
      test.outputs = {"new_running_mean", "new_running_var"};
    } else if (Is("mse_loss")) {
      test.inputs.push_back({"target", {dtype, shape}, Integers(2, -2, 2)});
    } else if (Is("cross_entropy")) {
      Shape each = shape;
      each.erase(each.begin() + 1);
      test.inputs[0].name = "logits";
      test.inputs.push_back(
          {"target",
           {kI64, each},
           Except(Integers(2, 0, std::max<int64_t>(shape[1], 1) - 1), {{1, -100}})});
    }
    if (Is("layer_norm") || Is("batch_norm")) {
      // Away from zero, a mean of few values does not pass or fail by the luck of rounding.
      test.inputs[0].fill = Pooled({.offset = 3});
      test.outputs.insert(test.outputs.end(), {"mean", "rstd"});
    }
    if (Is("mse_loss") || Is("cross_entropy")) test.outputs = {"grad"};
    return test;
  }

 private:
  std::string op_;
  std::vector<Case> cases_;
};

void AddShapes(Cases& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) cases.Add("odd", dtype, {19, 37});
  cases.Add("one_value", kF32, {9, 1});
  cases.Add("one_team", kBF16, {5, 256});
  cases.Add("several_waves", kF32, {3, 2051});
  cases.Add("half_a_warp", kF32, {5, 504});
  cases.Add("one_warp", kBF16, {5, 515});
  if (cases.Is("max") || cases.Is("sum")) {
    // Rows start at every offset within a pack, and each has its one value at an end.
    cases.Add("ragged_ends", kBF16, {16, 515}).inputs[0].fill = [](int64_t i) {
      const int64_t row = i / 515;
      return i % 515 == (row < 8 ? 0 : 514) ? static_cast<double>(row + 1) : 0;
    };
  }
  cases.Add("whole_block", kF16, {2, 16'384});
  cases.Add("cut_rows", kF32, {2, 16'391});
  cases.Add("aligned_cut_rows", kBF16, {2, 16'424});
  cases.Add("no_rows", kBF16, {0, 5});
  cases.Add("middle", kF32, {3, 11, 21});
  cases.Add("cut_columns", kF32, {2, 1100, 3});
  cases.Add("aligned_columns", kBF16, {2, 70, 72});
  cases.Add("cut_aligned_columns", kF16, {3, 1030, 24});
  cases.Add("tall", kF32, {1100, 10});
  cases.Add("no_columns", kF32, {3, 5, 0});
  Case& empty = cases.Add("no_values", kF32, {3, 0});
  if (cases.Is("max")) empty.error = "expected at least one element";
  if (cases.Is("cross_entropy")) empty.error = "expected one of the 0 classes";

  const auto add_big = [&](const char* name, DType dtype, const Shape& shape, Tier tier) -> Case& {
    Case& test = cases.Add(name, dtype, shape);
    test.tier = tier;
    // A reference for one of these costs as much as the whole input.
    if (tier == Tier::kLarge && !cases.Is("mse_loss"))
      std::erase_if(test.outputs, [](const std::string& out) { return out != "grad"; });
    return test;
  };
  add_big("waves", kBF16, {2051, 4096}, Tier::kMedium);
  add_big("long_batch", kF32, {70'001, 24}, Tier::kMedium);
  add_big("few_wide_rows", kBF16, {4, 65'536}, Tier::kMedium).repeats = 500;
  add_big("waves_of_columns", kF32, {5, 3001, 264}, Tier::kMedium);
  add_big("long_offsets", kBF16, {65'539, 32'776}, Tier::kLarge);
  add_big("long_offsets", kBF16, {4099, 256, 2056}, Tier::kLarge);
}

void AddSpecialValues(Cases& cases) {
  for (const Shape& shape :
       {Shape{4, 40}, {4, 41}, {4, 601}, {4, 40, 3}, {4, 40, 8}, {4, 16'400}}) {
    const int64_t slab = Product(shape) / shape[0];
    Case& test = cases.Add("special", kF32, shape);
    if (cases.Is("cross_entropy")) test.attrs["reduction"] = "none";
    const Fill usual = test.inputs[0].fill ? test.inputs[0].fill : Random({});
    // Moments get no infinities: whether their mean is Inf or NaN depends on the order of the sum.
    const bool moments = cases.Is("layer_norm") || cases.Is("batch_norm");
    test.inputs[0].fill = [=](int64_t i) {
      if (i == slab + 7) return kNaN;
      if (!moments && i / slab == 2 && (i % slab < slab * 3 / 4 || i % 3 == 0)) return -kInf;
      return !moments && i == 3 * slab + 5 ? kInf : usual(i);
    };
  }
}

// For the Hopper kernel, whose clusters hold a row, a channel or a strip of columns. It reads twice
// what they cannot hold: in the medium "overflowing" cases, and with a small cluster in the others.
// The "waves" have more sets than an H100 runs at once, so that blocks prefetch for later ones.
void AddHeldSets(Cases& cases) {
  const auto add = [&](const char* name, DType dtype, const Shape& shape,
                       Tier tier = Tier::kSmall) -> Case& {
    Case& test = cases.Add(StrCat("held_", name), dtype, shape);
    test.tier = tier;
    test.must_run = {cases.op() + ".sm90"};
    return test;
  };
  if (cases.Is("batch_norm")) {
    add("channels", kBF16, {37, 3, 264});
    add("one_block", kF32, {32, 2, 128});
    add("special", kF32, {16, 3, 259}).inputs[0].fill =
        Except(Random({.offset = 3}), {{2 * 259 - 1, kNaN}});
    add("ragged_channels", kF16, {19, 3, 23, 23});
    add("overflowing_channels", kF32, {131, 2, 17, 19});
    add("far_from_zero", kF32, {20, 2, 300}).inputs[0].fill = Random({.offset = 3000});
    add("waves", kBF16, {16, 540, 784}, Tier::kMedium).repeats = 20;
    add("overflowing", kF32, {480, 9, 1031}, Tier::kMedium);
    return;
  }
  add("ragged_rows", kBF16, {8, 16'387});
  add("overflowing_rows", kF32, {2, 45'001});
  add("waves", kF16, {540, 16'392}, Tier::kMedium).repeats = 20;
  add("overflowing", kF32, {9, 480'001}, Tier::kMedium);
  if (cases.IsRowNorm()) {
    add("far_from_zero", kF32, {2, 16'500}).inputs[0].fill = Random({.offset = 3000});
    add("f32_weight", kF16, {2, 16'388}).inputs[kWeight].spec.dtype = kF32;
    for (CaseInput& input : add("bf16_factors", kBF16, {2, 40'008}).inputs)
      input.spec.dtype = kBF16;
    return;
  }
  add("large_values", kBF16, {2, 16'392}).inputs[0].fill = Random({.scale = 30, .offset = 1e3});
  add("all_hidden", kF16, {2, 16'389}).inputs[0].fill = Constant(-kInf);
  add("columns", kBF16, {2, 301, 72});
  add("narrow_columns", kF32, {2, 1100, 4});
  add("column_waves", kBF16, {3, 260, 6008}, Tier::kMedium);
  add("overflowing_columns", kF32, {1, 4900, 20});
  add("overflowing", kBF16, {2, 30'001, 168}, Tier::kMedium);
  // Column 3 is all -Inf, and column 4 starts so.
  add("special_columns", kF16, {1, 600, 16}).inputs[0].fill =
      Except([usual = Random({})](
                 int64_t i) { return i % 16 == 3 || (i % 16 == 4 && i < 8000) ? -kInf : usual(i); },
             {{1605, kNaN}, {3209, kInf}});
}

void AddAxisOptions(Cases& cases) {
  cases.Add("first_axis", kBF16, {33, 5, 8}, {{"axis", -3}});
  cases.Add("scalar", kF32, {}, {{"axis", -1}});
  cases.Add("to_f32", kBF16, {7, 100}, {{"out_dtype", "f32"}});
  cases.Add("bad_axis", kF32, {2, 3}, {{"axis", 2}}).error =
      "'axis' is 2; expected one of the 2 axes";
  if (cases.Is("softmax")) {
    cases.Add("large_values", kF32, {3, 50}).inputs[0].fill = Random({.scale = 30, .offset = 1e4});
    cases.Add("all_hidden", kF32, {2, 50}).inputs[0].fill = Constant(-kInf);
    return;
  }
  cases.Add("keepdim", kF16, {3, 5, 7}, {{"keepdim", true}});
  cases.Add("fractions", kF32, {200, 50}).inputs[0].fill = nullptr;
  cases.Add("everything", kF32, {70, 1001}).attrs = {};
  cases.Add("everything_keepdim", kF32, {7, 9}).attrs = {{"keepdim", true}};
  Case& turns = cases.Add("everything", kBF16, {4099, 8200});
  turns.attrs = {{"out_dtype", "f32"}};
  turns.tier = Tier::kMedium;
}

void AddNormOptions(Cases& cases) {
  Case& bare = cases.Add("bare", kF32, {9, 6, 40}, {{"eps", 0.5}});
  bare.inputs.resize(1);
  // Summing squares before taking out the mean would lose every digit here.
  for (const Shape& shape : {Shape{8, 600}, {3, 4, 50}}) {
    cases.Add("far_from_zero", kF32, shape).inputs[0].fill = Random({.offset = 3000});
  }
  cases.Add("constant", kF16, {3, 64}).inputs[0].fill = Constant(0);
  Case& bad = cases.Add("bad_weight", kF32, {3, 8});
  bad.inputs[kWeight].spec.shape = {7};
  bad.error = "input 'weight' is f32[7]; expected shape";
  cases.Add("bad_eps", kF32, {3, 8}, {{"eps", -1.0}}).error = "attribute 'eps' is -1";
  if (cases.IsRowNorm()) {
    for (const DType dtype : {kBF16, kF16}) {
      const std::string name = StrCat(DTypeName(dtype), "_factors");
      for (CaseInput& input : cases.Add(name, kBF16, {7, dtype == kF16 ? 328 : 777}).inputs) {
        if (input.name != "x") input.spec.dtype = dtype;
      }
    }
    cases.Add("from_axis", kBF16, {3, 5, 7}, {{"axis", -2}}).inputs.resize(1);
    return;
  }
  cases.Add("inference", kBF16, {3, 5, 7, 7}, {{"training", false}});
  cases.Add("inference", kF16, {3, 5, 88}, {{"training", false}});
  cases.Add("inference", kF16, {2, 3, 27, 27}, {{"training", false}});
  cases.Add("training", kF32, {2, 3, 27, 27});
  cases.Add("inference", kF32, {33, 20}).attrs = {};
  cases.Add("one_image", kF16, {1, 5, 64}, {{"momentum", 0.5}});
  cases.Add("one_sample", kF32, {1, 5}).error = "expected more than one value in each channel";
  Case& missing = cases.Add("no_statistics", kF32, {3, 8}, {{"training", false}});
  missing.inputs.resize(1);
  missing.error = "input 'running_mean' is missing";
}

void AddLossOptions(Cases& cases) {
  for (const char* reduction : {"sum", "none"}) {
    cases.Add(reduction, kF32, {33, 10}, {{"reduction", reduction}}).inputs[0].fill = nullptr;
  }
  cases.Add("loss_alone", kBF16, {33, 10}, {{"out_dtype", "f32"}}).outputs = {};
  Case& mismatch = cases.Add("mismatch", kF32, {3, 8});
  mismatch.inputs[kTarget].spec.shape = {8};
  mismatch.error = "input 'target' is";
  if (cases.Is("mse_loss")) return;
  Case& one = cases.Add("one_sample", kF32, {1, 10});
  one.inputs[0].spec.shape = {10};
  one.inputs[kTarget].spec = {kI32, {}};
  cases.Add("all_ignored", kF32, {4, 10}, {{"ignore_index", 3}}).inputs[kTarget].fill = Constant(3);
  for (const double id : {-1.0, 10.0, 0x1p32}) {
    Case& bad = cases.Add(StrCat("class_", static_cast<int64_t>(id)), kF32, {300, 10});
    bad.inputs[kTarget].fill = Except(Constant(0), {{277, id}});
    bad.error = StrCat("holds ", static_cast<int64_t>(id), " at position 277");
  }
}

std::vector<Case> CasesOf(const std::string& op) {
  Cases cases(op);
  AddShapes(cases);
  AddSpecialValues(cases);
  if (op == "softmax" || op.ends_with("_norm")) AddHeldSets(cases);
  if (cases.HasAxis()) {
    AddAxisOptions(cases);
  } else if (op.ends_with("_norm")) {
    AddNormOptions(cases);
  } else {
    AddLossOptions(cases);
  }
  return cases.Take();
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return RegisterSuite({.op = op,
                        .cases = [op] { return CasesOf(op); },
                        .reference =
                            [](const ReferenceRequest& request) {
                              return reference::Reference(request).Compute();
                            }});
});

}  // namespace
}  // namespace kernelserve::reduction
