#include <cmath>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::argmax {
namespace {

using enum DType;

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& x = request.problem.input(0);
  const int64_t axis = x.rank() == 0 ? 0 : (request.problem.GetInt("axis") + x.rank()) % x.rank();
  const int64_t length = x.rank() == 0 ? 1 : x.shape[axis];
  int64_t inner = 1;
  for (int64_t i = axis + 1; i < x.rank(); ++i) inner *= x.shape[i];
  return ComputeElements(request, [&](int64_t out) {
    const auto at = [&](int64_t i) {
      return request.Load(0, (out / inner * length + i) * inner + out % inner);
    };
    int64_t best = 0;
    for (int64_t i = 1; i < length && !std::isnan(at(best)); ++i) {
      if (std::isnan(at(i)) || at(i) > at(best)) best = i;
    }
    return static_cast<double>(best);
  });
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  const auto add = [&](const char* name, DType dtype, const Shape& shape, Attrs attrs = {},
                       const Fill& fill = nullptr) -> Case& {
    return AddCase(cases, name, {{"x", {dtype, shape}, fill}}, std::move(attrs));
  };
  for (const DType dtype : FloatDTypes()) {
    for (const Shape& shape : std::vector<Shape>{{67, 5}, {19, 333}, {3, 4099}}) {
      add("rows", dtype, shape);
    }
    add("columns", dtype, {2, 150, 9}, {{"axis", 1}});
  }
  const Fill nans = Except(Random({}), {{7, kInf}, {1500, -kNaN}, {2900, kNaN}, {3001, kInf}});
  for (const int axis : {0, 1}) {
    const Shape shape = axis == 0 ? Shape{3000, 2} : Shape{2, 3000};
    add("ties", kF32, shape, {{"axis", axis}}, Integers(1, 0, 700));
    add("nans", kBF16, shape, {{"axis", axis}}, nans);
    add("masked", kF16, shape, {{"axis", axis}}, Except(Constant(-kInf), {{5999, -6e4}}));
    add("signed_zeros", kF32, shape, {{"axis", axis}}, Except(Constant(-0.0), {{2000, 0.0}}));
  }
  add("kept", kF32, {2, 1, 1030}, {{"keepdim", true}, {"out_dtype", "i32"}});
  add("short_i32", kF32, {7, 40}, {{"out_dtype", "i32"}});
  add("no_axes", kF32, {}, {{"keepdim", true}});
  add("no_rows", kF32, {0, 5});
  add("empty_axis", kF32, {5, 0}).error = "expected from 1 to 2^31-1 elements along the axis";
  add("bad_axis", kF32, {5, 3}, {{"axis", 2}}).error = "attribute 'axis' is 2";
  add("vocabulary", kBF16, {32, 128'256}).tier = Tier::kMedium;
  add("one_long_row", kF32, {9'000'001}).tier = Tier::kMedium;
  add("long_batch", kF32, {7001, 10, 50}).tier = Tier::kMedium;
  add("long_offsets", kBF16, {65'539, 1, 32'771}).tier = Tier::kLarge;
  return cases;
}

const bool kRegistered = RegisterSuite({"argmax", Cases, Reference});

}  // namespace
}  // namespace kernelserve::argmax
