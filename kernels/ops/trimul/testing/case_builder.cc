#include "kernels/ops/trimul/testing/case_builder.h"

#include <algorithm>
#include <cmath>

#include "kernels/core/registry.h"

namespace kernelserve::trimul {
namespace {

bool HopperMustRun(const Recipe& r) {
  const auto tuned = [](int64_t width) {
    return width == 64 || width == 128 || width == 256 || width == 384;
  };
  return !r.exact && tuned(r.h) && (tuned(r.d) || r.d == 768);
}

std::string NameOf(const Recipe& r) {
  return StrCat(r.name, "_", r.dtype, "_n", r.n, "_d", r.d, "_h", r.h,
                r.batch > 1 ? StrCat("_b", r.batch.value_or(1)) : "",
                r.mask ? StrCat("_mask_", *r.mask) : "", r.incoming ? "_incoming" : "",
                r.gate_after ? "_after" : "", r.biases ? "_biases" : "",
                r.residual ? "_residual" : "", r.exact ? "_exact" : "");
}

Attrs AttrsOf(const Recipe& r) {
  Attrs attrs = r.attrs;
  if (r.incoming) attrs["direction"] = "incoming";
  if (r.gate_after) attrs["gate"] = "after_projection";
  if (r.residual) attrs["residual"] = true;
  if (r.exact) attrs["precision"] = "exact";
  return attrs;
}

}  // namespace

Case MakeCase(const Recipe& r) {
  const OpDef& op = **Registry::Global().FindOp("trimul");
  Case test = {.name = NameOf(r), .attrs = AttrsOf(r), .tier = r.tier};
  if (HopperMustRun(r)) test.must_run = {"trimul.sm90"};

  const auto add = [&](int input, const TensorSpec& spec, Distribution distribution, double scale) {
    const auto given = r.fills.find(static_cast<Input>(input));
    const RandomFill fill = {distribution, static_cast<float>(scale), 0,
                             RandomBits(input, r.n + 1000 * r.d + r.h)};
    test.inputs.push_back(
        {op.inputs[input].name, spec, given != r.fills.end() ? given->second : Random(fill)});
  };
  const auto add_weight = [&](int input, const Shape& shape, double scale) {
    add(input, {r.weight_dtype, shape}, Distribution::kNormal, scale);
  };
  const auto add_linear = [&](int weight, int64_t out, int64_t in, double scale) {
    add_weight(weight, {out, in}, scale / std::sqrt(std::max<int64_t>(out, 1)));
    if (r.biases) add_weight(weight + 1, {out}, scale / 2);
  };

  Shape shape = r.batch ? Shape{*r.batch, r.n, r.n} : Shape{r.n, r.n};
  if (r.mask) add(kMask, {*r.mask, shape}, Distribution::kBinary, 1);
  shape.push_back(r.d);
  add(kX, {r.dtype, shape}, Distribution::kNormal, 1);
  // The harness's own N(0,1) is quicker at this size.
  if (r.tier == Tier::kLarge && !r.fills.contains(kX)) test.inputs.back().fill = nullptr;
  for (const int input : {kNormWeight, kNormBias}) add_weight(input, {r.d}, 1);
  for (const int input : {kToOutNormWeight, kToOutNormBias}) add_weight(input, {r.h}, 1);
  add_linear(kLeftProjWeight, r.h, r.d, r.projection_scale);
  add_linear(kRightProjWeight, r.h, r.d, r.projection_scale);
  add_linear(kLeftGateWeight, r.h, r.d, 1);
  add_linear(kRightGateWeight, r.h, r.d, 1);
  add_linear(kOutGateWeight, r.gate_after ? r.d : r.h, r.d, 1);
  add_linear(kToOutWeight, r.d, r.h, 1);
  return test;
}

}  // namespace kernelserve::trimul
