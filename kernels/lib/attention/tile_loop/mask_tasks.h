// The tasks of the pass that gives a floating mask's gradient, for host and device code.
//
// A task owns a tile of the mask as it is stored. It visits, in a fixed order, every sequence, head
// and tile of tokens that the mask is broadcast to, and adds up their tiles of ds.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/tile_loop/tasks.h"

namespace kernelserve::attention::tile_loop {

struct MaskTasks {
  // There are none unless the gradient is asked for.
  MaskTasks(const Variant& variant, int tokens);

  KS_HOST_DEVICE int64_t Tiles(int64_t size) const { return CeilDiv(size, tile_tokens); }
  int64_t Count() const { return batch * heads * Tiles(queries) * Tiles(keys); }

  int tile_tokens;
  // The mask's sizes. It is broadcast along those that are 1.
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
};

class MaskTask {
 public:
  KS_HOST_DEVICE MaskTask(const VariantParams& p, const MaskTasks& tasks, int64_t index)
      : p_(p), tasks_(tasks) {
    const auto take = [&](int64_t size, int step) -> Range {
      const int64_t first = index % CeilDiv(size, step) * step;
      index /= CeilDiv(size, step);
      return {first, Clamp(first + step, first, size)};
    };
    keys_ = take(tasks.keys, tasks.tile_tokens);
    queries_ = take(tasks.queries, tasks.tile_tokens);
    heads_ = take(tasks.heads, 1);
    batch_ = take(tasks.batch, 1);
  }

  KS_HOST_DEVICE static bool owns_keys() { return false; }
  // No tile that it visits has more queries.
  KS_HOST_DEVICE int tokens() const {
    return tasks_.queries == 1 ? tasks_.tile_tokens : static_cast<int>(queries_.size());
  }

  // As Task::ForEachTile, but a tile's rows are the queries of one head.
  template <typename Visit>
  KS_HOST_DEVICE void ForEachTile(const Visit& visit) {
    const Range batch = Covered(batch_, tasks_.batch, p_.base.batch);
    const Range heads = Covered(heads_, tasks_.heads, p_.base.q_heads);
    for (int64_t i = batch.begin; i < batch.end; ++i) {
      const Visibility seen(p_, i);
      const Range queries = Covered(queries_, tasks_.queries, seen.sequence.queries);
      const Range keys = Covered(keys_, tasks_.keys, seen.sequence.keys);
      if (queries.size() == 0 || keys.size() == 0) continue;
      for (head_ = heads.begin; head_ < heads.end; ++head_) {
        for (int64_t query = queries.begin; query < queries.end; query += tasks_.tile_tokens) {
          const Range rows = TileFrom(query, queries);
          const Range reach = seen.KeysFor(p_, rows.begin, rows.end - 1);
          for (int64_t key = keys.begin; key < keys.end && key < reach.end;
               key += tasks_.tile_tokens) {
            if (key + tasks_.tile_tokens > reach.begin) visit(seen, rows, TileFrom(key, keys));
          }
        }
      }
    }
  }

  // These two are for the tile that is being visited.
  KS_HOST_DEVICE Token QueryToken(const Visibility& seen, Range rows, int i) const {
    if (i >= rows.size()) return NoToken();
    return QueryAt(p_, Pass::kMaskGradient, seen.sequence, rows.begin + i, head_);
  }

  KS_HOST_DEVICE Token KeyToken(const Visibility& seen, Range keys, int i) const {
    if (i >= keys.size()) return NoToken();
    return KeyAt(p_.base, seen.sequence, keys.begin + i, head_ / p_.base.group);
  }

  // Writes the task's elements, given sum(query, key) over a whole tile.
  template <typename Elements, typename Sum>
  KS_HOST_DEVICE void Store(void* d_mask, Share share, const Sum& sum) const {
    const Mask& mask = p_.base.mask;
    const int height = tasks_.queries == 1 ? tasks_.tile_tokens : 1;
    const int width = tasks_.keys == 1 ? tasks_.tile_tokens : 1;
    const auto columns = static_cast<int>(keys_.size());
    for (int64_t n = share.first; n < queries_.size() * columns; n += share.step) {
      const int query = static_cast<int>(n) / columns;
      const int key = static_cast<int>(n) % columns;
      float total = 0;
      for (int i = query; i < query + height; ++i) {
        float of_row = 0;
        for (int j = key; j < key + width; ++j) of_row += sum(i, j);
        total += of_row;
      }
      const int64_t row = mask.Row(batch_.begin, heads_.begin, queries_.begin + query);
      Elements::Store(d_mask, mask.dtype, row + keys_.begin + key, total);
    }
  }

 private:
  // Which of the call's `count` places along an axis read the task's `own` part of the mask.
  KS_HOST_DEVICE static Range Covered(Range own, int64_t mask_size, int64_t count) {
    return mask_size == 1 ? Range{0, count} : Range{own.begin, Clamp(count, own.begin, own.end)};
  }

  KS_HOST_DEVICE Range TileFrom(int64_t first, Range all) const {
    return {first, Clamp(first + tasks_.tile_tokens, first, all.end)};
  }

  const VariantParams& p_;
  const MaskTasks& tasks_;
  Range batch_;
  Range heads_;
  Range queries_;
  Range keys_;
  int64_t head_ = 0;
};

}  // namespace kernelserve::attention::tile_loop
