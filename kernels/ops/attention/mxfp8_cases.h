// The cases of attention with precision="mxfp8".
#pragma once

#include <utility>
#include <vector>

#include "kernels/lib/attention/testing/scenario.h"

namespace kernelserve::attention {

// The f32 cases are tiny: one probability that rounds the other way is far outside their tolerance.
inline void AddMxfp8Cases(std::vector<Case>& cases) {
  using enum KeyStorage;
  using enum DType;
  const auto add = [&](Scenario s, Attrs attrs = {}) -> Case& {
    s.name = "mxfp8_" + s.name;
    s.attrs = std::move(attrs);
    s.attrs["precision"] = "mxfp8";
    return cases.emplace_back(MakeCase(s));
  };
  add({"blocks", kF32, {5}, {70}, 2, 1, 64, 40});
  add({"window", kF32, {4}, {150}, 1, 1, 45}, {{"causal", true}, {"window_left", 40}});
  add({"paged", kF32, {1, 3, 2}, {50, 0, 37}, 2, 1, 32, 8, true, kPaged, 3});
  add({"causal", kBF16, {140}, {100}, 2, 2, 32}, {{"causal", true}, {"layout", "bhsd"}});
  add({"padded", kF16, {20, 20}, {33, 64}, 2, 1, 32, 136, false, kPadded}, {{"softcap", 2.0}});
  add({.name = "padding",
       .queries = {20, 3},
       .keys = {33, 9},
       .packed_q = true,
       .storage = kPacked,
       .padding = 7});
  add({"no_keys", kBF16, {3}, {0}});
  Case& bad = add({"bad_length", kBF16, {3}, {9}, 2, 1, 32, 32, false, kPadded});
  InputOf(bad, "kv_lens").fill = Values({10});
  bad.error = "kv_lens[0] is 10";
  add({"waves", kBF16, {1500, 1500}, {1500, 1500}, 8, 2, 128}).tier = Tier::kMedium;
}

}  // namespace kernelserve::attention
