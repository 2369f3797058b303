// The arithmetic of one row's draw, for host and device code.
//
// Each token that the filters keep scores its weight over an exponential variate of its own, and
// the highest score wins, as in torch.multinomial. Unlike a search of cumulative sums, this needs
// no order among the tokens, and rounding changes the winner only when two scores nearly tie.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/core/kernel.h"
#include "kernels/core/random.h"
#include "kernels/lib/select/rank_key.h"
#include "kernels/ops/sample/op.h"

namespace kernelserve::sample {

// A token's depth is how far it lies below the greatest logit, after the temperature. From this
// depth on its probability is under 2e-14, and it is left out.
inline constexpr float kMaxDepth = 32;

struct Call {
  Params p;
  const void* inputs[kInputs];  // NOLINT(modernize-avoid-c-arrays): also device code.
  void* out;
  ErrorWord* error;

  // An absent input points at the seed, so that loading needs no branch.
  static Call Of(const Params& p, const LaunchArgs& args) {
    Call call = {p, {args.inputs[kLogits]}, args.outputs[0], args.error};
    for (int i = kSeed; i < kInputs; ++i)
      call.inputs[i] = args.inputs[p.settings[i].given ? i : kSeed];
    return call;
  }

  // A branch here would have a GPU wait for each setting before it asks for the next.
  KS_HOST_DEVICE int64_t Load(int input, int64_t row) const {
    const Setting& setting = p.settings[input];
    const int32_t* words = static_cast<const int32_t*>(inputs[input]) + row * setting.stride;
    const int64_t low = words[0];
    const int64_t high = words[setting.words - 1];
    const int64_t value = setting.words == 1 ? low : high << 32 | (low & 0xffffffff);
    return setting.given ? value : setting.absent;
  }
};

class Row {
 public:
  KS_HOST_DEVICE Row(const Call& call, int64_t row)
      : temperature_(std::bit_cast<float>(static_cast<int32_t>(call.Load(kTemperature, row)))),
        top_p_(std::bit_cast<float>(static_cast<int32_t>(call.Load(kTopP, row)))),
        top_k_(call.Load(kTopK, row)),
        // A row with a seed of its own draws the same wherever it stands in the batch.
        stream_(RandomBits(RandomBits(call.Load(kSeed, row), call.Load(kOffset, row)),
                           call.p.settings[kSeed].stride == 0 ? row : 0)) {}

  // Must come before the rest.
  KS_HOST_DEVICE void SetTop(uint64_t key) {
    top_ = key;
    scale_ = fminf(1 / temperature_, FLT_MAX);
  }

  KS_HOST_DEVICE ErrorWord Check(int64_t row) const {
    if (!(temperature_ >= 0 && temperature_ <= FLT_MAX)) {
      return {kTemperature + 1, row, std::bit_cast<int32_t>(temperature_)};
    }
    if (top_k_ < 0) return {kTopK + 1, row, top_k_};
    if (!(top_p_ >= 0 && top_p_ <= 1)) return {kTopP + 1, row, std::bit_cast<int32_t>(top_p_)};
    const float greatest = selection::ValueOf(top_);
    if (fabsf(greatest) <= FLT_MAX) return {};
    return {kLogits + 1, row, greatest < 0 ? kNoToken : selection::IndexOf(top_)};
  }

  // Otherwise the result is the top token.
  KS_HOST_DEVICE bool draws() const { return temperature_ > 0 && Check(0).code == 0; }
  KS_HOST_DEVICE uint64_t top() const { return top_; }
  KS_HOST_DEVICE int64_t top_k() const { return top_k_; }
  KS_HOST_DEVICE bool has_top_p() const { return top_p_ < 1; }
  KS_HOST_DEVICE bool filters() const { return top_k_ > 0 || has_top_p(); }

  KS_HOST_DEVICE float Depth(float logit) const {
    return (selection::ValueOf(top_) - logit) * scale_;
  }

  // Unless a client changes its logits under the call, only the upper limit matters.
  KS_HOST_DEVICE static bool Counts(float depth) { return depth >= 0 && depth < kMaxDepth; }

  // Top-p sums weights in fixed point, which gives the same sum in any order.
  KS_HOST_DEVICE uint32_t Mass(float logit) const {
    const float depth = Depth(logit);
    return Counts(depth) ? static_cast<uint32_t>(rintf(expf(-depth) * 0x1p31F)) : 0;
  }

  // What the tokens that top-p keeps must reach, when those that top-k keeps have `total`.
  KS_HOST_DEVICE uint64_t MassNeeded(uint64_t total) const {
    const auto needed = static_cast<uint64_t>(ceil(double{top_p_} * static_cast<double>(total)));
    return needed > 0 ? needed : 1;
  }

  // Returns the key of the better score: `best`, or this token's.
  KS_HOST_DEVICE uint64_t Race(uint64_t best, float logit, int64_t token) const {
    const float depth = Depth(logit);
    if (!Counts(depth)) return best;
    const float weight = expf(-depth);
    const float uniform = static_cast<float>(RandomBits(stream_, token)) * 0x1p-64F;
    // The variate is at least `uniform`, so few tokens need the logarithm.
    if (weight * 1.001F < uniform * selection::ValueOf(best)) return best;
    const float variate = -log1pf(-fminf(uniform, 1 - 0x1p-24F));
    const uint64_t key = selection::RankKey(weight / variate, token);
    return key > best ? key : best;
  }
  KS_HOST_DEVICE uint64_t Race(uint64_t best, uint64_t key) const {
    return Race(best, selection::ValueOf(key), selection::IndexOf(key));
  }

  // The top token is always kept, so its score is a good one to start from.
  KS_HOST_DEVICE uint64_t StartRace() const { return Race(selection::RankKey(0, 0), top_); }

 private:
  float temperature_;
  float top_p_;
  int64_t top_k_;
  uint64_t stream_;
  uint64_t top_ = 0;
  float scale_ = 1;
};

}  // namespace kernelserve::sample
