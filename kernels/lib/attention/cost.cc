// The FLOPs and bytes of an attention call.
#include <algorithm>

#include "kernels/lib/attention/bias.h"

namespace kernelserve::attention {
namespace {

// The (i, j) of a `queries` by `keys` rectangle with j - i <= offset.
double PairsUpTo(double queries, double keys, double offset) {
  const auto triangle = [](double side) { return side > 0 ? side * (side + 1) / 2 : 0; };
  offset = std::clamp(offset, -queries, keys);
  return triangle(queries + offset) - triangle(offset) - triangle(queries + offset - keys);
}

double FlopsPerPair(const Params& p) {
  return 2 * static_cast<double>(p.q_heads) * (p.head_dim + p.value_dim);
}

// Of one of `batch` equally long sequences.
double MeanLength(bool packed, int64_t tokens, int64_t batch, int64_t longest) {
  if (!packed) return static_cast<double>(longest);
  return static_cast<double>(tokens) / static_cast<double>(std::max<int64_t>(batch, 1));
}

}  // namespace

Cost TypicalCost(const Problem& problem, const Params& p) {
  const double queries = MeanLength(p.packed_q(), p.q_tokens, p.batch, p.max_queries);
  const double keys = MeanLength(p.packed_k(), p.kv_tokens, p.kv_batch, p.max_keys);
  const double diagonal = p.bottom_right ? keys - queries : 0;
  const double band = PairsUpTo(queries, keys, diagonal + static_cast<double>(p.window_right)) -
                      PairsUpTo(queries, keys, diagonal - static_cast<double>(p.window_left) - 1);
  const double pairs = std::max(band, 0.0);  // Rounding can outweigh a narrow band on many keys.
  // A call reads only its own sequences out of a cache.
  const auto batch = static_cast<double>(p.batch);
  const double token_bytes = SizeOf(p.dtype) * static_cast<double>(p.head_dim + p.value_dim);
  const bool latent = !problem.has_input(kV);
  const double key_bytes = latent ? SizeOf(p.dtype) * static_cast<double>(p.head_dim) : token_bytes;
  const int64_t stored = problem.input(kK).bytes() + (latent ? 0 : problem.input(kV).bytes());
  const double kv_bytes =
      std::min(batch * std::min(keys, pairs) * static_cast<double>(p.kv_heads) * key_bytes,
               static_cast<double>(stored));
  const double query_bytes =
      static_cast<double>(p.total_queries()) * static_cast<double>(p.q_heads) * token_bytes;
  const int bias = BiasInput(problem);
  const auto mask_bytes = static_cast<double>((p.mask.present ? problem.input(kMask).bytes() : 0) +
                                              (bias >= 0 ? problem.input(bias).bytes() : 0));
  return {.flops = batch * pairs * FlopsPerPair(p), .bytes = kv_bytes + query_bytes + mask_bytes};
}

Cost WorstCaseCost(const Problem& problem) {
  const Params p = ParamsOf(problem);
  const auto keys = static_cast<double>(std::min(p.max_keys, p.window_left + p.window_right + 1));
  double pairs = static_cast<double>(p.total_queries()) * keys;
  if (p.packed_k() && !p.kv_index.present) {
    pairs = std::min(pairs, static_cast<double>(p.max_queries) * static_cast<double>(p.kv_tokens));
  }
  // Work that is not free even when heads are tiny or sequences empty.
  constexpr double kSoftmaxFlops = 64;
  constexpr double kRowFlops = 4096;
  constexpr double kPageCheckBytes = 256;
  const auto heads = static_cast<double>(p.q_heads);
  const auto rows = static_cast<double>(p.total_queries() + (p.packed_q() ? p.batch : 0)) * heads;
  const double pages = static_cast<double>(p.batch) * static_cast<double>(p.max_pages);
  return {.flops = pairs * (FlopsPerPair(p) + kSoftmaxFlops * heads) + rows * kRowFlops,
          .bytes = problem.cost.bytes + pages * kPageCheckBytes};
}

}  // namespace kernelserve::attention
