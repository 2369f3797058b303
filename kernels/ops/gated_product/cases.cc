#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/gated_product/op.h"
#include "kernels/ops/gemm/reference.h"

namespace kernelserve::gated_product {
namespace {

using enum DType;

std::vector<double> Reference(const ReferenceRequest& request) {
  const Rounding r(request);
  const std::string& activation = request.problem.GetString("activation");
  const bool apart = request.problem.has_input(kUp);
  const int64_t n = RowLength(request.problem.output(0));
  return ComputeElements(request, [&](int64_t i) {
    const int64_t gate = apart ? i : i + i / n * n;
    const double up = apart ? request.Load(kUp, i) : request.Load(kX, gate + n);
    return r.Stored(gemm::Activated(activation, request.Load(kX, gate))) * up;
  });
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  const auto halves = [&](std::string_view name, const TensorSpec& x, Attrs attrs = {}) -> Case& {
    return AddCase(cases, name, {{"x", x, Pooled({.scale = 3})}}, std::move(attrs));
  };
  for (const DType dtype : FloatDTypes()) {
    for (const std::string activation : {"silu", "gelu", "gelu_tanh"}) {
      halves(activation, {dtype, {3, 5, 144}}, {{"activation", activation}});
    }
    halves("odd", {dtype, {19, 74}});
    AddCase(cases, "apart", {{"x", {dtype, {7, 333}}}, {"up", {dtype, {7, 333}}}});
  }
  for (const Shape& shape : {Shape{2}, {40, 2}, {5, 8200}, {0, 8}, {3, 0}}) {
    halves("shape", {kBF16, shape});
  }
  AddCase(cases, "apart", {{"x", {kF16, {}}}, {"up", {kF16, {}}}});
  halves("special", {kF32, {2, 32}}).inputs[kX].fill =
      Except(Random({}), {{1, kNaN}, {2, kInf}, {3, -200}, {20, kNaN}, {50, -kInf}});
  halves("odd_width", {kF32, {2, 7}}).error = "input 'x' is f32[2,7]; expected [...,2N]";
  AddCase(cases, "bad_up", {{"x", {kF32, {2, 8}}}, {"up", {kF32, {8}}}}).error = "input 'up'";
  halves("prefill", {kBF16, {2048, 16'384}}).tier = Tier::kMedium;
  halves("long_batch", {kF16, {70'001, 48}}).tier = Tier::kMedium;
  halves("long_offsets", {kBF16, {65'539, 32'784}}).tier = Tier::kLarge;
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "gated_product", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::gated_product
