#include "kernels/harness/reference_tools.h"

namespace kernelserve::copy {
namespace {

using enum DType;

std::vector<Case> AllCases() {
  std::vector<Case> cases;
  const auto add = [&](std::string_view name, DType dtype, const Shape& shape) -> Case& {
    const int64_t values = dtype == kBool ? 2 : 7;
    const Fill fill = [=](int64_t index) { return static_cast<double>(index % values); };
    return cases.emplace_back(
        Case{.name = StrCat(name, "_", dtype), .inputs = {{"x", {dtype, shape}, fill}}});
  };
  for (const DType dtype : {kF32, kF16, kBF16, kE4M3, kI32, kI64, kU8, kBool}) {
    add("odd", dtype, {3, 37});
  }
  add("scalar", kF32, {});
  add("empty", kF32, {3, 0});
  add("long_offsets", kU8, {65'539, 32'771}).tier = Tier::kLarge;
  return cases;
}

std::vector<double> Reference(const ReferenceRequest& request) {
  return ComputeElements(request, [&](int64_t i) { return request.Load(0, i); });
}

const bool kRegistered = RegisterSuite(
    {.op = "copy", .cases = AllCases, .reference = Reference, .tolerance = [](const Problem&) {
       return Tolerance();
     }});

}  // namespace
}  // namespace kernelserve::copy
