// Describes an attention call by its sequences, and makes the tensors of a test case from that.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::attention {

enum class KeyStorage : uint8_t {
  kDense,         // Every sequence has the longest one's length.
  kPadded,        // With kv_lens.
  kPacked,        // With cu_seqlens_k.
  kPackedPadded,  // With both, and unused tokens after each sequence.
  kPaged,         // Shuffled pages, some of them unused.
};

struct MaskScenario {
  DType dtype = DType::kBool;
  // One letter for each axis of [B,Hq,Sq,Sk] that the mask has; '1' broadcasts.
  std::string axes = "bhqk";
  Fill fill = nullptr;  // By default a third is hidden, and so is every seventh row as a whole.
};

struct Scenario {
  std::string name;
  DType dtype = DType::kBF16;
  std::vector<int64_t> queries;  // Of each sequence. Unless packed, all get the longest.
  std::vector<int64_t> keys;     // Of each key sequence.
  int64_t q_heads = 2;
  int64_t kv_heads = 1;
  int64_t head_dim = 64;
  std::optional<int64_t> value_dim = std::nullopt;  // By default head_dim.
  bool packed_q = false;
  KeyStorage storage = KeyStorage::kDense;
  int64_t page_size = 16;
  int64_t idle_pages = 2;  // At the start of the cache.
  std::vector<int64_t> kv_index = {};
  std::optional<MaskScenario> mask = std::nullopt;
  DType index_dtype = DType::kI32;
  Attrs attrs = {};
  bool lse = true;
  Tier tier = Tier::kSmall;
  int64_t padding = 0;  // Tokens after the last offset, in whatever is packed.
};

// Whatever the call must not use is NaN: padding, page tails, idle pages, keys that no query
// reads, and queries that have no keys. Unused columns of the block table are out of range.
Case MakeCase(const Scenario& scenario);

// A small scenario with any shape and any mix of options, as a pure function of `seed`.
Scenario RandomScenario(uint64_t seed);

// Scores of about 10^8, whose last bits depend on how they are summed. Each query matches the key
// at its own position so much better than any other that its softmax is exactly 1 there. The
// scenario must have as many keys as queries, in a layout with tokens before heads.
void MakeScoresOneHot(const Scenario& scenario, Case& test);

// Every score is the same, and about 10^8.
void MakeScoresHugeAndEqual(Case& test);

// A bias for `keys` keys that hides every third row as a whole with the finite `hidden`, and two in
// three keys of the other rows.
Fill FiniteBias(int64_t keys, double hidden);

// The lowest finite value of each floating dtype, and the -1e9 that models also hide keys with.
std::vector<std::pair<DType, double>> HidingValues();

}  // namespace kernelserve::attention
