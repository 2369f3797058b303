#include "kernels/ops/attention/cases.h"

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/lib/attention/testing/scenario.h"

namespace kernelserve::attention {

void AddLatentCases(Cases& cases) {
  using enum DType;
  using enum KeyStorage;
  const auto add = [&](const Scenario& s, int64_t value_dim) -> Case& {
    Case& test = cases.emplace_back(MakeCase(s));
    std::erase_if(test.inputs, [](const CaseInput& input) { return input.name == "v"; });
    test.attrs["value_dim"] = value_dim;
    if (s.dtype != kF32 && s.head_dim % 8 == 0 && value_dim % 8 == 0) {
      test.must_run = {"attention.sm80_latent", "attention.mfma_latent"};
      if (s.kv_heads == 1 && s.page_size % 8 == 0) {
        test.must_run.emplace_back("attention.sm90_latent");
      }
    }
    return test;
  };
  for (const DType dtype : {kF32, kF16, kBF16}) {
    const auto name = [&](const char* what) { return StrCat("latent_", what, "_", dtype); };
    add({name("decode"), dtype, {1, 1}, {37, 5}, 16, 1, 576, 512, false, kPaged}, 512);
    add({name("dense"), dtype, {3}, {70}, 4, 2, 24}, 16);
    add({.name = name("packed"),
         .dtype = dtype,
         .queries = {5, 9},
         .keys = {20, 9},
         .q_heads = 3,
         .head_dim = 21,
         .packed_q = true,
         .storage = kPaged,
         .attrs = {{"causal", true}, {"layout", "bhsd"}}},
        13);
  }
  // Several splits, beside one and none. Scores that keep growing make each step rescale the sums.
  const auto raise = [](Case& test) {
    Fill& keys = InputOf(test, "k").fill;
    keys = [flat = keys](int64_t i) { return flat(i) * static_cast<double>(1 + i / 576 % 61) / 8; };
  };
  Case& rising =
      add({"latent_split_rising", kF16, {1, 1, 1}, {270, 0, 9}, 12, 1, 576, 512, false, kPaged, 7},
          512);
  raise(rising);
  // Rows that end inside a tile, and that see different keys.
  add({.name = "latent_split_window",
       .queries = {3, 0, 1},
       .keys = {200, 5, 2},
       .q_heads = 46,
       .kv_heads = 2,
       .head_dim = 328,
       .packed_q = true,
       .storage = kPacked,
       .index_dtype = kI64,
       .attrs = {{"causal", true}, {"window_left", 130}},
       .padding = 2},
      264);
  // On the emulator: more splits than blocks, and splits so long that they locate keys twice.
  Ints uneven(17, 1);
  uneven[3] = 4100;
  add({"latent_split_many", kBF16, Ints(17, 1), uneven, 2, 1, 8, 8, false, kPaged}, 8);
  Case& bad = add({"latent_split_bad_page", kBF16, {1}, {9}, 2, 1, 8, 8, false, kPaged}, 8);
  InputOf(bad, "block_table").fill = [](int64_t) { return 1 << 30; };
  bad.error = "block_table[0,0] is 1073741824";
  for (const int64_t heads : {16, 128}) {
    const auto medium = [&](const char* name, int64_t queries, const Ints& lengths) -> Case& {
      return add({.name = StrCat("latent_", name, "_h", heads),
                  .dtype = queries == 1 ? kBF16 : kF16,
                  .queries = Ints(lengths.size(), queries),
                  .keys = lengths,
                  .q_heads = heads,
                  .head_dim = 576,
                  .storage = kPaged,
                  .page_size = 64,
                  .attrs = {{"causal", true}},
                  .tier = Tier::kMedium},
                 512);
    };
    medium("waves", 1, Ragged(640 / heads, 1500));
    medium("long", 2, {9000});
    medium("repeats", 1, Ragged(3, 900)).repeats = 500;
  }
  // Tiles of one step, of none and of many in one block's part, for each size of Hopper's teams.
  for (const int64_t heads : {40, 100, 200}) {
    Ints keys = Ragged(150, 100);
    keys[2] = 0;
    keys[5] = 2500;
    raise(add({.name = StrCat("latent_short_h", heads),
               .dtype = heads == 100 ? kF16 : kBF16,
               .queries = Ints(keys.size(), 1),
               .keys = keys,
               .q_heads = heads,
               .head_dim = 576,
               .storage = heads == 200 ? kDense : kPaged,
               .page_size = heads == 40 ? 24 : 256,
               .tier = Tier::kMedium},
              512));
  }
  add({.name = "latent_prefill",
       .queries = {150, 0, 1, 33},
       .keys = {150, 7, 700, 20},
       .q_heads = 24,
       .head_dim = 520,
       .packed_q = true,
       .storage = kPacked,
       .attrs = {{"causal", true}},
       .tier = Tier::kMedium,
       .padding = 3},
      328);
  add({.name = "latent_pages_past_2_31",
       .queries = {1, 1},
       .keys = {3000, 500},
       .q_heads = 16,
       .head_dim = 576,
       .storage = kPaged,
       .page_size = 64,
       .idle_pages = 58300,
       .tier = Tier::kLarge},
      512);
  add({.name = "latent_too_wide", .queries = {2}, .keys = {2}}, 65).error = "'value_dim' is 65";
}

}  // namespace kernelserve::attention
