#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/lib/attention/testing/scenario.h"
#include "kernels/ops/attention/cases.h"

namespace kernelserve::attention {
namespace {

using enum KeyStorage;

// One element of one input, replaced.
struct InvalidElement {
  const char* name;
  KeyStorage storage;
  const char* input;
  int64_t position;
  double value;
  const char* error;
};

// The keys' lengths are 40, 100 and 20, which makes 12 pages of 16, and 2 idle ones.
constexpr auto kInvalidElements = std::to_array<InvalidElement>({
    {"first_query_offset", kPacked, "cu_seqlens_q", 0, 1, "cu_seqlens_q[0] is 1"},
    {"negative_query_offset", kPacked, "cu_seqlens_q", 1, -9, "cu_seqlens_q[1] is -9"},
    {"huge_query_offset", kPacked, "cu_seqlens_q", 1, 0x1p62, "cu_seqlens_q[1] is 46"},
    {"last_query_offset", kPacked, "cu_seqlens_q", 3, 9999, "cu_seqlens_q[3] is 9999"},
    {"falling_key_offset", kPacked, "cu_seqlens_k", 2, 39, "cu_seqlens_k[2] is 39"},
    {"huge_key_offset", kPacked, "cu_seqlens_k", 2, 1e9, "cu_seqlens_k[2] is 1000000000"},
    {"last_key_offset", kPacked, "cu_seqlens_k", 3, 161, "do not pass 160"},
    {"negative_length", kPadded, "kv_lens", 0, -1, "kv_lens[0] is -1"},
    {"long_length", kPadded, "kv_lens", 2, 101,
     "kv_lens[2] is 101; expected a length from 0 to 100"},
    {"wrapping_length", kPadded, "kv_lens", 1, 0x1p32 + 5, "kv_lens[1] is 4294967301"},
    {"length_past_offsets", kPackedPadded, "kv_lens", 0, 44, "kv_lens[0] is 44"},
    {"length_past_table", kPaged, "kv_lens", 1, 113, "kv_lens[1] is 113"},
    {"negative_page", kPaged, "block_table", 2, -1, "block_table[0,2] is -1"},
    {"page_past_cache", kPaged, "block_table", 13, 14, "block_table[1,6] is 14"},
    {"wrapping_page", kPaged, "block_table", 7, 0x1p32, "block_table[1,0] is 4294967296"},
    {"negative_kv_index", kDense, "kv_index", 1, -1, "kv_index[1] is -1"},
    {"kv_index_past_batch", kPacked, "kv_index", 2, 3, "kv_index[2] is 3"},
    {"kv_index_past_table", kPaged, "kv_index", 0, 1e12, "kv_index[0] is 1000000000000"},
});

Scenario Base(int64_t queries, std::string_view name, KeyStorage storage) {
  return {.name = StrCat(queries == 1 ? "decode" : "prefill", "_bad_", name),
          .queries = {queries, queries, queries},
          .keys = {40, 100, 20},
          .packed_q = storage == kPacked,
          .storage = storage,
          .index_dtype = DType::kI64};
}

Case WithInvalidElement(int64_t queries, const InvalidElement& invalid) {
  Scenario scenario = Base(queries, invalid.name, invalid.storage);
  if (std::string_view(invalid.input) == "kv_index") scenario.kv_index = {2, 0, 1};
  Case test = MakeCase(scenario);
  Fill& fill = InputOf(test, invalid.input).fill;
  fill = Except(fill, {{invalid.position, invalid.value}});
  test.error = invalid.error;
  return test;
}

Case TooLong(int64_t queries, const char* attr, int64_t bound, const char* error) {
  Scenario scenario = Base(queries, attr, kPacked);
  ++scenario.queries[1];
  scenario.attrs[attr] = bound;
  Case test = MakeCase(scenario);
  test.error = error;
  return test;
}

}  // namespace

void AddErrorCases(std::vector<Case>& cases) {
  for (const int64_t queries : {1, 150}) {
    for (const InvalidElement& invalid : kInvalidElements)
      cases.push_back(WithInvalidElement(queries, invalid));
    cases.push_back(TooLong(queries, "max_seqlen_q", queries, "cu_seqlens_q gives sequence 1"));
    cases.push_back(TooLong(queries, "max_seqlen_k", 99, "sequence 1 a length of 100"));
  }
}

}  // namespace kernelserve::attention
