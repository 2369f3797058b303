// The cases on i32 and i64 of an operator of a and b.
#pragma once

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::elementwise {

inline void AddIntegerCases(std::vector<Case>& cases, const std::string& op) {
  using enum DType;
  const auto add = [&](const char* name, DType dtype, const Shape& a, const Shape& b) -> Case& {
    const Fill odd = [halves = Integers(2, -5, 4)](int64_t i) { return 2 * halves(i) + 1; };
    return AddCase(cases, name, {{"a", {dtype, a}, Integers(1, -20, 20)}, {"b", {dtype, b}, odd}});
  };
  for (const DType dtype : IndexDTypes()) {
    add("same", dtype, {67, 37}, {67, 37});
    add("scalar", dtype, {33, 1}, {});
    add("bias", dtype, {5, 3, 8}, {5, 1, 8});
    add("outer", dtype, {19, 1}, {23});
    // In i32 these wrap, and the least divided by -1 is the one that traps.
    Case& extremes = add("extremes", dtype, {5, 1}, {5});
    extremes.inputs[0].fill = Values({-0x1p31, 0x1p31 - 1, 0, -7, 0x1p24 + 1});
    extremes.inputs[1].fill = Values({-1, 1, 7, -65'537, 0x1p20});
  }
  add("empty", kI32, {0, 1}, {3});
  add("waves", kI64, {4100, 4099}, {4099}).tier = Tier::kMedium;
  Case& mixed = add("mixed_dtypes", kI32, {4}, {4});
  mixed.inputs[1].spec.dtype = kI64;
  mixed.error = "input 'b' is i64[4]; expected dtype i32";
  if (op != "add") return;
  Case& converts = add("out_dtype", kI32, {4}, {4});
  converts.attrs["out_dtype"] = "f32";
  converts.error = "expected a floating dtype, as 'out_dtype' is given";
}

}  // namespace kernelserve::elementwise
