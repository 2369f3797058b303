#include <algorithm>

#include "kernels/lib/sm90/attention/token_map.h"

namespace kernelserve::attention::fmha {

Status CheckSizes(const Problem& problem, const Params& p) {
  // Keeps a token's stride below the one that MakeTokenMap subtracts it from.
  constexpr int64_t kMaxHeads = int64_t{1} << 22;
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (std::min<int64_t>({p.head_dim, p.value_dim, p.total_queries(), p.q_heads, p.batch, p.kv_batch,
                         p.max_keys}) == 0) {
    return Decline("it needs at least one query, key, head and channel");
  }
  const int64_t query_rows = p.total_queries() * p.q_heads;
  const int64_t key_rows = problem.input(kK).elements() / p.head_dim;
  if (std::max({query_rows, key_rows, p.max_keys, p.batch, p.kv_batch}) > kMaxCount ||
      p.q_heads > kMaxHeads) {
    return Decline("it takes at most 2^30 rows of queries and of keys, and 2^22 heads");
  }
  return {};
}

// TMA gives zeros only past the end of an axis, but a sequence can end anywhere. So the map has two
// token axes with one stride. A box starts n short of the end of the first, which leaves n real
// tokens and then zeros, and the second says where those tokens end. That overshoots by kFar
// tokens; a third axis takes them back, since kFar of its strides are 2^64 less that distance.
// Moving the base back instead gives the same addresses, but faults if the base is unmapped.
Result<TokenMap> MakeTokenMap(const void* data, DType dtype, const TokenAxes& axes, int box) {
  constexpr int64_t kWrapElements = int64_t{1} << 33;  // 2^64 bytes over kFar.
  const Strides& strides = axes.strides;
  const int64_t outer_planes = strides.outer / strides.head;
  KS_ASSIGN_OR_RETURN(
      const CUtensorMap map,
      sm90::MakeTensorMap(data, dtype,
                          {{axes.channels, 1, kChunkColumns},
                           {TokenMap::kFar, strides.token, box},
                           {axes.tokens + 1, strides.token, 1},
                           {TokenMap::kFar + 1, kWrapElements - strides.token, 1},
                           {(axes.outer - 1) * outer_planes + axes.heads, strides.head, 1}}));
  return TokenMap{map, box, static_cast<int>(outer_planes)};
}

}  // namespace kernelserve::attention::fmha
