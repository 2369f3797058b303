// Which keys the queries of one sequence see, for host and device code.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/check.h"
#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention {

struct Visibility {
  Sequence sequence;
  int64_t last_id = 0;  // Under hstu_attn's mask: the id that all targets share.

  KS_HOST_DEVICE Visibility(const VariantParams& p, int64_t index)
      : sequence(ResolveSequence(p.base, index)) {
    last_id = sequence.queries - Folded(p) - ApplyTargets(p.num_targets, sequence);
  }

  KS_HOST_DEVICE bool Sees(const VariantParams& p, int64_t query, int64_t key) const {
    if (!p.hstu_mask) {
      const int64_t ahead = key - query - sequence.diagonal;
      return -p.base.window_left <= ahead && ahead <= p.base.window_right;
    }
    const int64_t distance = Id(p, query) - Id(p, key);
    if (query == key || (distance > 0 && distance <= p.max_attn_len)) return true;
    return IsContext(p, query) && Id(p, key) < last_id;
  }

  // Holds every key that a query from `first` to `last` sees.
  KS_HOST_DEVICE Range KeysFor(const VariantParams& p, int64_t first, int64_t last) const {
    if (!p.hstu_mask) return VisibleKeys(p.base, sequence, first, last);
    if (IsContext(p, first)) return {0, sequence.keys};
    const int64_t earliest = Id(p, first) - p.max_attn_len;
    const int64_t begin = earliest <= 0 ? 0 : Clamp(earliest + Folded(p), 0, sequence.keys);
    return {begin, Clamp(last + 1, begin, sequence.keys)};
  }

  // Holds every query that sees a key from `first` to `last`.
  KS_HOST_DEVICE Range QueriesFor(const VariantParams& p, int64_t first, int64_t last) const {
    const int64_t queries = sequence.queries;
    if (p.hstu_mask) return {p.contextual_len > 0 ? 0 : Clamp(first, 0, queries), queries};
    const int64_t begin = Clamp(first - sequence.diagonal - p.base.window_right, 0, queries);
    return {begin, Clamp(last - sequence.diagonal + p.base.window_left + 1, begin, queries)};
  }

 private:
  // The contextual tokens all take id 0, which moves the others down by this.
  KS_HOST_DEVICE static int64_t Folded(const VariantParams& p) {
    return p.contextual_len > 0 ? p.contextual_len - 1 : 0;
  }

  KS_HOST_DEVICE int64_t Id(const VariantParams& p, int64_t position) const {
    const int64_t id = position > Folded(p) ? position - Folded(p) : 0;
    return p.num_targets.present && id > last_id ? last_id : id;
  }

  KS_HOST_DEVICE bool IsContext(const VariantParams& p, int64_t query) const {
    return p.contextual_len > 0 && Id(p, query) == 0;
  }
};

// As CheckIndices, for the counts of targets.
KS_HOST_DEVICE inline void CheckTargets(const VariantParams& p, Share share, ErrorWord& found) {
  if (!p.num_targets.present) return;
  for (int64_t i = share.first; i < p.base.batch; i += share.step) {
    const int64_t targets = p.num_targets[i];
    if (targets < 0 || targets > ResolveSequence(p.base, i).queries) {
      KeepFirst(found, kBadTargets, i, targets);
    }
  }
}

}  // namespace kernelserve::attention
