#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/lib/attention/testing/scenario.h"
#include "kernels/ops/attention/cases.h"

namespace kernelserve::attention {

void AddSinkCases(Cases& cases) {
  using enum DType;
  using enum KeyStorage;
  const auto add = [&](const Scenario& s, DType dtype = kF32) -> Case& {
    Case& test = cases.emplace_back(MakeCase(s));
    test.inputs.push_back(
        {"sinks", {dtype, {s.q_heads}}, Except(Random({.scale = 2, .offset = 2}), {{1, -kInf}})});
    return test;
  };
  for (const bool heads_first : {false, true}) {
    const auto name = [&](const char* what) {
      return StrCat("sinks_", what, heads_first ? "_bhsd" : "");
    };
    const Attrs attrs = {
        {"layout", heads_first ? "bhsd" : "bshd"}, {"causal", true}, {"window_left", 15}};
    for (const DType dtype : {kF32, kF16, kBF16}) {
      add({.name = StrCat(name("dense"), "_", dtype),
           .dtype = dtype,
           .queries = {9, 9},
           .keys = {7, 7},
           .q_heads = 6,
           .kv_heads = 2,
           .head_dim = dtype == kF32 ? 13 : 16,
           .attrs = attrs,
           .lse = heads_first},
          dtype);
    }
    add({.name = name("token"),
         .queries = {1, 1, 1},
         .keys = {40, 0, 3},
         .q_heads = 8,
         .storage = kPaged,
         .attrs = attrs,
         .lse = false});
    add({.name = name("packed"),
         .queries = {5, 0, 20},
         .keys = {30, 4, 20},
         .q_heads = 4,
         .packed_q = true,
         .storage = kPaged,
         .attrs = attrs,
         .padding = 3});
  }
  add({"sinks_mxfp8", kF32, {3}, {40}, 3, 1, 32}).attrs["precision"] = "mxfp8";
  add({.name = "sinks_waves",
       .queries = {1500},
       .keys = {1500},
       .q_heads = 64,
       .kv_heads = 8,
       .attrs = {{"causal", true}},
       .lse = false,
       .tier = Tier::kMedium});
  Case& bad = add({.name = "sinks_for_kv_heads", .queries = {2}, .keys = {2}, .q_heads = 4});
  bad.inputs.back().spec.shape = {1};
  bad.error = "[Hq] = [4]";
}

}  // namespace kernelserve::attention
