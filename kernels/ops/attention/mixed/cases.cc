#include "kernels/ops/attention/cases.h"

#include "kernels/lib/attention/testing/scenario.h"

namespace kernelserve::attention {

void AddMixedCases(Cases& cases) {
  using enum DType;
  using enum KeyStorage;
  const auto add = [&](Scenario s, const Attrs& attrs) {
    s.name = "mixed_" + s.name;
    s.packed_q = true;
    s.attrs = attrs;
    cases.emplace_back(MakeCase(s)).must_run = {"attention.mixed"};
  };
  const Attrs causal = {{"causal", true}};
  const Ints queries = {1, 1, 20, 1, 0, 1, 1, 1, 2, 1};
  const Ints keys = {70, 3, 45, 0, 9, 1, 33, 20, 40, 17};
  add({"paged", kBF16, queries, keys, 4, 2, 16, 24, true, kPaged}, causal);
  Scenario packed = {"packed", kF16, queries, keys, 2, 1, 8, 8, true, kPacked};
  packed.padding = 3;
  packed.index_dtype = kI64;
  packed.lse = false;
  add(packed, {{"causal", true}, {"window_left", 12}, {"softcap", 2.0}});
  // Dense keys have no use for max_seqlen_k.
  Scenario dense = {"dense", kBF16, {1, 7, 1}, {30, 30}, 2, 2, 8};
  dense.kv_index = {1, 0, 1};
  add(dense,
      {{"layout", "bhsd"}, {"max_seqlen_k", 5}, {"window_right", 4}, {"causal_align", "top_left"}});
  // More neighbouring tokens than one sequence may take.
  add({"bounded", kBF16, {2, 1, 1, 1, 1, 1, 1, 1}, Ragged(8, 20), 1, 1, 8, 8, true, kPadded},
      {{"max_seqlen_q", 3}});
  add({"no_tokens", kBF16, {5, 3}, {9, 4}, 2, 1, 8, 8, true, kPaged}, causal);

  Scenario waves = {"waves", kBF16, Ints(300, 1), Ragged(300, 1100), 16, 4, 128, 128, true, kPaged};
  waves.queries[0] = 1000;
  waves.queries[200] = 150;
  waves.lse = false;
  waves.tier = Tier::kMedium;
  add(waves, causal);
}

}  // namespace kernelserve::attention
