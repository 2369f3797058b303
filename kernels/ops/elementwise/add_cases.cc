#include <utility>

#include "kernels/harness/fills.h"
#include "kernels/ops/elementwise/integer_cases.h"
#include "kernels/ops/elementwise/reference.h"

namespace kernelserve::elementwise::add {
namespace {

using enum DType;
using Cases = std::vector<Case>;

Case& Add(Cases& cases, std::string_view name, DType dtype, const Shape& a, const Shape& b) {
  Case& added = AddCase(cases, name, {{"a", {dtype, a}}, {"b", {dtype, b}}});
  added.name += "_" + ShapeName(b);
  return added;
}

void AddShapes(Cases& cases, DType dtype) {
  for (const Shape& shape : std::vector<Shape>{{7}, {}, {0}, {3, 0, 5}, {64, 128}, {33'001}}) {
    Add(cases, "same", dtype, shape, shape);
  }
  for (const auto& [a, b] : std::vector<std::pair<Shape, Shape>>{
           {{37, 64}, {64}},
           {{37}, {5, 37}},
           {{19, 1}, {19, 24}},
           {{19, 1}, {1, 23}},
           {{}, {4096}},
           {{1031}, {1}},
           {{2, 3, 4, 8}, {1, 1, 4, 8}},
           {{1, 5}, {0, 1}},
           {{70'001, 1, 1}, {2}},
           {{2, 1, 3, 1, 2, 1, 3, 1}, {1, 3, 1, 2, 1, 3, 1, 8}},
       }) {
    Add(cases, "broadcast", dtype, a, b);
  }
  Add(cases, "waves", dtype, {2051, 4099}, {2051, 4099}).tier = Tier::kMedium;
  Add(cases, "waves", dtype, {2051, 4096}, {4096}).tier = Tier::kMedium;
}

void AddValues(Cases& cases, DType dtype) {
  // Each of these with each: Inf - Inf, sums that overflow, and subnormals.
  const std::vector<double> special = {0, 1, -1, kInf, -kInf, kNaN, 6e4, 3e38, 6e-8, 1e-39};
  const int64_t count = std::ssize(special);
  Case& test = Add(cases, "special", dtype, {count, count}, {count, count});
  test.inputs[0].fill = [=](int64_t index) { return special[index / count]; };
  test.inputs[1].fill = [=](int64_t index) { return special[index % count]; };
  for (const DType out : FloatDTypes()) {
    if (out == dtype) continue;
    Add(cases, StrCat("to_", out), dtype, {9, 8}, {9, 8}).attrs["out_dtype"] = StrCat(out);
    Add(cases, StrCat("to_", out), dtype, {9, 7}, {7}).attrs["out_dtype"] = StrCat(out);
  }
}

Cases AllCases() {
  Cases cases;
  for (const DType dtype : FloatDTypes()) {
    AddShapes(cases, dtype);
    AddValues(cases, dtype);
  }
  AddIntegerCases(cases, "add");
  Case& repeats = Add(cases, "repeats", kBF16, {1024, 2048}, {1024, 2048});
  repeats.tier = Tier::kMedium;
  repeats.repeats = 500;
  for (const Shape& b : {Shape{65'539, 32'771}, Shape{32'771}}) {
    Add(cases, "long_offsets", kBF16, {65'539, 32'771}, b).tier = Tier::kLarge;
  }
  Add(cases, "mismatch", kF32, {2, 3}, {4}).error = "input 'b' is f32[4]; expected a shape that";
  Add(cases, "overflow", kF32, {1 << 30, 1}, {1 << 30}).error = "overflows";
  Case& mixed = Add(cases, "mixed_dtypes", kF32, {4}, {4});
  mixed.inputs[1].spec.dtype = kF16;
  mixed.error = "expected dtype f32";
  return cases;
}

// Half a rounding step, element by element: stricter than the common rule.
std::optional<Tolerance> ToleranceOf(const Problem& problem) {
  const DType dtype = problem.output(0).dtype;
  if (dtype == kF32) return Tolerance{0, 0x1p-24};
  return dtype == kF16 ? Tolerance{0x1p-25, 0x1p-11} : Tolerance{0x1p-134, 0x1p-8};
}

const bool kRegistered = RegisterSuite(
    {.op = "add", .cases = AllCases, .reference = reference::Pointwise, .tolerance = ToleranceOf});

}  // namespace
}  // namespace kernelserve::elementwise::add
