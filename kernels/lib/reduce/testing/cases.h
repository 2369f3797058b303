// The cases that every reduction has: one for each way that its kernels divide a tensor.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::reduction {

class CaseList {
 public:
  // `complete` gives a case on x alone the other inputs, attributes and outputs that suit that x.
  // The operator then works along axis 1, unless it is batch_norm or mse_loss.
  CaseList(std::string op, std::function<void(Case&)> complete)
      : op_(std::move(op)), complete_(std::move(complete)) {}

  std::vector<Case> Take() { return std::move(cases_); }

  Case& Add(std::string_view name, DType dtype, const Shape& shape, Attrs attrs = {}) {
    Case& test = AddCase(cases_, name, {{"x", {dtype, shape}}}, std::move(attrs));
    complete_(test);
    return test;
  }

  // One that the Hopper kernel must take. Its clusters read twice what they cannot hold: in the
  // medium "overflowing" cases, and with a small cluster in the others. The "waves" have more tiles
  // than an H100 runs at once, so that blocks prefetch for later ones.
  Case& AddHeld(const char* name, DType dtype, const Shape& shape, Tier tier = Tier::kSmall) {
    Case& test = Add(StrCat("held_", name), dtype, shape);
    test.tier = tier;
    test.must_run = {op_ + ".sm90"};
    return test;
  }

  // `empty_error` is the error for rows without values, if they are one.
  void AddShapes(const char* empty_error = "") {
    using enum DType;
    for (const DType dtype : {kF32, kF16, kBF16}) Add("odd", dtype, {19, 37});
    Add("one_value", kF32, {9, 1});
    Add("one_group", kBF16, {5, 256});
    Add("several_waves", kF32, {3, 2051});
    Add("half_a_warp", kF32, {5, 504});
    Add("one_warp", kBF16, {5, 515});
    Add("whole_block", kF16, {2, 16'384});
    Add("split_rows", kF32, {2, 16'391});
    Add("aligned_split_rows", kBF16, {2, 16'424});
    Add("no_rows", kBF16, {0, 5});
    Add("middle", kF32, {3, 11, 21});
    Add("split_columns", kF32, {2, 1100, 3});
    Add("aligned_columns", kBF16, {2, 70, 72});
    Add("split_aligned_columns", kF16, {3, 1030, 24});
    Add("tall", kF32, {1100, 10});
    Add("no_columns", kF32, {3, 5, 0});
    Add("no_values", kF32, {3, 0}).error = empty_error;

    Add("waves", kBF16, {2051, 4096}).tier = Tier::kMedium;
    Add("long_batch", kF32, {70'001, 24}).tier = Tier::kMedium;
    Add("waves_of_columns", kF32, {5, 3001, 264}).tier = Tier::kMedium;
    Add("few_wide_rows", kBF16, {4, 65'536}).tier = Tier::kMedium;
    cases_.back().repeats = 500;
    for (const Shape& shape : {Shape{65'539, 32'776}, {4099, 256, 2056}}) {
      Case& test = Add("long_offsets", kBF16, shape);
      test.tier = Tier::kLarge;
      // The reference of a statistic would cost as much as the whole input.
      std::erase_if(test.outputs, [](const std::string& output) { return output != "grad"; });
    }
  }

  // A NaN in one part of x, and with `infinities`, -Inf in most of another and +Inf in a third.
  void AddSpecialValues(bool infinities, const Attrs& attrs = {}) {
    for (const Shape& shape :
         {Shape{4, 40}, {4, 41}, {4, 601}, {4, 40, 3}, {4, 40, 8}, {4, 16'400}}) {
      const int64_t part = Product(shape) / shape[0];
      Fill& fill = Add("special", DType::kF32, shape, attrs).inputs[0].fill;
      fill = [=, usual = fill ? fill : Random({})](int64_t i) {
        if (i == part + 7) return kNaN;
        if (infinities && i / part == 2 && (i % part < part * 3 / 4 || i % 3 == 0)) return -kInf;
        return infinities && i == 3 * part + 5 ? kInf : usual(i);
      };
    }
  }

  // For the operators with `axis` and `out_dtype`.
  void AddAxisOptions() {
    using enum DType;
    Add("first_axis", kBF16, {33, 5, 8}, {{"axis", -3}});
    Add("scalar", kF32, {}, {{"axis", -1}});
    Add("to_f32", kBF16, {7, 100}, {{"out_dtype", "f32"}});
    Add("bad_axis", kF32, {2, 3}, {{"axis", 2}}).error = "'axis' is 2; expected one of the 2 axes";
  }

  void AddHeldRows() {
    using enum DType;
    AddHeld("ragged_rows", kBF16, {8, 16'387});
    AddHeld("overflowing_rows", kF32, {2, 45'001});
    AddHeld("waves", kF16, {540, 16'392}, Tier::kMedium).repeats = 20;
    AddHeld("overflowing", kF32, {9, 480'001}, Tier::kMedium);
  }

 private:
  std::string op_;
  std::function<void(Case&)> complete_;
  std::vector<Case> cases_;
};

}  // namespace kernelserve::reduction
