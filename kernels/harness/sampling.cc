#include "kernels/harness/sampling.h"

#include <numeric>
#include <set>

#include "kernels/core/random.h"

namespace kernelserve {
namespace {

int64_t Draw(uint64_t seed, int64_t index, int64_t bound) {
  return static_cast<int64_t>(RandomBits(seed, index) % static_cast<uint64_t>(bound));
}

std::vector<int64_t> Everything(int64_t size) {
  std::vector<int64_t> all(size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace

std::vector<int64_t> SampleAxis(int64_t size, int64_t count, uint64_t seed) {
  if (size <= count) return Everything(size);
  std::set<int64_t> chosen = {0, size - 1};
  const auto add_edge = [&](int64_t edge) {
    if (edge > 0 && edge < size && 3 * std::ssize(chosen) < 2 * count) {
      chosen.insert({edge - 1, edge});
    }
  };
  for (const int64_t tile : {128, 64, 256, 16}) {
    add_edge((size - 1) / tile * tile);  // Where the last, often partial, tile starts.
    add_edge(tile);
  }
  for (int64_t i = 0; std::ssize(chosen) < count; ++i) {
    const int64_t position = Draw(seed, i, size);
    chosen.insert(position);
    if (i % 4 == 0) add_edge(position / 64 * 64);
  }
  return {chosen.begin(), chosen.end()};
}

std::vector<int64_t> SampleRows(const TensorSpec& spec, int64_t count) {
  if (spec.elements() == 0) return {};
  if (spec.rank() < 2) return {0};
  const int64_t length = spec.dim(-1);
  const int64_t rows = spec.elements() / length;
  if (rows <= count) return Everything(rows);

  std::vector<int64_t> mixed(count, 0);
  for (int axis = 0; axis < spec.rank() - 1; ++axis) {
    const std::vector<int64_t> positions = SampleAxis(spec.dim(axis), count, axis);
    const int64_t choices = std::ssize(positions);
    for (int64_t i = 0; i < count; ++i) {
      // A long axis uses each of its positions once; a short one is drawn from at random.
      const int64_t choice =
          choices >= count ? (i + 7 * int64_t{axis}) % choices : Draw(kMaxRank + axis, i, choices);
      mixed[i] = mixed[i] * spec.dim(axis) + positions[choice];
    }
  }
  std::set<int64_t> chosen(mixed.begin(), mixed.end());
  chosen.insert({0, rows - 1});
  for (const int64_t offset : {int64_t{1} << 31, int64_t{1} << 32}) {
    for (const int64_t element : {offset, offset / SizeOf(spec.dtype)}) {
      if (element < spec.elements()) chosen.insert({(element - 1) / length, element / length});
    }
  }
  return {chosen.begin(), chosen.end()};
}

}  // namespace kernelserve
