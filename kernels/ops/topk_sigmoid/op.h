// topk_sigmoid: DeepSeek-V3's router, with the choice for one token written once for all kernels.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/activations.h"
#include "kernels/lib/select/count_greater.h"
#include "kernels/lib/select/rank_key.h"

namespace kernelserve::topk_sigmoid {

using selection::CountGreater;

enum Input : uint8_t { kLogits, kBias };
enum Output : uint8_t { kIds, kWeights };

// Each expert is compared with every other, in one block's shared memory.
inline constexpr int kMaxExperts = 2048;

struct Params {
  int64_t rows = 0;
  int experts = 0;
  int k = 0;
  int groups = 1;
  int kept_groups = 1;
  bool renormalize = true;
  float scale = 1;
  DType dtype = DType::kF32;
  DType bias_dtype = DType::kF32;
  DType out_dtype = DType::kF32;

  // One launch's data, which Bind sets.
  const void* logits = nullptr;
  const void* bias = nullptr;
  int32_t* ids = nullptr;
  void* weights = nullptr;

  Params Bind(const LaunchArgs& args) const;
  int scratch_keys() const { return experts + groups + k; }
};

Params ParamsOf(const Problem& problem);

KS_HOST_DEVICE inline float SumOfBestTwo(const uint64_t* keys, int count) {
  uint64_t best = 0;
  uint64_t second = 0;
  for (int i = 0; i < count; ++i) {
    const uint64_t lesser = keys[i] < best ? keys[i] : best;
    if (keys[i] > best) best = keys[i];
    if (lesser > second) second = lesser;
  }
  return selection::ValueOf(best) + selection::ValueOf(second);
}

// Every member of `team` calls. It has Load and Store as HostElements does, and ForEach(n, body),
// which shares out body(0) to body(n - 1) and returns once all of them have run. Likewise
// ForGreatest(keys, n, k, body) runs body(rank, key) for the k greatest, and may reorder the keys.
template <typename Team>
KS_HOST_DEVICE void Route(const Params& p, int64_t row, uint64_t* scratch, const Team& team) {
  uint64_t* const keys = scratch;
  uint64_t* const group_keys = keys + p.experts;
  uint64_t* const chosen = group_keys + p.groups;  // Keys of the scores, without the bias.
  const auto score = [&](int i) {
    return Sigmoid(Team::Load(p.logits, p.dtype, row * p.experts + i));
  };
  team.ForEach(p.experts, [&](int i) {
    const float bias = p.bias == nullptr ? 0 : Team::Load(p.bias, p.bias_dtype, i);
    keys[i] = selection::RankKey(score(i) + bias, i);
  });
  if (p.kept_groups < p.groups) {
    const int size = p.experts / p.groups;
    team.ForEach(p.groups, [&](int group) {
      group_keys[group] =
          selection::RankKey(SumOfBestTwo(keys + int64_t{group} * size, size), group);
    });
    team.ForEach(p.experts, [&](int i) {
      if (CountGreater(group_keys, p.groups, group_keys[i / size]) >= p.kept_groups) keys[i] = 0;
    });
  }
  team.ForGreatest(keys, p.experts, p.k, [&](int rank, uint64_t key) {
    const auto i = static_cast<int>(selection::IndexOf(key));
    chosen[rank] = selection::RankKey(score(i), i);
  });
  team.ForEach(p.k, [&](int j) {
    float sum = p.renormalize ? 1e-20F : 1;  // Scores that are all 0 give weights of 0.
    for (int i = 0; p.renormalize && i < p.k; ++i) sum += selection::ValueOf(chosen[i]);
    selection::StoreIndex(p.ids, DType::kI32, row * p.k + j, chosen[j]);
    Team::Store(p.weights, p.out_dtype, row * p.k + j,
                selection::ValueOf(chosen[j]) / sum * p.scale);
  });
}

}  // namespace kernelserve::topk_sigmoid
