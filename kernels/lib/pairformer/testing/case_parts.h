// What the cases of the Pairformer's operators share.
#pragma once

#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::pairformer {

// Each row has a mean and a spread of its own, so that another row's norm gives a wrong result.
inline CaseInput Activations(std::string name, const TensorSpec& spec) {
  return {std::move(name), spec,
          [width = spec.dim(-1), normal = Pooled({.seed = spec.shape.size()})](int64_t i) {
            const int64_t row = i / width;
            return normal(i) * static_cast<double>(1 + row % 7) / 4 + static_cast<double>(row % 3);
          }};
}

// Whether the Hopper kernels can hold this tensor's rows in registers.
inline bool FitsPairRows(const TensorSpec& spec) {
  const int64_t channels = spec.dim(-1);
  return spec.dtype != DType::kF16 && (channels == 64 || channels == 128 || channels == 256);
}

// Starts a case that is named after its first input and its attributes.
inline Case& StartCase(std::vector<Case>& cases, std::string_view name, CaseInput first,
                       const Attrs& attrs, Tier tier) {
  Case& test = AddCase(cases, name, {std::move(first)}, attrs);
  test.tier = tier;
  for (const auto& [attr, value] : attrs) {
    const auto* text = std::get_if<std::string>(&value);
    test.name += StrCat("_", text != nullptr ? *text : attr);
  }
  return test;
}

inline void AddLinear(Case& test, std::string_view name, DType dtype, int64_t out, int64_t in) {
  const float scale = 1 / std::sqrt(static_cast<float>(in));
  test.inputs.push_back({StrCat(name, ".weight"),
                         {dtype, {out, in}},
                         Random({.scale = scale, .seed = test.inputs.size()})});
}

inline void AddNorm(Case& test, std::string_view name, DType dtype, int64_t channels) {
  const uint64_t seed = test.inputs.size();
  test.inputs.push_back({StrCat(name, ".weight"),
                         {dtype, {channels}},
                         Random({.scale = 0.3F, .offset = 1, .seed = seed})});
  test.inputs.push_back(
      {StrCat(name, ".bias"), {dtype, {channels}}, Random({.scale = 0.3F, .seed = seed + 1})});
}

inline void AddHeads(Case& test, DType dtype, int64_t width, int64_t channels) {
  for (const char* name : {"q_proj", "k_proj", "v_proj", "gate"}) {
    AddLinear(test, name, dtype, width, channels);
  }
  AddLinear(test, "to_out", dtype, channels, width);
}

inline void AddMask(Case& test, const TensorSpec& spec, Fill fill) {
  test.name += StrCat("_mask_", spec.dtype);
  test.inputs.push_back({"mask", spec, std::move(fill)});
}

inline void Remove(Case& test, std::string_view input) {
  std::erase_if(test.inputs, [&](const CaseInput& other) { return other.name == input; });
}

}  // namespace kernelserve::pairformer
